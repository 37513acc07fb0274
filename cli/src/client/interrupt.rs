//! Ctrl-C, and the signals of a closed terminal or a service manager.

use fabric_schemas::{Code, MhsError};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// From its creation on, these signals no longer end the process.
pub struct Interrupts([Signal; 3]);

impl Interrupts {
    pub fn listen() -> Result<Self, MhsError> {
        let listen = |kind| {
            signal(kind).map_err(|error| {
                MhsError::new(Code::Internal, format!("cannot listen for Ctrl-C: {error}"))
            })
        };
        Ok(Self([
            listen(SignalKind::interrupt())?,
            listen(SignalKind::terminate())?,
            listen(SignalKind::hangup())?,
        ]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    }
}
