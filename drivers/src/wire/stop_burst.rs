//! Sends a stop's commands without waiting long for each answer, on a protocol that can have
//! several requests outstanding.

use futures::future::BoxFuture;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{BRIEF_WAIT_MS, millis};

/// Dropping it gives up those that are still unanswered.
#[derive(Default)]
pub struct StopBurst(Vec<AbortOnDropHandle<()>>);

impl StopBurst {
    /// Sends them in order: each goes when the one before was answered, or after [`BRIEF_WAIT_MS`].
    /// A single command has nothing to wait behind, so it is left to the ordinary send.
    pub async fn send_all(&mut self, requests: Vec<BoxFuture<'static, ()>>) {
        self.0.clear();
        if requests.len() < 2 {
            return;
        }
        for request in requests {
            let mut flying = AbortOnDropHandle::new(tokio::spawn(request));
            if timeout(millis(BRIEF_WAIT_MS), &mut flying).await.is_err() {
                self.0.push(flying);
            }
        }
    }

    /// Unless a stop is under way, abandons those still unanswered. One that arrived late would
    /// undo the work that follows the stop.
    pub fn keep_if(&mut self, is_stop: bool) {
        self.0.retain(|_| is_stop);
    }

    /// How long [`Self::send_all`] takes at the worst.
    pub fn waits_ms(commands: usize) -> u64 {
        match commands {
            0 | 1 => 0,
            _ => commands as u64 * u64::from(BRIEF_WAIT_MS),
        }
    }
}
