//! Receipts of earlier chains that a restored record lacks, and that only this bench has copies of.
//!
//! The copies have no seal, so the record cannot take them as they are. They raise an alarm, since
//! the old disk or a newer backup may still bring the originals. Once an operator agrees, the bench
//! writes them into its own chain.

use std::collections::BTreeMap;
use std::time::Duration;

use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Digest, Timestamp};

const CLOCKS_AGREE_WITHIN: Duration = Duration::from_secs(2);

/// Where the record's earlier chains of this bench end.
#[derive(Clone, Default)]
pub struct RecordedEnds {
    /// The last `seq`, by the chain's id.
    pub seqs: BTreeMap<Digest, u64>,
    pub ended_at: Timestamp,
}

impl RecordedEnds {
    pub fn lacks(&self, receipt: &Receipt) -> bool {
        place_of(receipt).is_some_and(|(chain, seq)| match self.seqs.get(&chain) {
            Some(end) => seq > *end,
            // The record also shows nothing of a chain that it has archived.
            None => receipt.accepted_at > self.ended_at.plus(CLOCKS_AGREE_WITHIN),
        })
    }
}

#[derive(Clone)]
pub struct Stranded {
    pub count: u64,
    pub after: RecordedEnds,
}

/// Its chain, and its `seq` in that.
pub fn place_of(receipt: &Receipt) -> Option<(Digest, u64)> {
    Some((receipt.vendor.fabric.chain?, receipt.evidence?.seq))
}
