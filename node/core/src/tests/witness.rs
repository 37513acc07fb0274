//! The checkpoint of the facility chain that a bench keeps.

use fabric_proto::bench::BenchCall;
use fabric_proto::witness::{CheckpointOffer, Contradiction, InRecord, Lookup, Witnessed};
use fabric_schemas::Digest;
use fabric_schemas::chain::Head;

use super::rig::*;

fn head(seq: u64) -> Head {
    let digest = Digest::of_json(&seq);
    Head { seq, digest }
}

fn has(seq: u64) -> Option<(u64, InRecord)> {
    Some((seq, InRecord::Digest(head(seq).digest)))
}

/// A member's record ends at `end`. The result is what the bench keeps afterwards.
fn offer(rig: &Rig, end: u64, found: Option<(u64, InRecord)>) -> (u64, Option<Contradiction>) {
    let offer = CheckpointOffer {
        chain: head(0).digest,
        head: head(end),
        lookup: found.map(|(seq, found)| Lookup {
            checkpoint: head(seq),
            found,
        }),
    };
    let kept: Witnessed = rig.ask(BenchCall::Witness(offer)).unwrap();
    (kept.head.seq, kept.contradiction)
}

#[test]
fn a_checkpoint_is_traded_only_for_a_later_one_from_a_record_that_has_it() {
    let rig = Rig::new(|_| {});
    assert_eq!(offer(&rig, 5, None), (5, None));
    assert_eq!(offer(&rig, 9, None), (5, None));
    assert_eq!(offer(&rig, 4, has(5)), (5, None));
    assert_eq!(offer(&rig, 9, has(5)), (9, None));
    // These members looked for a checkpoint that the bench has traded since.
    assert_eq!(offer(&rig, 12, has(5)), (9, None));
    assert_eq!(offer(&rig, 3, Some((5, InRecord::Missing))), (9, None));
    // There is nothing to acknowledge, so that is no way past the comparison.
    assert_eq!(
        offer(&rig, 12, Some((9, InRecord::Acknowledged))),
        (9, None)
    );
    assert_eq!(offer(&rig, 20, Some((9, InRecord::Archived))), (20, None));
    assert_eq!(offer(&rig.after_power_cut(), 30, None), (20, None));
}

#[test]
fn a_contradiction_outlasts_a_power_cut_and_ends_only_when_it_is_acknowledged() {
    for (found, contradiction) in [
        (InRecord::Missing, Contradiction::Shortened),
        (InRecord::Digest(head(1).digest), Contradiction::Rewritten),
    ] {
        let (rig, alarmed) = (Rig::new(|_| {}), (9, Some(contradiction)));
        offer(&rig, 9, None);
        assert_eq!(offer(&rig, 7, Some((9, found))), alarmed);
        let rig = rig.after_power_cut();
        assert_eq!(offer(&rig, 12, has(9)), alarmed);
        assert_eq!(offer(&rig, 12, Some((9, InRecord::Archived))), alarmed);
        assert_eq!(offer(&rig, 8, Some((5, InRecord::Acknowledged))), alarmed);
        assert_eq!(offer(&rig, 8, Some((9, InRecord::Acknowledged))), (8, None));
        assert_eq!(offer(&rig.after_power_cut(), 30, None), (8, None));
    }
}
