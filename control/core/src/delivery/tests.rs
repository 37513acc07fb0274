//! From a bench's receipt, or the leader's own finding, to a receiver's message, on virtual time.

use std::collections::BTreeSet;

use fabric_schemas::alarm::{AlarmChange, AlarmEvent, AlarmOrder, AlarmState, AlarmStatus};
use fabric_schemas::ids::IdSource;
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::Status;
use fabric_schemas::{CapabilityId, Name, json};
use serde_json::{Value, json};

use super::*;
use crate::acts::ClusterAct;
use crate::alarms::{AlarmReview, Findings, list};
use crate::fixtures::{Facility, Journal, endpoint, name};
use crate::state::{Change, Outcome, Proposal, ReceiverChange};

struct Lab {
    facility: Facility,
    benches: [Journal; 2],
}

impl Lab {
    fn new() -> Self {
        let mut facility = Facility::founded();
        let benches = [facility.add_bench("b1", 2), facility.add_bench("b2", 3)];
        Self { facility, benches }
    }

    fn pass(&mut self, seconds: u64) {
        let later = self.facility.now() + Duration::from_secs(seconds);
        self.facility.advance_to(later);
    }

    fn add_receiver(&mut self, receiver: Value) -> Delivery {
        let receiver: Receiver = serde_json::from_value(receiver).unwrap();
        let name = receiver.name.clone();
        let set = ReceiverChange::Set(Box::new(receiver));
        self.facility.apply(Change::Receiver(set));
        self.at_new_leader(&name)
    }

    fn at_new_leader(&self, receiver: &Name) -> Delivery {
        let entry = &self.facility.state().receivers[receiver];
        Delivery::new(entry, 1, self.facility.context())
    }

    fn ship(&mut self, bench: usize, edit: impl FnOnce(&mut fabric_schemas::receipt::Receipt)) {
        let journal = &mut self.benches[bench];
        journal.write(edit);
        let end = journal.bodies.len();
        let append = Change::append(journal.bench.clone(), journal.batch(end - 1, end));
        self.facility.apply(append.unwrap());
    }

    fn ship_change(&mut self, bench: usize, change: AlarmChange) {
        self.ship(bench, |receipt| {
            receipt.capability_id = CapabilityId::literal(AlarmChange::CLASS);
            receipt.vendor.fabric.input = json::to_value(&change);
        });
    }

    fn raise(&mut self, bench: usize, id: &str, severity: &str) -> AlarmStatus {
        let journal = &self.benches[bench];
        let mut alarm = AlarmStatus::new(id.into(), AlarmKind::Reading, journal.bench.clone());
        alarm.device_id = Some(journal.manifest.device_id.clone());
        alarm.severity = serde_json::from_value(severity.into()).unwrap();
        alarm.raise(AlarmState::Active, "too hot", self.facility.wall());
        self.ship_change(bench, alarm.record(AlarmEvent::Raised));
        alarm
    }

    fn record(&mut self, change: &AlarmChange) -> Outcome {
        let by = Principal::new("control:c1", PrincipalKind::Service);
        let (state, at) = (self.facility.state(), self.facility.wall());
        let act = ClusterAct::of(AlarmChange::CLASS, change);
        let receipt = act.receipt(&endpoint(), state, by, at, &mut IdSource::random());
        let proposal = Proposal::recorded(change.into(), &receipt);
        self.facility.propose(proposal).unwrap()
    }

    /// The leader's review, once a second, while only these benches are online.
    fn review(&mut self, review: &mut AlarmReview, online: &[&str], seconds: u64) {
        let online = BTreeSet::from_iter(online.iter().map(|it| name(it)));
        for _ in 0..seconds {
            self.pass(1);
            for change in review.changes(Findings::default(), &online, self.facility.context()) {
                assert_eq!(self.record(&change), Outcome::Done);
            }
        }
    }

    /// What the runtime does in one round. It gives each notification's event and id.
    fn attempt(&mut self, delivery: &mut Delivery, result: Result<(), Undelivered>) -> Vec<String> {
        self.offer(delivery, |_| result)
    }

