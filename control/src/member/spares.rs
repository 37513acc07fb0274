//! Keeps the spare copies of a member's keys and state up to date and sound.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::state::State;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::tasks::Tasks;
use crate::cluster::Cluster;
use crate::keys::Keys;
use crate::store::spare;

const LOOK_EVERY: Duration = Duration::from_millis(500);
const VERIFY_EVERY: Duration = Duration::from_secs(60);

/// Whether the two know the same tokens, members and devices, which is what a stop needs.
fn serve_the_same_stops(one: &State, other: &State) -> bool {
    Arc::ptr_eq(&one.access, &other.access)
        && Arc::ptr_eq(&one.roster, &other.roster)
        && Arc::ptr_eq(&one.directory, &other.directory)
}

pub struct Spares {
    pub cluster: Arc<Cluster>,
    pub keys: Arc<Keys>,
    pub folder: PathBuf,
}

impl Spares {
    /// Shutdown waits for a write, which could otherwise put back a key that a repair has replaced.
    pub async fn keep_fresh(self, tasks: Tasks) {
        let spares = Arc::new(self);
        let mut saved: Option<State> = None;
        let mut verify_at = Instant::now();
        loop {
            let state = spares.cluster.state();
            let is_stale = saved.is_none_or(|saved| !serve_the_same_stops(&saved, &state));
            saved = Some(state);
            if is_stale || Instant::now() >= verify_at {
                let spares = spares.clone();
                let _panicked_or_not = spawn_blocking(move || spares.mend(is_stale)).await;
                verify_at = Instant::now() + VERIFY_EVERY;
            }
            if tasks.unless_shut_down(sleep(LOOK_EVERY)).await.is_none() {
                return;
            }
        }
    }

    fn mend(&self, is_stale: bool) {
        if let Err(error) = self.keys.mend() {
            tracing::error!(%error, "the spare copy of the keys cannot be written");
        }
        let is_worth_keeping =
            self.cluster.check_copy().is_ok() && self.cluster.state().facility.is_some();
        if is_worth_keeping
            && (is_stale || spare::saved_state(&self.folder).is_err())
            && let Err(error) = spare::save_state(&self.folder, &self.cluster.record)
        {
            tracing::error!(%error, "the spare copy of the state cannot be written");
        }
    }
}
