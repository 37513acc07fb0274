//! The digests of the receipts that benches shipped last. A digest covers its whole chain up to
//! that receipt, so finding it here proves that the receipt is recorded, without a read of the disk.

use std::collections::HashSet;
use std::mem;

use fabric_control_core::state::Run;
use fabric_schemas::Digest;
use parking_lot::Mutex;

/// It holds from this many to twice as many.
const GENERATION: usize = 4096;

#[derive(Default)]
pub struct Recent(Mutex<[HashSet<Digest>; 2]>);

impl Recent {
    pub fn holds(&self, digest: Digest) -> bool {
        self.0.lock().iter().any(|set| set.contains(&digest))
    }

    pub(super) fn note(&self, run: &Run) {
        let Some(span) = &run.bench else { return };
        let mut head = span.after;
        let digests = run
            .receipts
            .iter()
            .map(|(_, body)| head.append(body).digest);
        let digests: Vec<_> = digests.collect();
        let [newer, older] = &mut *self.0.lock();
        if newer.len() >= GENERATION {
            *older = mem::take(newer);
        }
        newer.extend(digests);
    }
}
