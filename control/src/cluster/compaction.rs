//! Keeping the raft log short, and the state's sync close behind it.

use std::time::Duration;

use tokio::time::sleep;

use super::Cluster;
use crate::store::blocking;

/// How long applied evidence waits for others to share its sync.
const SETTLE_AFTER: Duration = Duration::from_millis(500);
/// The log keeps from once to twice this much.
pub const COMPACT_EVERY_BYTES: u64 = 4 * 1024 * 1024;

impl Cluster {
    pub async fn keep_settled(&self) {
        let mut views = self.views();
        while views.changed().await.is_ok() {
            sleep(SETTLE_AFTER).await;
            views.mark_unchanged();
            if !self.settle().await {
                return;
            }
        }
    }

    /// After a failure the database takes no further write, so the next entry ends raft.
    pub async fn settle(&self) -> bool {
        let machine = self.machine.clone();
        let settled = blocking(move || machine.settle()).await;
        (settled.inspect_err(|error| tracing::error!(%error, "the state cannot be synced"))).is_ok()
    }

    /// openraft counts only entries, which may be of any size. It also sends no heartbeat while it
    /// drops them, and dropping reads them, so a long log would cost every member its authority.
    pub async fn keep_compact(&self) {
        let (mut written, raft) = (self.log.written(), self.raft.trigger());
        let every = fabric_fault_points::size_limit(COMPACT_EVERY_BYTES);
        let (mut due, mut covered) = (every, None);
        while let Ok(bytes) = written.wait_for(|bytes| *bytes >= due).await.map(|it| *it) {
            // What came since the last round stays, for a follower that is a little behind.
            let earlier = covered.replace(self.views.borrow().applied);
            let round = async {
                if let Some(index) = earlier {
                    raft.purge_log(index).await?;
                }
                raft.snapshot().await
            };
            if round.await.is_err() {
                return;
            }
            due = bytes + every;
        }
    }
}
