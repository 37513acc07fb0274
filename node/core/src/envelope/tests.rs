//! Windows and guards, with time as an argument.

use std::time::Duration;

use fabric_envelope::instrument::Sample;
use fabric_proto::bench::Actor;
use fabric_schemas::manifest::Quality;
use fabric_schemas::{ResourceId, SessionId};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::*;
use crate::tests::fixtures::{DOSE, command_of, describe, operator, order, rules};

const HOUR_MS: u64 = 3_600_000;

/// A device with no runtime: a command that is admitted takes effect and ends at once.
struct Model {
    rules: Rules,
    ledger: Ledger,
    sample: Sample,
    session: SessionId,
}

impl Model {
    fn new(edit: impl FnOnce(&mut Value)) -> Self {
        let state: fabric_schemas::Object =
            serde_json::from_value(json!({ "level": 0, "ready": true })).unwrap();
        Self {
            rules: rules(describe(edit), true),
            ledger: Ledger::default(),
            sample: state.into(),
            session: SessionId::generate(),
        }
    }

    fn guarded(guards: Value) -> Self {
        Self::new(|device| device["capabilities"][0]["x-fabric"] = guards)
    }

    fn budgeted(max: u32, per: &str) -> Self {
        Self::new(|d| {
            d["safety"]["envelope"][DOSE] = json!({ "volume": { "max": max, "per": per } })
        })
    }

    fn run(&mut self, class: &'static str, input: Value, now_ms: u64) -> Result<(), MhsError> {
        let binding = self
            .rules
            .contract
            .resolve(&CapabilityId::literal(class), None)?;
        let by = Actor {
            principal: operator(),
            session_id: self.session.clone(),
            session_remaining_ms: HOUR_MS,
            client: None,
            step: None,
            turn: None,
            labels: Default::default(),
        };
        let request = Request {
            binding,
            command: &command_of(by, class, Value::Null),
            input_digest: Digest::of_json(&input),
            part: super::Part::Whole,
            lease: None,
            cuts: &UntoldCuts::default(),
            age_ms: 0,
            date: Timestamp::default(),
            sent_before_stop: false,
            switches_off: binding.safe_inputs.switches_off(&input),
        };
        let moment = Moment {
            now_ms,
            revision: 0,
            readings: &[(ResourceId::literal("main"), Ok(self.sample.clone()))].into(),
            interlocks: &[("door".to_owned(), InterlockState::Closed)].into(),
            occupancy: &Occupancy::Free,
            overdue: false,
        };
        let (command, before) = (binding.check(input)?, self.ledger.clone());
        let admitted = admit(&self.rules, &mut self.ledger, request, &command, moment);
        admitted
            .inspect_err(|_| assert_eq!(self.ledger, before, "a refusal changed the ledger"))?;
        self.ledger.end_swings(None, now_ms);
        self.sample.state.extend(command.fields().clone());
        Ok(())
    }

    fn write(&mut self, level: f64, now_ms: u64) -> Result<(), MhsError> {
        self.run(CapabilityId::CONFIGURE, json!({ "level": level }), now_ms)
    }

    fn dose(&mut self, volume: f64, now_ms: u64) -> Result<(), MhsError> {
        self.run(DOSE, json!({ "volume": volume }), now_ms)
    }
}

fn slewed() -> Model {
    Model::guarded(json!({ "slew": { "level": { "max_change": 2, "per_ms": 1000 } } }))
}

#[test]
fn small_steps_add_up_within_a_slew_window() {
    let mut model = slewed();
    assert!(model.write(1.5, 0).is_ok() && model.write(2.0, 900).is_ok());
    assert!(model.write(2.5, 1000).is_err());
    assert!(model.write(3.6, 1001).is_err() && model.write(3.5, 1001).is_ok());
}

#[test]
fn a_step_of_exactly_the_slew_limit_survives_binary_rounding() {
    let mut model = slewed();
    assert!(model.write(2.0, 0).is_ok() && model.write(2.4, 2000).is_ok());
    assert_ne!(4.4 - 2.4, 2.0, "the step is too large by a rounding error");
    assert!(model.write(4.4, 4000).is_ok());
}

#[test]
fn slew_is_measured_from_what_the_instrument_shows() {
    let mut model = slewed();
    model.sample.state["level"] = 10.into();
    assert!(model.write(1.0, 0).is_err() && model.write(9.0, 0).is_ok());
    model
        .sample
        .quality
        .insert("level".into(), Quality::Uncertain);
    assert!(
        model
            .write(9.0, 5000)
            .unwrap_err()
            .has_reason("reading_unusable")
    );
}

