//! The checkpoint of the facility chain that this bench keeps. See [`fabric_proto::witness`].

use fabric_proto::witness::{CheckpointOffer, Contradiction, InRecord, Witnessed};
use fabric_schemas::Timestamp;

pub struct Witness {
    kept: Option<Witnessed>,
    saved: Option<Witnessed>,
}

impl Witness {
    pub fn new(saved: Option<Witnessed>) -> Self {
        Self { kept: saved, saved }
    }

    pub fn kept(&self) -> Option<Witnessed> {
        self.kept
    }

    /// Returns what the bench keeps afterwards.
    pub fn consider(&mut self, offer: CheckpointOffer, now: Timestamp) -> Witnessed {
        let offered = Witnessed {
            chain: offer.chain,
            head: offer.head,
            at: now,
            contradiction: None,
        };
        let kept = self.kept.get_or_insert(offered);
        // Another member's offer may have been taken since this one looked.
        let lookup = offer.lookup.filter(|it| it.checkpoint == kept.head);
        match (kept.contradiction, lookup.map(|it| it.found)) {
            (Some(_), Some(InRecord::Acknowledged)) => *kept = offered,
            // A member that still has the old history does not undo what another has shown.
            (Some(_), _) | (None, None | Some(InRecord::Acknowledged)) => {}
            (None, Some(InRecord::Missing)) => kept.contradiction = Some(Contradiction::Shortened),
            (None, Some(InRecord::Digest(digest))) if digest != kept.head.digest => {
                kept.contradiction = Some(Contradiction::Rewritten);
            }
            (None, Some(InRecord::Digest(_) | InRecord::Archived)) => {
                if offered.head.seq > kept.head.seq {
                    *kept = offered;
                }
            }
        }
        *kept
    }

    pub fn is_saved(&self) -> bool {
        self.saved == self.kept
    }

    pub fn note_saved(&mut self, written: Witnessed) {
        self.saved = Some(written);
    }
}
