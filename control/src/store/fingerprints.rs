//! The fingerprints that a member offers for comparison.

use std::collections::VecDeque;

use fabric_control_core::heads::Fingerprint;
use fabric_control_core::state::{Feature, State};
use parking_lot::Mutex;

use super::View;

/// Busy members are seldom at the same entry at once, so each also keeps its fingerprints at the
/// multiples of this.
const EVERY_ENTRIES: u64 = 256;
const MAX_KEPT: usize = 8;

#[derive(Default)]
pub(super) struct Fingerprints {
    periodic: Mutex<VecDeque<Fingerprint>>,
    /// Saves working it out again for each member that asks.
    latest: Mutex<Option<Fingerprint>>,
}

impl Fingerprints {
    pub fn after_entry(&self, index: u64, state: &State) {
        if index.is_multiple_of(EVERY_ENTRIES)
            && state.versions.has(Feature::HeadComparison)
            && let Some(fingerprint) = Fingerprint::of(index, state)
        {
            let mut periodic = self.periodic.lock();
            if periodic.len() == MAX_KEPT {
                periodic.pop_front();
            }
            periodic.push_back(fingerprint);
        }
    }

    /// Oldest first, and ending with that of `view`.
    pub fn up_to(&self, view: &View) -> Vec<Fingerprint> {
        let mut latest = self.latest.lock();
        if latest.is_none_or(|known| known.applied != view.applied) {
            *latest = Fingerprint::of(view.applied, &view.state);
        }
        let periodic = self.periodic.lock();
        let earlier = periodic.iter().filter(|it| it.applied < view.applied);
        earlier.copied().chain(*latest).collect()
    }
}
