//! Facility stops: their fan-out, and how they become durable.

use super::held::MAX_HELD_STOPS;
use super::*;

fn statuses(summary: &Receipt) -> Vec<Status> {
    let devices = summary.vendor.estop.iter().flat_map(|it| &it.devices);
    devices.map(|device| device.status).collect()
}

fn ids(welcome: &Welcome) -> Vec<StopId> {
    welcome.stops.iter().map(|order| order.id).collect()
}

impl Rig {
    fn meet(&mut self, peers: &[&str]) {
        self.send(Event::PeersChanged(
            peers.iter().copied().map(name).collect(),
        ));
    }

    fn take_offers(&mut self) -> Vec<(Name, Arc<HeldStop>)> {
        let offers = self.outside.drain(..).filter_map(|action| match action {
            Action::Offer { member, stop, .. } => Some((member, stop)),
            _ => None,
        });
        offers.collect()
    }

    fn offer(&mut self, stop: Arc<HeldStop>) {
        let recorded = self.recorded(stop.id(), stop.order.id);
        self.send(Event::Offered { stop, recorded });
    }

    fn stops_heard(&mut self, bench: &str) -> usize {
        let heard = self.bench(bench).heard.iter();
        heard.filter(|it| matches!(it, Heard::Stop(_))).count()
    }
}

#[test]
fn a_stop_is_recorded_once_and_owed_by_the_bench_that_was_away() {
    let mut rig = Rig::new();
    rig.link("b1");
    let (call, stop) = rig.stop_facility();
    let summary = rig.summary(call);
    assert_eq!(statuses(&summary), [Status::Completed, Status::Failed]);
    assert!(summary.evidence.is_some());
    rig.pass(60 * SECOND);
    assert_eq!(rig.records_of(stop), [summary.receipt_id]);
    assert!(rig.disk.is_empty() && rig.later.is_empty());
    assert_eq!(ids(&rig.link("b1").1), []);
    assert_eq!(ids(&rig.link("b2").1), [stop]);
}

#[test]
fn a_bench_that_links_while_the_stop_waits_for_a_frozen_one_is_welcomed_with_it() {
    let mut rig = Rig::new();
    rig.link("b1");
    rig.bench("b1").is_frozen = true;
    let (call, stop) = rig.stop_facility();
    rig.pass(SECOND);
    assert_eq!(ids(&rig.link("b2").1), [stop]);
    assert!(!rig.answers.contains_key(&call));
    assert!(!rig.takes_commands("b1"));
    rig.pass(20 * SECOND);
    assert_eq!(rig.records_of(stop), [rig.summary(call).receipt_id]);
}

#[test]
fn a_stop_that_is_offered_after_the_welcome_still_precedes_the_first_command() {
    let mut other = Rig::new();
    other.meet(&["c2"]);
    let (_, stop) = other.stop_facility();
    let mut rig = Rig::new();
    let (link, welcome) = rig.greet("b1");
    assert_eq!(ids(&welcome.unwrap()), []);
    let command = rig.clear("b1");
    rig.offer(other.take_offers().remove(0).1);

    rig.bench("b1").is_frozen = true;
    rig.send(Event::LinkReady(link));
    assert_eq!(rig.bench("b1").heard, [Heard::Stop(stop)]);
    assert!(!rig.answers.contains_key(&command));
    rig.pass(10 * SECOND);
    assert_eq!(rig.refusal(command).code, Code::DeviceOffline);

    rig.bench("b1").is_frozen = false;
    rig.pass(SECOND);
    assert_eq!(rig.stops_heard("b1"), 2);
    assert!(rig.takes_commands("b1"));
}

#[test]
fn with_no_quorum_a_stop_is_answered_once_stored_and_is_committed_after_a_restart() {
    let mut rig = Rig::new();
    rig.has_quorum = false;
    rig.link("b1");
    let (call, stop) = rig.stop_facility();
    let summary = rig.summary(call);
    assert_eq!(summary.evidence, None);
    assert_eq!(Vec::from_iter(rig.disk.keys()), [&summary.receipt_id]);

    rig.restart();
    assert_eq!(ids(&rig.link("b2").1), [stop]);
    rig.has_quorum = true;
    rig.pass(SECOND);
    assert_eq!(rig.records_of(stop), [summary.receipt_id]);
    assert!(rig.disk.is_empty());
}

#[test]
fn a_stop_that_a_wrong_clock_dated_is_recorded_by_the_facilitys_time() {
    for has_summary in [true, false] {
        let mut rig = Rig::new();
        rig.has_quorum = false;
        rig.clock_error = 5 * 365 * 86_400 * SECOND;
        rig.link("b1");
        rig.bench("b1").is_frozen = !has_summary;
        rig.stop_facility();

        rig.restart();
        (rig.has_quorum, rig.clock_error) = (true, Duration::ZERO);
        rig.pass(60 * SECOND);
        let run = rig.lab.runs.iter().find(|it| it.stop_id.is_some()).unwrap();
        let receipt: Receipt = serde_json::from_str(&run.receipts[0].1).unwrap();
        assert!(receipt.ended_at.unwrap() <= rig.lab.wall());
        assert!(receipt.accepted_at <= rig.lab.wall());
        let input = &receipt.vendor.fabric.input;
        let digest = fabric_schemas::receipt::input_digest(&receipt.capability_id, None, input);
        assert_eq!(receipt.input_digest, digest);
        let owed = &rig.lab.state().benches[&name("b2")].owed;
        assert!(owed[0].ordered_at <= rig.lab.wall());
    }
}

