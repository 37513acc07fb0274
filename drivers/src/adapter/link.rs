//! An adapter's own connection to its instrument, for an adapter that reports on it.
//!
//! A client library reconnects without a word. The bench would then take a server that has
//! restarted for one that has finished its work, and would not ask for its identity again. So such
//! an adapter connects only when it is told to, and each time counts as a new connection.

use serde_json::{Value, json};

use super::Host;
use crate::wire::{Fault, millis};

#[derive(Default)]
pub struct Link {
    /// Whether it is connected. None if the adapter does not say, and its process is all there is
    /// to lose.
    is_up: Option<bool>,
    connections: u64,
}

impl Link {
    /// A new process has given this answer to `hello`.
    pub fn begin(&mut self, hello: &Value) {
        self.is_up = hello["connected"].as_bool().map(|_| false);
        self.connections += 1;
    }

    pub fn connection(&self) -> Option<u64> {
        (self.is_up != Some(false)).then_some(self.connections)
    }
}

impl Host {
    /// Has the adapter connect, unless it says that its connection still stands.
    pub(super) async fn ensure_linked(&mut self) -> Result<(), Fault> {
        let Some(is_up) = self.link.is_up else {
            return Ok(());
        };
        let patience = millis(self.settings.patience_ms);
        if is_up && self.request("ping", json!({}), patience).await?["connected"] == true {
            return Ok(());
        }
        self.link.is_up = Some(false);
        let params = self.params("connect", None, None);
        self.request("connect", params, patience).await?;
        self.link.is_up = Some(true);
        self.link.connections += 1;
        Ok(())
    }
}