#[test]
fn a_rate_limit_says_when_to_come_back() {
    let mut model = Model::guarded(json!({ "rates": [{ "max_calls": 2, "per_ms": 100 }] }));
    assert!(model.write(1.0, 0).is_ok() && model.write(1.0, 30).is_ok());
    assert_eq!(
        model.write(1.0, 40).unwrap_err().details["retry_after_ms"],
        60
    );
    assert!(model.write(1.0, 100).is_ok() && model.write(1.0, 101).is_err());
}

#[test]
fn a_precondition_needs_a_good_and_fresh_reading() {
    let condition = json!({ "field": "ready", "equals": true, "max_age_ms": 500, "description": "it is ready" });
    let mut model = Model::guarded(json!({ "preconditions": [condition] }));
    model.sample.age = Duration::from_millis(500);
    assert!(model.write(1.0, 0).is_ok());
    model.sample.age = Duration::from_millis(501);
    assert!(model.write(1.0, 0).unwrap_err().has_reason("reading_stale"));
    model.sample.age = Duration::ZERO;
    model.sample.quality.insert("ready".into(), Quality::Bad);
    assert!(
        model
            .write(1.0, 0)
            .unwrap_err()
            .has_reason("reading_unusable")
    );
}

#[test]
fn a_budget_drains_after_its_window_and_not_before() {
    let mut model = Model::budgeted(60, "rolling_1h");
    assert!(model.dose(50.0, 0).is_ok());
    let refusal = model.dose(20.0, HOUR_MS - 1).unwrap_err();
    assert_eq!(
        (&refusal.details["used"], &refusal.details["retry_after_ms"]),
        (&json!(50.0), &json!(1))
    );
    assert!(model.dose(20.0, HOUR_MS).is_ok());
}

#[test]
fn a_session_budget_lasts_as_long_as_its_session() {
    let mut model = Model::budgeted(60, "session");
    assert!(model.dose(50.0, 0).is_ok() && model.dose(20.0, 1000 * HOUR_MS).is_err());
    model.session = SessionId::generate();
    assert!(model.dose(20.0, 1000 * HOUR_MS).is_ok());
}

#[test]
fn a_reset_waits_for_a_stop_that_is_still_on_its_way() {
    let mut model = Model::new(|_| {});
    model.ledger.engage(&order(), Default::default());
    let release = Release {
        epoch: None,
        by: &operator(),
        interlocks: &[("door".to_owned(), InterlockState::Closed)].into(),
        stop_path_started: true,
        stop_path_running: true,
        operation_running: false,
        sent_before_stop: false,
        overdue: false,
    };
    let check = |release| check_release(&model.rules.contract, &model.ledger, release);
    assert!(check(release).unwrap_err().has_reason("stop_path_pending"));
    let answered = Release {
        stop_path_running: false,
        ..release
    };
    assert_eq!(check(answered), Ok(()));
    assert_eq!(
        check(Release {
            overdue: true,
            ..answered
        }),
        Err(overdue())
    );
}

proptest! {
    #![proptest_config(Config { cases: 32, rng_seed: RngSeed::Fixed(47), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_window_ever_holds_more_change_than_the_slew_limit(
        steps in prop::collection::vec((0..400u64, -1.5..2.5f64), 200),
    ) {
        // Each value with the time at which it was replaced.
        let (mut model, mut now_ms, mut present, mut past) = (slewed(), 0, 0.0, Vec::new());
        for (wait_ms, change) in steps {
            now_ms += wait_ms;
            let level = f64::clamp(present + change, 0.0, 100.0);
            let in_window = past.iter().filter(|(until_ms, _)| until_ms + 1000 >= now_ms);
            let fits = in_window.map(|(_, v)| v).chain([&present]).all(|v| (level - v).abs() <= 2.0);
            prop_assert_eq!(model.write(level, now_ms).is_ok(), fits);
            if fits {
                past.push((now_ms, present));
                present = level;
            }
        }
    }

    #[test]
    fn no_hour_ever_holds_more_than_the_budget(
        doses in prop::collection::vec((0..HOUR_MS / 20, 0..=50u32), 200),
    ) {
        let (mut model, mut now_ms, mut given) = (Model::budgeted(200, "rolling_1h"), 0, Vec::<(u64, u32)>::new());
        for (wait_ms, volume) in doses {
            now_ms += wait_ms;
            let within = |ms: u64| given.iter().filter(|(at, _)| at + ms > now_ms).map(|(_, v)| v).sum::<u32>();
            if model.dose(volume.into(), now_ms).is_ok() {
                prop_assert!(within(HOUR_MS) + volume <= 200);
                given.push((now_ms, volume));
            } else {
                prop_assert!(within(HOUR_MS + HOUR_MS / 120) + volume > 200);
            }
        }
    }
}
