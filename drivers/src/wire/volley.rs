//! A stop's commands on their way, for a protocol that can have several requests outstanding.

use futures::future::BoxFuture;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{GLANCE_MS, millis};

/// Dropping it gives up those that are still unanswered.
#[derive(Default)]
pub struct Volley(Vec<AbortOnDropHandle<()>>);

impl Volley {
    /// In order: each goes when the last was answered, or has had a moment to arrive.
    /// A single command has nothing to wait behind, and is left to be sent once.
    pub async fn fire(&mut self, requests: Vec<BoxFuture<'static, ()>>) {
        self.0.clear();
        if requests.len() < 2 {
            return;
        }
        for request in requests {
            let mut flying = AbortOnDropHandle::new(tokio::spawn(request));
            if timeout(millis(GLANCE_MS), &mut flying).await.is_err() {
                self.0.push(flying);
            }
        }
    }

    /// No stop's command may land after the ordinary work that follows it.
    pub fn keep_if(&mut self, is_stop: bool) {
        self.0.retain(|_| is_stop);
    }

    /// How long [`Self::fire`] takes at the worst.
    pub fn waits_ms(commands: usize) -> u64 {
        match commands {
            0 | 1 => 0,
            _ => commands as u64 * u64::from(GLANCE_MS),
        }
    }
}
