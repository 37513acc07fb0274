//! Starting a child when it is needed, and giving up on one that keeps failing.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Child;

const MAX_STARTS: usize = 5;
const WINDOW: Duration = Duration::from_secs(600);
/// In quarantine, a stop may have it started this often.
const STOP_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Supervisor {
    child: Option<Arc<Child>>,
    recent_starts: VecDeque<Instant>,
    starts: u64,
    is_quarantined: bool,
    started_for_stop: Option<Instant>,
}

impl Supervisor {
    /// The child that runs, and which start it came from.
    pub fn running(&self) -> Option<(&Arc<Child>, u64)> {
        let child = self.child.as_ref().filter(|child| !child.has_ended());
        child.map(|child| (child, self.starts))
    }

    /// Whether it serves nothing but stops.
    pub fn is_quarantined(&self) -> bool {
        let recent = self.recent_starts.iter().filter(|at| at.elapsed() < WINDOW);
        self.is_quarantined || self.running().is_none() && recent.count() >= MAX_STARTS
    }

    /// Kills a child whose call hangs, so that the call cannot act later. That start does not count
    /// towards quarantine, because a silent instrument looks the same.
    pub fn give_up_on(&mut self, child: &Child) {
        if !child.has_ended() {
            child.end("was killed for not answering");
            self.recent_starts.pop_back();
        }
    }

    /// The running child, which is started if there is none. A start that fails before there is a
    /// process does not count towards quarantine.
    pub fn get_or_start(
        &mut self,
        is_stop: bool,
        start: impl FnOnce() -> Result<Child, String>,
    ) -> Result<Arc<Child>, String> {
        self.is_quarantined = self.is_quarantined();
        if let Some((child, _)) = self.running().filter(|_| is_stop || !self.is_quarantined) {
            return Ok(child.clone());
        }
        let is_due = is_stop && (self.started_for_stop).is_none_or(|at| at.elapsed() >= STOP_EVERY);
        if self.is_quarantined && is_due {
            self.started_for_stop = Some(Instant::now());
        } else if self.is_quarantined {
            return Err(format!(
                "is in quarantine: its process was started {MAX_STARTS} times in 10 minutes; \
                 read the bench's log, put it right, and run `labfabric reload`"
            ));
        }
        let child = Arc::new(start().map_err(|why| format!("cannot be reached: {why}"))?);
        self.recent_starts.retain(|at| at.elapsed() < WINDOW);
        self.recent_starts.push_back(Instant::now());
        self.starts += 1;
        Ok(self.child.insert(child).clone())
    }
}
