//! Keeping the raft log short, and the state's sync close behind it.

use std::time::Duration;

use tokio::time::sleep;

use super::Cluster;
use crate::store::blocking;

/// How long applied evidence waits for others to share its sync.
const SYNC_AFTER: Duration = Duration::from_millis(500);
/// The log keeps from once to twice this much.
pub const COMPACT_EVERY_BYTES: u64 = 4 * 1024 * 1024;

impl Cluster {
    pub async fn keep_synced(&self) {
        let mut views = self.views();
        while views.changed().await.is_ok() {
            sleep(SYNC_AFTER).await;
            views.mark_unchanged();
            if !self.sync().await {
                return;
            }
        }
    }

    /// False if the sync failed. The database then takes no further write, so the next entry ends raft.
    pub async fn sync(&self) -> bool {
        let machine = self.machine.clone();
        let synced = blocking(move || machine.sync()).await;
        if let Err(error) = &synced {
            tracing::error!(%error, "the state cannot be synced");
        }
        synced.is_ok()
    }

    /// Compacts the log by its size, since openraft counts only entries. A long log matters because
    /// the leader sends no heartbeat while it drops entries, and members would lose their authority.
    pub async fn keep_compact(&self) {
        let every = fabric_fault_points::size_limit(COMPACT_EVERY_BYTES);
        let mut written = self.log.written();
        let mut due = every;
        let mut last_snapshot = None;
        while let Ok(bytes) = written.wait_for(|bytes| *bytes >= due).await.map(|it| *it) {
            // The entries since the last snapshot stay, for a follower that is a little behind.
            let droppable = last_snapshot.replace(self.views.borrow().applied);
            let round = async {
                if let Some(index) = droppable {
                    self.raft.trigger().purge_log(index).await?;
                }
                self.raft.trigger().snapshot().await
            };
            if round.await.is_err() {
                return;
            }
            due = bytes + every;
        }
    }
}
