//! A bench as a witness: it keeps the newest checkpoint of the facility chain, and trades it for a
//! later one only when a member's record still has it.
//!
//! Every bench's receipts stand in the facility chain, so its head speaks for all chains.

use fabric_schemas::alarm::{Alarm, AlarmKind};
use fabric_schemas::chain::Head;
use fabric_schemas::{Digest, Name, Timestamp};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckpointOffer {
    /// The genesis digest of the facility chain.
    pub chain: Digest,
    /// Its end at the member.
    pub head: Head,
    /// Absent until the member has heard which checkpoint the bench keeps.
    pub lookup: Option<Lookup>,
}

/// What a member's record has in the place of a bench's checkpoint. The member caught up with the
/// leader after it had heard of that checkpoint, so it is not merely behind.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lookup {
    pub checkpoint: Head,
    pub found: InRecord,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum InRecord {
    Digest(Digest),
    Missing,
    /// It has left the record for an archive file that this member lacks.
    Archived,
    /// The record contradicts it, and has an operator's acknowledgement of that.
    Acknowledged,
}

/// The checkpoint that a bench keeps.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Witnessed {
    pub chain: Digest,
    pub head: Head,
    /// When the bench took it.
    pub at: Timestamp,
    pub contradiction: Option<Contradiction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Contradiction {
    Shortened,
    Rewritten,
}

impl Witnessed {
    /// Its id names the checkpoint, so that an acknowledgement covers no later contradiction.
    pub fn alarm(&self, bench: &Name) -> Option<Alarm> {
        let (Head { seq, digest }, at) = (self.head, self.at);
        let now = match self.contradiction? {
            Contradiction::Shortened => "ends before it",
            Contradiction::Rewritten => "has another history up to there",
        };
        let part: String = digest.hex().chars().take(8).collect();
        Some(Alarm {
            kind: AlarmKind::Witness,
            process: bench.clone(),
            part,
            message: format!(
                "the record contradicts a checkpoint: at {at} it had receipt {seq} with the digest \
                 {digest}, and now it {now}"
            ),
            remedy:
                "A restore from an older backup does this. Otherwise the members' data was put \
                     back or altered. Acknowledging the alarm records the loss and ends it. See \
                     \"Checkpoints\" in the runbook."
                    .to_owned(),
        })
    }
}