    fn offer(
        &mut self,
        delivery: &mut Delivery,
        answer: impl Fn(&[Notification]) -> Result<(), Undelivered>,
    ) -> Vec<String> {
        let cx = self.facility.context();
        while let Some(seq) = delivery.wants(cx) {
            let runs = &self.facility.runs;
            delivery.read(&runs[runs.partition_point(|it| it.end.seq <= seq)..], cx);
        }
        let message = delivery.due(cx).unwrap_or_default();
        if !message.is_empty() {
            delivery.sent(answer(&message), cx.now);
        }
        let words = message.iter().map(|it| format!("{} {}", it.event, it.id));
        words.collect()
    }

    /// The ids that a receiver gets in so many seconds, if it answers 413 to all that it dislikes.
    fn taken_within(
        &mut self,
        seconds: u64,
        delivery: &mut Delivery,
        likes: impl Fn(&[Notification]) -> bool,
    ) -> Vec<String> {
        let taken = std::cell::RefCell::new(Vec::new());
        for _ in 0..seconds {
            self.offer(delivery, |message| {
                if !likes(message) {
                    return Err(Undelivered::Refused(413));
                }
                (taken.borrow_mut()).extend(message.iter().map(|it| it.id.clone()));
                Ok(())
            });
            self.pass(1);
        }
        taken.into_inner()
    }

    fn alarm_ids(&self, delivery: &Delivery) -> Vec<String> {
        let alarms = delivery.alarms(self.facility.now());
        alarms.iter().map(Alarm::id).collect()
    }

    fn deliver(&mut self, delivery: &mut Delivery) -> Vec<String> {
        let told = self.attempt(delivery, Ok(()));
        if let Some(seq) = delivery.unsaved(self.facility.context()) {
            let told = ReceiverChange::Told(delivery.receiver.name.clone(), seq);
            self.facility.apply(Change::Receiver(told));
        }
        told
    }
}

const NOTHING: [&str; 0] = [];

fn shelve(for_ms: u64) -> AlarmOrder {
    AlarmOrder::Shelve {
        for_ms,
        suspends_action: false,
        reason: Reason::default(),
    }
}

#[test]
fn news_is_routed_by_device_severity_and_topic() {
    let mut lab = Lab::new();
    lab.raise(0, "earlier", "major");
    let mut all = lab.add_receiver(json!({ "name": "all" }));
    let mut of_b2 = lab.add_receiver(json!({ "name": "of-b2", "devices": ["b2/psu"] }));
    let grave = json!({ "name": "grave", "min_severity": "major", "topics": ["alarms"] });
    let mut grave = lab.add_receiver(grave);
    lab.raise(0, "one", "major");
    lab.raise(1, "two", "minor");
    lab.ship(0, |_| ());
    lab.ship(0, |receipt| receipt.status = Status::Unknown);
    lab.review(&mut AlarmReview::default(), &["b1"], 20);

    let told = lab.deliver(&mut all);
    assert_eq!(told[..2], ["raised one", "raised two"]);
    assert!(told[2].starts_with("unknown ") && told.len() == 4);
    assert_eq!(lab.deliver(&mut of_b2), ["raised two", "raised b2:offline"]);
    assert_eq!(lab.deliver(&mut grave), ["raised one", "raised b2:offline"]);
}

#[test]
fn a_new_leader_sends_all_that_is_not_known_to_have_arrived() {
    let mut lab = Lab::new();
    let mut first = lab.add_receiver(json!({ "name": "r" }));
    lab.raise(0, "saved", "major");
    assert_eq!(lab.deliver(&mut first), ["raised saved"]);
    lab.raise(0, "sent", "major");
    assert_eq!(lab.attempt(&mut first, Ok(())), ["raised sent"]);
    lab.raise(0, "unsent", "major");

    let mut second = lab.at_new_leader(&name("r"));
    assert_eq!(lab.deliver(&mut second), ["raised sent", "raised unsent"]);
    let mut third = lab.at_new_leader(&name("r"));
    assert_eq!(lab.deliver(&mut third), NOTHING);
}

#[test]
fn a_route_that_is_widened_brings_no_old_news() {
    let mut lab = Lab::new();
    let mut narrow = lab.add_receiver(json!({ "name": "r", "min_severity": "major" }));
    lab.raise(0, "last-week", "minor");
    lab.pass(60);
    assert_eq!(lab.deliver(&mut narrow), NOTHING);
    let mut wide = lab.add_receiver(json!({ "name": "r" }));
    lab.raise(0, "today", "minor");
    assert_eq!(lab.deliver(&mut wide), ["raised today"]);
}

