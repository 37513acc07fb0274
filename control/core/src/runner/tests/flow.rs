//! Loops, branches, guards, people and `finally`.

use std::collections::BTreeSet;

use super::*;
use crate::state::{Choice, Decision, Pause, Phase, Row, RowKey, StateMachine};

fn set(name: &str, value: Value) -> Value {
    json!({"name": name, "device": "b1/psu", "write": {"v": value}})
}

fn read(name: &str) -> Value {
    json!({"name": name, "device": "b1/psu", "resource": "main", "read": true})
}

fn guard(max: u64) -> Value {
    json!([{"device": "b1/psu", "resource": "main", "field": "level", "max": max}])
}

fn with(mut step: Value, key: &str, value: Value) -> Value {
    step[key] = value;
    step
}

fn refusal() -> Delivery {
    Delivery::Refused(MhsError::new(Code::EnvelopeViolation, "too high"))
}

impl Rig {
    /// The value of each command that acted.
    fn values(&self) -> Value {
        let acted = self
            .commands
            .iter()
            .filter(|it| self.receipts.contains_key(&it.command_id));
        acted.map(|it| it.input["v"].clone()).collect()
    }

    fn error(&self) -> MhsError {
        self.receipt().unwrap().error.unwrap()
    }

    fn tag(&self) -> OperatorNote {
        OperatorNote {
            by: "operator:o".to_owned(),
            at: self.lab.wall(),
            reason: Reason::default(),
        }
    }

    fn cancel_in_order(&mut self, by_operator: bool) {
        let (plan, tag) = (self.plan, self.tag());
        self.lab.apply(Change::Plan(PlanChange::CancelInOrder {
            plan,
            tag,
            by_operator,
        }));
    }

    fn decide(&mut self, choice: Choice) {
        let decision = Decision {
            question: self.entry().progress.question_number(),
            choice,
            resolved: None,
        };
        self.lab.apply(Change::Plan(PlanChange::Decide(
            self.plan,
            Box::new(decision),
        )));
        self.pass(SECOND);
    }

    fn recorded(&self, class: &str) -> usize {
        let receipts = self.lab.runs.iter().flat_map(|run| &run.receipts);
        receipts.filter(|(_, body)| body.contains(class)).count()
    }
}

#[test]
fn a_sweep_of_thirty_days_keeps_its_state_small_and_sends_each_point_once() {
    const POINTS: u64 = 720;
    let sweep = json!({"name": "x", "from": 1, "to": POINTS, "points": POINTS});
    let mut rig = Rig::of(json!({
        "step": [{"name": "points", "run": "point", "for": sweep}],
        "routine": {"point": [set("set", json!("${x}")), delay(3_600_000)]},
    }));
    // Between two looks the leader would only renew the session, which outlasts them.
    let hour = |rig: &mut Rig| {
        rig.pass(Duration::ZERO);
        for _ in 0..8 {
            rig.lab.advance_to(rig.lab.now() + 450 * SECOND);
            rig.timers.clear();
            rig.pass(Duration::ZERO);
        }
    };
    let mut sizes = Vec::new();
    for point in 1..=POINTS {
        if point % 100 == 0 {
            rig.elect_another_leader();
            sizes.push(json::canonical(&rig.entry().progress).len());
        }
        hour(&mut rig);
    }
    assert_eq!(rig.status_of_plan(), Some(Status::Completed));
    assert_eq!(rig.values(), Value::from_iter(1..=POINTS));
    assert_eq!(BTreeSet::from_iter(&rig.sent).len() as u64, POINTS);
    assert!(
        sizes.iter().all(|size| *size < sizes[0] * 11 / 10),
        "{sizes:?}"
    );
    assert_eq!(rig.entry().progress.steps_done as u64, 2 * POINTS);
}

#[test]
fn a_repeat_ends_when_its_condition_holds_and_fails_at_its_bound() {
    for (level, expected) in [(5, json!([1, 2, 3, "after"])), (4, json!([1, 2, 3, 4]))] {
        let repeat = json!({"until": "look.level >= 5", "max": 4});
        let mut rig = Rig::of(json!({
            "step": [{"name": "fill", "run": "pulse", "repeat": repeat}, set("next", json!("after"))],
            "routine": {"pulse": [set("dose", json!("${fill.pass}")), delay(1000), read("look")]},
        }));
        rig.pass(SECOND * 5 / 2);
        rig.level = level;
        rig.pass(10 * SECOND);
        assert_eq!(rig.values(), expected);
        assert!(level == 5 || rig.error().has_reason("repeat_exhausted"));
    }
}

