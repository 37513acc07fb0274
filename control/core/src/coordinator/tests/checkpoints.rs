//! The rounds in which a member gives a bench its checkpoints.

use fabric_proto::witness::{CheckpointOffer, Contradiction, InRecord, Witnessed};
use fabric_schemas::alarm::{AlarmOrder, AlarmStatus};
use fabric_schemas::chain::Head;
use fabric_schemas::{Digest, Timestamp};

use super::*;
use crate::state::Maintenance;

fn kept(seq: u64, contradiction: Option<Contradiction>) -> Witnessed {
    let digest = Digest::of_json(&seq);
    Witnessed {
        chain: digest,
        head: Head { seq, digest },
        at: Timestamp::from_ms(1),
        contradiction,
    }
}

impl Rig {
    fn head(&self) -> Head {
        self.lab.state().facility().unwrap().head
    }

    /// Adds a receipt to the record. It is evidence, so the coordinator is not told.
    fn grow(&mut self) {
        let journal = &mut self.bench("b1").journal;
        journal.grow(1);
        let batch = journal.batch(journal.bodies.len() - 1, journal.bodies.len());
        self.lab.apply(Change::append(name("b1"), batch).unwrap());
    }

    /// The bench answers the one offer that is out, which is returned.
    #[track_caller]
    fn answer_offer(&mut self, kept: Witnessed) -> CheckpointOffer {
        assert_eq!(self.of_checkpoints.len(), 1);
        let Some(Action::CallBench {
            link,
            purpose: CallPurpose::Checkpoint(offer),
            ..
        }) = self.of_checkpoints.pop()
        else {
            panic!("it is looking up a checkpoint");
        };
        self.send(Event::BenchAnswered {
            link,
            purpose: CallPurpose::Checkpoint(offer),
            result: Ok(kept.into()),
        });
        offer
    }

    #[track_caller]
    fn answer_lookup(&mut self, digest: Result<Option<Digest>, MhsError>) {
        let Some(Action::LookUpCheckpoint { link, checkpoint }) = self.of_checkpoints.pop() else {
            panic!("it is looking up no checkpoint");
        };
        self.send(Event::CheckpointLookedUp {
            link,
            checkpoint,
            digest,
        });
    }
}

#[test]
fn a_bench_is_offered_a_checkpoint_while_the_record_grows_and_is_left_alone_otherwise() {
    let mut rig = Rig::new();
    rig.link("b1");
    let first = Witnessed {
        head: rig.head(),
        ..kept(0, None)
    };
    rig.answer_offer(first);
    rig.pass(3600 * SECOND);
    assert!(rig.of_checkpoints.is_empty());

    rig.grow();
    rig.pass(5 * SECOND);
    rig.answer_offer(first);
    rig.answer_lookup(Ok(Some(first.head.digest)));
    let head = rig.head();
    let offer = rig.answer_offer(Witnessed { head, ..first });
    assert_eq!(offer.head, head);
    let found = InRecord::Digest(first.head.digest);
    assert_eq!(offer.lookup.unwrap().found, found);
    rig.pass(3600 * SECOND);
    assert!(rig.of_checkpoints.is_empty());
    assert_eq!(rig.head(), head);
}

#[test]
fn a_member_that_cannot_catch_up_does_not_say_that_the_record_is_short() {
    let (mut rig, ahead) = (Rig::new(), kept(99, None));
    rig.link("b1");
    rig.answer_offer(ahead);
    rig.answer_lookup(no_answer());
    assert!(rig.of_checkpoints.is_empty() && rig.takes_commands("b1"));

    rig.pass(5 * SECOND);
    assert_eq!(rig.answer_offer(ahead).lookup, None);
    rig.answer_lookup(Ok(None));
    let offer = rig.answer_offer(kept(99, Some(Contradiction::Shortened)));
    assert_eq!(offer.lookup.unwrap().found, InRecord::Missing);
    assert!(rig.of_checkpoints.is_empty() && rig.takes_commands("b1"));
}

#[test]
fn a_checkpoint_that_has_been_archived_is_not_missing() {
    let mut rig = Rig::new();
    rig.grow();
    rig.grow();
    rig.change(Change::Maintenance(Maintenance::Archive(rig.head())));
    rig.link("b1");
    rig.answer_offer(kept(1, None));
    rig.answer_lookup(Ok(None));
    let offer = rig.answer_offer(kept(1, None));
    assert_eq!(offer.lookup.unwrap().found, InRecord::Archived);
}

#[test]
fn an_acknowledgement_covers_only_the_contradiction_that_it_names() {
    let [earlier, later] = [98, 99].map(|seq| kept(seq, Some(Contradiction::Rewritten)));
    let mut rig = Rig::new();
    let found = Vec::from_iter(earlier.alarm(&name("b1")));
    let mut alarm = AlarmStatus::of_findings(found, rig.lab.wall()).remove(0);
    let order = AlarmOrder::Acknowledge("restored".to_owned().try_into().unwrap());
    let change = alarm.obey(order, "operator:a", rig.lab.wall()).unwrap();
    rig.change((&change).into());

    rig.link("b1");
    rig.answer_offer(later);
    assert!(rig.of_checkpoints.is_empty());
    rig.link("b1");
    rig.answer_offer(earlier);
    let offer = rig.answer_offer(earlier);
    assert_eq!(offer.lookup.unwrap().found, InRecord::Acknowledged);
}