#[test]
fn only_what_nobody_attends_to_escalates() {
    let mut lab = Lab::new();
    let mut chief = lab.add_receiver(json!({ "name": "chief", "escalate_after_ms": 60_000 }));
    lab.raise(0, "ignored", "major");
    let orders = [AlarmOrder::Acknowledge(Reason::default()), shelve(600_000)];
    let [_, mut shelved] = [("known", &orders[0]), ("shelved", &orders[1])].map(|(id, order)| {
        let mut alarm = lab.raise(0, id, "major");
        let change = alarm.obey(order.clone(), "operator:o", lab.facility.wall());
        lab.ship_change(0, change.unwrap());
        alarm
    });
    lab.pass(59);
    assert_eq!(lab.deliver(&mut chief), NOTHING);
    let mut chief = lab.at_new_leader(&name("chief"));
    lab.pass(1);
    assert_eq!(lab.deliver(&mut chief), ["raised ignored"]);

    lab.pass(600);
    let change = shelved.end_shelf(lab.facility.wall()).unwrap();
    lab.ship_change(0, change);
    lab.pass(60);
    assert_eq!(lab.deliver(&mut chief), ["unshelved shelved"]);
}

#[test]
fn a_storm_is_grouped_into_few_messages_and_nothing_is_left_out() {
    let mut lab = Lab::new();
    let mut delivery = lab.add_receiver(json!({ "name": "r" }));
    let mut sizes = Vec::new();
    for second in 0..190 {
        if second < 100 {
            lab.raise(0, &format!("a{second}"), "major");
        }
        sizes.push(lab.deliver(&mut delivery).len());
        lab.pass(1);
    }
    sizes.retain(|size| *size > 0);
    assert_eq!(sizes, [1, 1, 1, 1, 1, 56, 39]);
}

#[test]
fn a_receiver_that_is_down_is_an_alarm_and_gets_everything_later() {
    let mut lab = Lab::new();
    let mut delivery = lab.add_receiver(json!({ "name": "r" }));
    lab.raise(0, "one", "major");
    let mut attempts = 0;
    for _ in 0..600 {
        attempts += lab
            .attempt(&mut delivery, Err(Undelivered::Unreachable))
            .len();
        lab.pass(1);
    }
    assert!((20..=45).contains(&attempts), "{attempts}");
    let findings = Findings {
        alarms: delivery.alarms(lab.facility.now()),
        ..Findings::default()
    };
    let online = BTreeSet::from([name("b1"), name("b2")]);
    let changes = AlarmReview::default().changes(findings, &online, lab.facility.context());
    lab.record(&changes[0]);
    let said = "notifications do not reach it: it cannot be reached";
    assert_eq!(changes[0].alarm.message, said);

    let mut delivery = lab.at_new_leader(&name("r"));
    assert_eq!(lab.alarm_ids(&delivery), ["r:receiver"]);
    let told = lab.deliver(&mut delivery);
    assert_eq!(told, ["raised one", "raised r:receiver"]);
    assert_eq!(lab.alarm_ids(&delivery), NOTHING);
}

#[test]
fn an_offline_bench_stays_an_alarm_under_a_new_leader_and_can_be_shelved() {
    let mut lab = Lab::new();
    let mut delivery = lab.add_receiver(json!({ "name": "r" }));
    let review = &mut AlarmReview::default();
    lab.review(review, &["b1"], 10);
    lab.review(review, &["b1", "b2"], 1);
    lab.review(review, &["b1"], 10);
    assert_eq!(lab.deliver(&mut delivery), NOTHING);
    lab.review(review, &["b1"], 10);
    let review = &mut AlarmReview::default();
    lab.review(review, &["b1"], 60);
    assert_eq!(lab.deliver(&mut delivery), ["raised b2:offline"]);

    let silent = Findings {
        silent: [name("b2")].into(),
        ..Findings::default()
    };
    let alarm = list(lab.facility.state(), silent, lab.facility.wall()).remove(0);
    let now = lab.facility.wall();
    let change = alarm.clone().obey(shelve(100_000), "o", now).unwrap();
    assert_eq!(lab.record(&change), Outcome::Done);
    let crossing = alarm.clone().obey(shelve(1), "another", now).unwrap();
    assert_eq!(lab.record(&crossing), Outcome::Unchanged);
    lab.review(review, &["b1", "b2"], 20);
    lab.review(review, &["b1"], 70);
    assert_eq!(lab.deliver(&mut delivery), NOTHING);
    lab.review(review, &["b1"], 20);
    lab.review(review, &["b1", "b2"], 20);
    let told = lab.deliver(&mut delivery);
    assert_eq!(told, ["unshelved b2:offline", "cleared b2:offline"]);
    assert!(lab.facility.state().alarms.is_empty());
}