#[test]
fn an_earlier_pass_never_stands_in_for_a_step_that_was_passed_over_or_read_nothing_good() {
    let copy = set("copy", json!("${has(look.level) ? look.level : 'none'}"));
    let mut rig = Rig::of(json!({
        "step": [{"name": "loop", "run": "pass", "times": 3}],
        "routine": {"pass": [with(read("look"), "if", json!("loop.pass != 2")), copy, delay(1000)]},
    }));
    rig.level = 7;
    rig.pass(SECOND * 3 / 2);
    rig.quality = Quality::Uncertain;
    rig.pass(2 * SECOND);
    assert_eq!(rig.values(), json!([7, "none", "none"]));
}

#[test]
fn a_dwell_passes_neither_on_the_way_through_its_band_nor_on_readings_that_are_not_good() {
    let until =
        json!({"field": "level", "min": 34, "max": 36, "for_ms": 5000, "timeout_ms": 600_000});
    let mut rig = Rig::new(&[
        json!({"name": "stable", "device": "b1/psu", "resource": "main", "until": until}),
    ]);
    for level in 30..40 {
        rig.level = level;
        rig.pass(SECOND);
    }
    (rig.level, rig.quality) = (35, Quality::Bad);
    rig.pass(10 * SECOND);
    rig.quality = Quality::Good;
    rig.pass(4 * SECOND);
    // The new leader has not seen those four seconds.
    rig.elect_another_leader();
    rig.pass(4 * SECOND);
    assert_eq!(rig.status_of_plan(), None);
    rig.pass(2 * SECOND);
    assert_eq!(rig.status_of_plan(), Some(Status::Completed));
    assert_eq!(rig.recorded(crate::STEP_CLASS), 1);
}

fn branches(on_failure: &str) -> Rig {
    let undone = |name, value: &str| {
        with(
            set(name, json!(value)),
            "undo",
            json!({"write": {"v": format!("un{value}")}}),
        )
    };
    Rig::of(json!({
        "on_failure": on_failure,
        "step": [{"name": "both", "parallel": ["left", "right"]}, set("joined", json!("joined"))],
        "routine": {
            "left": [undone("a", "a"), {"name": "long", "delay_ms": 10_000}, set("b", json!("b"))],
            "right": [{"name": "short", "delay_ms": 2000}, undone("c", "c")],
        },
        "finally": [set("tidy", json!("tidy"))],
    }))
}

#[test]
fn branches_run_side_by_side_and_join_under_any_leader() {
    let mut rig = branches("halt");
    for _ in 0..10 {
        assert_eq!(rig.status_of_plan(), None);
        rig.pass(SECOND);
        rig.elect_another_leader();
    }
    rig.pass(Duration::ZERO);
    assert_eq!(rig.values(), json!(["a", "c", "b", "joined", "tidy"]));
    assert_eq!(
        (rig.status_of_plan(), rig.sent.len()),
        (Some(Status::Completed), 5)
    );
}

#[test]
fn a_branch_that_fails_ends_the_others_and_finally_follows_the_undos() {
    for (on_failure, expected) in [
        ("halt", json!(["a", "tidy"])),
        ("compensate", json!(["a", "una", "tidy"])),
    ] {
        let mut rig = branches(on_failure);
        rig.pass(SECOND);
        rig.deliveries.push_back(refusal());
        rig.pass(2 * SECOND);
        assert_eq!(rig.values(), expected);
        assert_eq!(rig.error().details["step"], "both/c");
    }
}

#[test]
fn a_question_holds_every_branch_and_is_announced_once() {
    let mut rig = branches("ask");
    rig.pass(SECOND);
    rig.deliveries.push_back(refusal());
    rig.pass(30 * SECOND);
    rig.elect_another_leader();
    rig.pass(SECOND);
    assert_eq!(
        (rig.values(), rig.recorded("plan_waiting")),
        (json!(["a"]), 1)
    );
    rig.decide(Choice::Continue);
    assert_eq!(rig.values(), json!(["a", "b", "joined", "tidy"]));
    assert_eq!(rig.status_of_plan(), Some(Status::Failed));
}

