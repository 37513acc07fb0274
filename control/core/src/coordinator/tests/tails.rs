//! Receipts that came ahead of an answer, and that their bench may never ship.

use fabric_proto::Tail;

use super::*;
use crate::state::Maintenance;

impl Rig {
    /// `b1` sends its receipts from `after` to `end`, and knows of none that is recorded.
    fn tail(&mut self, after: usize, end: usize) {
        let journal = &mut self.bench("b1").journal;
        journal.grow(end.saturating_sub(journal.bodies.len()));
        let tail = Tail {
            batch: journal.batch(after, end),
            recorded: 0,
        };
        let (bench, key) = (name("b1"), PublicKey::from(&journal.key.verifying_key()));
        self.send(Event::Tail { bench, key, tail });
    }

    /// How many receipts each of the benches' batches in the record has.
    fn batches(&self) -> Vec<usize> {
        let runs = self.lab.runs.iter().filter(|run| run.bench.is_some());
        runs.map(|run| run.receipts.len()).collect()
    }
}

#[test]
fn what_the_bench_ships_in_time_is_dropped_and_the_rest_is_proposed() {
    let mut rig = Rig::new();
    rig.link("b1");
    rig.tail(0, 2);
    rig.tail(2, 3);
    let shipped = rig.bench("b1").journal.batch(0, 2);
    rig.lab.apply(Change::append(name("b1"), shipped).unwrap());
    rig.pass(SECOND / 2);
    assert_eq!(rig.batches(), [2]);
    rig.pass(SECOND);
    assert_eq!(rig.batches(), [2, 1]);
    rig.pass(10 * SECOND);
    assert!(rig.later.is_empty());
}

#[test]
fn a_lost_link_has_its_overlapping_tails_recorded_at_once_in_few_batches() {
    let mut rig = Rig::new();
    let (link, _) = rig.link("b1");
    for end in 1..=290 {
        rig.tail(end - 1, end);
    }
    // The other lane repeats some.
    rig.tail(100, 200);
    rig.tail(280, 300);
    assert!(rig.batches().is_empty());
    rig.send(Event::LinkClosed(link));
    assert_eq!(rig.batches(), [256, 44]);
}

#[test]
fn a_tail_outlasts_a_lost_quorum_and_the_retirement_of_its_bench() {
    let mut rig = Rig::new();
    let (link, _) = rig.link("b1");
    rig.tail(0, 3);
    rig.has_quorum = false;
    rig.send(Event::LinkClosed(link));
    let call = rig.ask(|call| Event::RecordTails { call });
    rig.pass(60 * SECOND);
    let key = rig.lab.state().bench(&name("b1")).unwrap().key;
    rig.change(Change::Maintenance(Maintenance::Retire(name("b1"), key)));
    assert!(rig.batches().is_empty() && !rig.answers.contains_key(&call));

    rig.has_quorum = true;
    rig.pass(SECOND);
    assert_eq!(rig.batches(), [3]);
    assert!(matches!(rig.answers[&call], Ok(Answer::Kept)));

    // From now on, the bench's own word adds nothing.
    rig.tail(3, 4);
    rig.pass(10 * SECOND);
    assert_eq!(rig.batches(), [3]);
}

#[test]
fn a_tail_that_contradicts_the_record_is_given_up() {
    let mut rig = Rig::new();
    rig.tail(0, 3);
    let other = rig.bench("b1").journal.forked_after(0).batch(0, 1);
    rig.lab.apply(Change::append(name("b1"), other).unwrap());
    let call = rig.ask(|call| Event::RecordTails { call });
    assert!(rig.answers.contains_key(&call));
    assert_eq!(rig.batches(), [1]);
}

#[test]
fn a_successors_tail_does_not_displace_that_of_the_bench_which_it_replaces() {
    let mut rig = Rig::new();
    rig.has_quorum = false;
    rig.tail(0, 3);
    let key = rig.lab.state().bench(&name("b1")).unwrap().key;
    rig.change(Change::Maintenance(Maintenance::Retire(name("b1"), key)));
    let successor = rig.lab.add_bench("b1", 9);
    rig.bench("b1").journal = successor;
    rig.tail(0, 1);
    let call = rig.ask(|call| Event::RecordTails { call });
    assert!(!rig.answers.contains_key(&call));

    rig.has_quorum = true;
    rig.pass(2 * SECOND);
    let mut batches = rig.batches();
    batches.sort_unstable();
    assert_eq!(batches, [1, 3]);
    assert!(matches!(rig.answers[&call], Ok(Answer::Kept)));
}
