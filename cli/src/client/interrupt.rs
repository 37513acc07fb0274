//! Ctrl-C, and a service manager's SIGTERM.
//!
//! SIGHUP is left alone: a handler for it would undo `nohup`, and cancel an overnight run.

use fabric_schemas::{Code, MhsError};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// From its creation on, these signals no longer end the process.
pub struct Interrupts([Signal; 2]);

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
        ]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