#[test]
fn each_pass_is_undone_with_its_own_values_newest_first() {
    let undo = json!({"write": {"v": "${-x - look.level}"}});
    let mut rig = Rig::of(json!({
        "on_failure": "compensate",
        "step": [{"name": "loop", "run": "pass", "for": {"name": "x", "values": [10, 20, 30]}}],
        "routine": {"pass": [read("look"), with(set("set", json!("${x}")), "undo", undo), delay(1000)]},
    }));
    rig.pass(SECOND / 2);
    rig.level = 1;
    rig.pass(SECOND);
    rig.level = 2;
    rig.deliveries.push_back(refusal());
    rig.pass(SECOND);
    assert_eq!(rig.values(), json!([10, 20, -21, -10]));
    assert_eq!(rig.status_of_plan(), Some(Status::Failed));
}

fn soak_and_tidy() -> Rig {
    Rig::of(json!({
        "step": [set("on", json!("on")), with(delay(3_600_000), "guard", guard(5))],
        "finally": [set("tidy", json!("tidy")), set("note", json!("note"))],
    }))
}

#[test]
fn finally_runs_however_the_plan_ends_unless_it_was_stopped() {
    type Ending = fn(&mut Rig);
    let endings: [(Ending, Status, bool); 7] = [
        (|rig| rig.cancel_in_order(false), Status::Cancelled, true),
        (|rig| rig.level = 6, Status::Failed, true),
        (|rig| rig.quality = Quality::Bad, Status::Failed, true),
        (|rig| rig.cut(false), Status::Failed, true),
        (|rig| rig.cut(true), Status::Failed, false),
        (Rig::cancel, Status::Cancelled, false),
        (
            |rig| {
                let pause = Pause {
                    tag: rig.tag(),
                    by_operator: true,
                };
                rig.lab
                    .apply(Change::Plan(PlanChange::Pause(rig.plan, pause)));
                rig.cancel_in_order(false);
            },
            Status::Cancelled,
            false,
        ),
    ];
    for (index, (end, status, is_tidied)) in endings.into_iter().enumerate() {
        let mut rig = soak_and_tidy();
        rig.pass(SECOND);
        end(&mut rig);
        rig.pass(11 * SECOND);
        let expected = if is_tidied {
            json!(["on", "tidy", "note"])
        } else {
            json!(["on"])
        };
        assert_eq!(
            (rig.values(), rig.status_of_plan()),
            (expected, Some(status)),
            "{index}"
        );
    }
}

#[test]
fn a_failure_in_finally_ends_it_and_the_error_tells_of_both() {
    let mut rig = soak_and_tidy();
    rig.pass(SECOND);
    rig.level = 6;
    rig.deliveries.push_back(refusal());
    rig.pass(SECOND);
    let error = rig.error();
    assert!(
        error.has_reason("guard_broken") && error.message.contains("`tidy`: too high"),
        "{error}"
    );
    assert_eq!(rig.values(), json!(["on"]));
}

#[test]
fn no_step_begins_or_counts_as_done_unless_its_guard_has_held() {
    let mut rig = Rig::of(json!({"guard": guard(5), "step": [set("on", json!("on"))]}));
    rig.level = 6;
    rig.pass(SECOND);
    assert!(rig.sent.is_empty() && rig.error().has_reason("guard_broken"));

    // The last step itself breaks it, long before the guard's next turn.
    let mut rig = Rig::of(json!({"guard": guard(5), "step": [set("on", json!("on"))]}));
    rig.rise_per_command = 6;
    rig.pass(SECOND);
    assert!(rig.sent.len() == 1 && rig.error().has_reason("guard_broken"));
}

#[test]
fn a_new_leader_reads_the_guards_before_it_sends_a_step_that_had_begun() {
    for (level, copies, status) in [(5, 2, Status::Completed), (6, 1, Status::Failed)] {
        let mut rig = Rig::of(json!({"guard": guard(5), "step": [set("on", json!("on"))]}));
        rig.deliveries.push_back(Delivery::Lost);
        rig.pass(Duration::ZERO);
        rig.elect_another_leader();
        rig.level = level;
        rig.pass(2 * COMMAND_DEADLINE);
        assert_eq!(
            (rig.sent.len(), rig.status_of_plan()),
            (copies, Some(status))
        );
    }
}