#[test]
fn a_member_is_an_alarm_once_it_has_been_away_for_longer_than_a_reboot() {
    let (mut lab, mut review) = (Lab::new(), AlarmReview::default());
    let mut after = |seconds| {
        lab.pass(seconds);
        let findings = Findings {
            silent: [name("c1")].into(),
            ..Findings::default()
        };
        let online = [name("b1"), name("b2")].into();
        let changes = review.changes(findings, &online, lab.facility.context());
        Vec::from_iter(changes.into_iter().map(|it| it.alarm.id))
    };
    assert_eq!([after(0), after(299)].concat(), NOTHING);
    assert_eq!(after(1), ["c1:offline"]);
}

#[test]
fn a_message_that_is_too_large_arrives_in_parts_and_in_order() {
    let mut lab = Lab::new();
    let mut delivery = lab.add_receiver(json!({ "name": "r" }));
    let ids = Vec::from_iter((0..50).map(|it| format!("a{it}")));
    for id in &ids {
        lab.raise(0, id, "major");
    }
    assert_eq!(lab.taken_within(60, &mut delivery, |it| it.len() <= 5), ids);
    assert_eq!(lab.alarm_ids(&delivery), NOTHING);
}

#[test]
fn one_notification_that_is_always_refused_holds_up_no_other_and_is_an_alarm() {
    let mut lab = Lab::new();
    let mut delivery = lab.add_receiver(json!({ "name": "r" }));
    let likes = |message: &[Notification]| message.iter().all(|it| it.id != "odd");
    lab.raise(0, "before", "major");
    lab.raise(0, "odd", "major");
    assert_eq!(lab.taken_within(600, &mut delivery, likes), ["before"]);
    assert_eq!(lab.alarm_ids(&delivery), ["r:receiver"]);

    lab.raise(0, "after", "major");
    assert_eq!(lab.taken_within(120, &mut delivery, likes), ["after"]);
    assert_eq!(lab.alarm_ids(&delivery), ["r:receiver:refused"]);
    assert_eq!(lab.deliver(&mut delivery), NOTHING);
    let mut successor = lab.at_new_leader(&name("r"));
    assert_eq!(lab.deliver(&mut successor), NOTHING);
}

#[test]
fn a_receiver_that_refuses_everything_for_a_time_loses_nothing() {
    let mut lab = Lab::new();
    let mut delivery = lab.add_receiver(json!({ "name": "r" }));
    for id in ["a", "b", "c"] {
        lab.raise(0, id, "major");
    }
    assert_eq!(lab.taken_within(3600, &mut delivery, |_| false), NOTHING);
    assert_eq!(lab.alarm_ids(&delivery), ["r:receiver"]);
    assert_eq!(delivery.unsaved(lab.facility.context()), None);
    let mut taken = lab.taken_within(60, &mut delivery, |_| true);
    taken.sort();
    assert_eq!(taken, ["a", "b", "c"]);
}

#[test]
fn an_acknowledgement_stays_with_its_own_finding() {
    let mut lab = Lab::new();
    let findings = |parts: &[&str]| {
        let damage = |part: &&str| Alarm {
            kind: AlarmKind::Damage,
            process: name("b1"),
            part: (*part).to_owned(),
            message: format!("{part} is damaged"),
            remedy: String::new(),
        };
        Findings {
            alarms: parts.iter().map(damage).collect(),
            ..Findings::default()
        }
    };
    let now = lab.facility.wall();
    let mut first = list(lab.facility.state(), findings(&["a", "b"]), now).remove(0);
    let order = AlarmOrder::Acknowledge(Reason::default());
    let change = first.obey(order, "o", now).unwrap();
    assert_eq!(lab.record(&change), Outcome::Done);
    let states = |parts: &[&str]| {
        let alarms = list(lab.facility.state(), findings(parts), now);
        json!(Vec::from_iter(alarms.iter().map(|it| (&it.id, it.state))))
    };
    assert_eq!(states(&["b"]), json!([["b1:damage:b", "active"]]));
    assert_eq!(
        states(&["", "a"]),
        json!([["b1:damage", "active"], ["b1:damage:a", "acknowledged"]])
    );
}