#[test]
fn a_full_disk_delays_the_answer_by_a_second_and_the_stop_is_stored_later() {
    let mut rig = Rig::new();
    rig.has_quorum = false;
    rig.disk_is_full = true;
    rig.link("b1");
    let (call, _) = rig.stop_facility();
    assert_eq!(rig.stops_heard("b1"), 1);
    assert!(!rig.answers.contains_key(&call));
    rig.pass(SECOND);
    let summary = rig.summary(call);
    rig.disk_is_full = false;
    rig.pass(5 * SECOND);
    assert!(rig.disk.contains_key(&summary.receipt_id));
}

#[test]
fn a_bench_without_a_link_has_failed_only_once_every_relay_has() {
    let mut rig = Rig::new();
    rig.meet(&["c2", "c3"]);
    let (call, _) = rig.stop_facility();
    let relays = rig.outside.iter();
    assert_eq!(
        relays
            .filter(|it| matches!(it, Action::Relay { .. }))
            .count(),
        4
    );
    let reached = Ok(stopped(&rig.bench("b2").journal));
    for (bench, result) in [
        ("b1", no_answer()),
        ("b2", no_answer()),
        ("b2", reached),
        ("b1", no_answer()),
    ] {
        assert!(!rig.answers.contains_key(&call));
        let bench = name(bench);
        rig.send(Event::Relayed {
            call,
            bench,
            result,
        });
    }
    assert_eq!(
        statuses(&rig.summary(call)),
        [Status::Failed, Status::Completed]
    );
}

#[test]
fn a_stop_is_offered_until_it_is_taken_and_again_to_a_member_that_returns() {
    let mut rig = Rig::new();
    rig.has_quorum = false;
    rig.stop_facility();
    rig.meet(&["c2"]);
    for is_taken in [false, true] {
        let (member, stop) = rig.take_offers().pop().unwrap();
        let id = stop.id();
        rig.send(Event::OfferAnswered {
            member,
            id,
            is_taken,
        });
        rig.pass(SECOND);
    }
    assert!(rig.take_offers().is_empty());
    rig.meet(&[]);
    rig.meet(&["c2"]);
    assert_eq!(rig.take_offers().len(), 1);
}

#[test]
fn the_order_of_a_member_that_died_is_committed_once_its_summary_is_overdue() {
    let mut dead = Rig::new();
    dead.meet(&["c2"]);
    let (_, stop) = dead.stop_facility();
    let (_, bare) = dead.take_offers().remove(0);

    let mut rig = Rig::new();
    rig.offer(bare.clone());
    rig.pass(29 * SECOND);
    assert_eq!(rig.records_of(stop), []);
    rig.pass(2 * SECOND);
    assert_eq!(rig.records_of(stop), [bare.id()]);
    assert_eq!(ids(&rig.link("b1").1), [stop]);

    rig.has_quorum = false;
    rig.offer(bare);
    assert!(rig.disk.is_empty());
}

#[test]
fn a_summary_that_follows_its_bare_order_makes_no_bench_owe_the_stop_again() {
    let mut rig = Rig::new();
    rig.meet(&["c2"]);
    let (call, stop) = rig.stop_facility();
    rig.pass(31 * SECOND);
    rig.lab.add_bench("b3", 4);
    for bench in ["b1", "b2"].map(name) {
        let result = no_answer();
        rig.send(Event::Relayed {
            call,
            bench,
            result,
        });
    }
    assert_eq!(rig.records_of(stop).len(), 2);
    assert!(rig.lab.state().benches["b3"].owed.is_empty());
}

#[test]
fn a_stop_that_only_a_bench_remembers_reaches_the_others_and_the_record() {
    let mut rig = Rig::new();
    rig.link("b2");
    let order = stop_order();
    rig.bench("b1").hello.stops.push(order.clone());
    assert_eq!(rig.link("b1").1, Welcome::default());
    assert!(rig.bench("b2").heard.contains(&Heard::Stop(order.id)));
    assert_eq!(rig.link("b1").1.committed, [order.id]);
    assert_eq!(rig.records_of(order.id).len(), 1);
}

#[test]
fn held_stops_are_bounded_and_those_of_single_devices_are_dropped_first() {
    let mut rig = Rig::new();
    rig.has_quorum = false;
    let (_, of_facility) = rig.stop_facility();
    let only = Some(rig.bench("b1").journal.manifest.device_id.clone());
    for _ in 0..MAX_HELD_STOPS {
        let order = StopOrder {
            only: only.clone(),
            ..stop_order()
        };
        let call = rig.ask(|call| Event::KeepStop { call, order });
        assert!(matches!(rig.answers[&call], Ok(Answer::Kept)));
    }
    assert_eq!(rig.disk.len(), MAX_HELD_STOPS);
    assert_eq!(ids(&rig.link("b2").1), [of_facility]);
}