#[test]
fn one_bad_reading_does_not_break_a_guard_that_is_read_seldom() {
    let mut seldom = guard(5);
    seldom[0]["every_ms"] = 60_000.into();
    let mut rig = Rig::of(json!({"guard": seldom, "step": [delay(100_000)]}));
    rig.pass(59 * SECOND);
    rig.quality = Quality::Bad;
    rig.pass(2 * SECOND);
    rig.quality = Quality::Good;
    rig.pass(41 * SECOND);
    assert_eq!(rig.status_of_plan(), Some(Status::Completed));
}

#[test]
fn a_cut_that_comes_to_light_at_a_condition_does_not_change_what_that_gave() {
    let second = with(set("second", json!(2)), "if", json!("true"));
    let mut rig = Rig::of(json!({"on_failure": "ask", "step": [second, set("third", json!(3))]}));
    rig.cut(false);
    rig.pass(SECOND);
    rig.decide(Choice::Continue);
    assert_eq!(rig.values(), json!([2, 3]));
}

#[test]
fn finally_waits_until_a_command_that_was_called_off_can_no_longer_act() {
    let mut rig = soak_and_tidy();
    rig.deliveries.push_back(Delivery::Lost);
    rig.pass(Duration::ZERO);
    rig.cancel_in_order(false);
    rig.pass(COMMAND_DEADLINE - SECOND);
    assert_eq!(
        (rig.sent.len(), rig.entry().progress.phase),
        (1, Phase::Finally)
    );
    rig.pass(2 * SECOND);
    assert_eq!(rig.values(), json!(["tidy", "note"]));
}

#[test]
fn a_plan_turns_to_finally_before_its_token_expires() {
    let mut rig = Rig::expiring(
        json!({"step": [delay(3_600_000)], "finally": [set("tidy", json!("tidy"))]}),
        Some(100 * SECOND),
    );
    rig.pass(39 * SECOND);
    assert_eq!(rig.status_of_plan(), None);
    rig.pass(2 * SECOND);
    assert!(rig.error().has_reason("token_ended") && rig.values() == json!(["tidy"]));
}

#[test]
fn a_persons_step_takes_one_confirmation_and_hands_on_its_numbers() {
    let weigh = json!({"name": "weigh", "person": "Weigh it", "enter": {"mass": "g"}, "timeout_ms": 60_000});
    let mut rig = Rig::new(&[with(weigh, "times", json!(2))]);
    let confirm = |rig: &mut Rig, attempt| {
        let change = PlanChange::Confirm {
            plan: rig.plan,
            attempt,
            output: json!({"mass": 2.5}),
        };
        rig.lab
            .propose(Proposal::new(CommandId::generate(), Change::Plan(change)))
    };
    rig.pass(SECOND);
    assert!(confirm(&mut rig, 0).is_ok());
    rig.pass(SECOND);
    assert!(confirm(&mut rig, 0).is_err_and(|it| it.has_reason("not_asked")));
    assert_eq!(rig.entry().results()["weigh"], json!({"mass": 2.5}));
    rig.pass(60 * SECOND);
    assert!(rig.error().has_reason("person_timed_out") && rig.recorded("plan_waiting") == 2);
}

/// A member that read the first release's row must agree with one that applied its log.
#[test]
fn the_first_releases_row_of_a_plan_reads_as_the_state_that_its_entries_give() {
    let undone = |name| with(write(name), "undo", json!({"write": {}}));
    let mut rig = Rig::of(
        json!({"on_failure": "compensate", "step": [undone("a"), undone("b"), write("c")]}),
    );
    rig.deliveries = [
        Delivery::Answered,
        Delivery::Answered,
        refusal(),
        Delivery::Answered,
        Delivery::Hanging,
    ]
    .into();
    rig.pass(SECOND);
    let PlanEntry { spec, progress } = rig.entry().clone();
    let mut released = json::to_value(&progress);
    let turns = progress
        .attempts
        .iter()
        .map(|it| with(json::to_value(it), "step", it.at.step.into()));
    let members = released.as_object_mut().unwrap();
    members.retain(|key, _| {
        [
            "term",
            "started_at",
            "paused",
            "decisions",
            "failure",
            "failed_receipt",
            "verdict",
            "ended_at",
        ]
        .contains(&&**key)
    });
    released["turns"] = turns.collect();
    (
        released["cursor"],
        released["is_compensating"],
        released["question"],
    ) = (1.into(), true.into(), Value::Null);
    let row = serde_json::from_value(json!({"course": [rig.plan, released]})).unwrap();
    let machine = StateMachine::from_iter([Row::Plan(spec), row]);
    let read = machine.row(&RowKey::Progress(rig.plan)).unwrap();
    assert_eq!(
        json::to_value(&read),
        json!({"course": [rig.plan, progress]})
    );
    // That release derived a command's id so, and a copy of it may be at the bench.
    let bytes = Digest::of_json(&(rig.plan, (0, true, 0))).0;
    assert_eq!(rig.sent[4].as_u128().to_be_bytes()[6..], bytes[..10]);
}

impl Rig {
    /// The path and status of each of the cluster's receipts that names a step.
    fn marked(&self) -> Value {
        let receipts = self.cluster_receipts().into_iter();
        let marked =
            receipts.filter_map(|it| Some(json!([it.vendor.fabric.step?.path, it.status])));
        marked.collect()
    }

    fn cluster_receipts(&self) -> Vec<Receipt> {
        let bodies = self.lab.runs.iter().flat_map(|run| &run.receipts);
        let receipts = bodies.filter_map(|(_, body)| serde_json::from_str::<Receipt>(body).ok());
        let session = &self.entry().spec.session.id;
        receipts
            .filter(|it| it.device_id.bench().is_none() && it.session_id == *session)
            .collect()
    }
}

#[test]
fn a_step_that_goes_wrong_without_a_benchs_receipt_gets_the_clusters() {
    let until = json!({"field": "level", "min": 5, "timeout_ms": 1000});
    let wait = json!({"name": "settle", "device": "b1/psu", "resource": "main", "until": until});
    let mut rig = Rig::of(json!({"on_failure": "ask", "step": [wait, write("on"), delay(10)]}));
    rig.deliveries.push_back(refusal());
    rig.pass(2 * SECOND);
    rig.decide(Choice::Continue);
    rig.decide(Choice::Continue);
    assert_eq!(rig.status_of_plan(), Some(Status::Failed));
    assert_eq!(
        rig.marked(),
        json!([["settle", "failed"], ["on", "rejected"]])
    );
}

#[test]
fn a_plans_receipt_names_the_step_at_which_it_was_stopped() {
    let mut rig = Rig::of(json!({"step": [delay(60_000)], "finally": [write("tidy")]}));
    rig.pass(SECOND);
    rig.cancel_in_order(false);
    rig.pass(SECOND);
    assert_eq!(
        rig.marked(),
        json!([["soak", "cancelled"], ["soak", "cancelled"]])
    );

    // The guard breaks once the write has completed, so no step fails.
    let mut rig = Rig::of(json!({
        "step": [{"name": "sweep", "run": "point", "times": 3, "guard": guard(1)}],
        "routine": {"point": [write("set"), delay(1000)]},
    }));
    rig.rise_per_command = 1;
    rig.pass(10 * SECOND);
    assert_eq!(rig.marked(), json!([["sweep/2/set", "failed"]]));
}

#[test]
fn a_plans_receipts_have_its_mode_or_their_devices_and_not_the_facilitys() {
    use fabric_schemas::manifest::Mode::{Hardware, Simulated};

    let mut rig = Rig::new(&[delay(10)]);
    rig.pass(SECOND);
    let mut spec = PlanSpec::clone(&rig.entry().spec);
    let mut receipt = rig.receipt().unwrap();
    (receipt.mode, spec.session.mode) = (Hardware, Simulated);
    assert_eq!(spec.claim(receipt.clone(), None).mode, Simulated);

    let device = rig.journal.manifest.device_id.clone();
    spec.session.mode = Hardware;
    assert_eq!(spec.claim(receipt.clone(), Some(&device)).mode, Hardware);
    spec.session.simulated.push(device.clone());
    assert_eq!(spec.claim(receipt, Some(&device)).mode, Simulated);
}
