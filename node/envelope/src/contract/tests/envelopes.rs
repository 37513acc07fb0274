//! Generated envelopes, judged by a model that tries every rule on every leaf.

use std::cell::Cell;

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;

const RUN: &str = "cap.process.run.v1";
/// Its class limits `target_temperature` to -50..=300.
const HEAT: &str = "cap.thermal.setpoint.v1";

/// Each path that a rule may have, and a pattern for the leaves that it covers.
const PATHS: [(&str, &str, &str); 10] = [
    (HEAT, "target_temperature", "target_temperature"),
    (RUN, "parameters.gain", "gain"),
    (RUN, "parameters.pair", "pair *"),
    (RUN, "parameters.pair[*]", "pair *"),
    (RUN, "parameters.pair[1]", "pair 1"),
    (RUN, "parameters.rows[*].cells", "row *"),
    (RUN, "parameters.rows[*].cells[0]", "row * cell 0"),
    (RUN, "parameters.rows[1].cells[*]", "row 1 *"),
    (RUN, "parameters.rows[0].cells[0]", "row 0 cell 0"),
    (RUN, "parameters.rows[2].cells[1]", "row 2 cell 1"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Binding,
    Envelope,
    Pattern,
    Site,
}

#[derive(Clone, Debug)]
struct Rule {
    min: Option<i32>,
    /// Only a rule for the whole of `pair` uses the second, for its second element.
    max: [i32; 2],
    allowed: Option<Vec<i32>>,
}

/// By source and position in `PATHS`.
type Rules = BTreeMap<(Source, usize), Rule>;

#[derive(Clone, Debug)]
struct Input {
    temperature: f64,
    gain: Option<f64>,
    pair: Option<[f64; 2]>,
    rows: Vec<Vec<f64>>,
}

/// Bounds and values are multiples of 50 or just beside one, so that they often meet.
fn rules() -> impl Strategy<Value = Rules> {
    let step = |range: std::ops::Range<i32>| range.prop_map(|n| n * 50);
    let rule = (
        option::of(step(-3..2)),
        [step(0..8), step(0..8)],
        option::weighted(0.15, vec(step(-1..4), 1..4)),
    );
    let rule = rule.prop_map(|(min, max, allowed)| Rule { min, max, allowed });
    let source = select(
        &[
            Source::Binding,
            Source::Envelope,
            Source::Pattern,
            Source::Site,
        ][..],
    );
    proptest::collection::btree_map((source, 0..PATHS.len()), rule, 0..7)
}

fn inputs() -> impl Strategy<Value = Input> {
    let value = || {
        (-4..9, select(&[0.0, 0.0, 0.0, -1e-9, 1e-9][..]))
            .prop_map(|(n, off)| f64::from(n * 50) + off)
    };
    let parts = (
        value(),
        option::of(value()),
        option::of([value(), value()]),
        vec(vec(value(), 0..3), 0..4),
    );
    parts.prop_map(|(temperature, gain, pair, rows)| Input {
        temperature,
        gain,
        pair,
        rows,
    })
}

fn compile_rules(rules: &Rules, with_site: bool) -> Result<Contract, MhsError> {
    let number = json!({"type": "number", "x-mhs-unit": "1"});
    let row =
        json!({"type": "object", "properties": {"cells": {"type": "array", "items": number}}});
    let parameters = json!({"properties": {
        "gain": number,
        "pair": {"type": "array", "items": number, "minItems": 2, "maxItems": 2},
        "rows": {"type": "array", "items": row},
    }});
    let resource =
        |id, kind| json!({"resource_id": id, "kind": kind, "state_schema": {"type": "object"}});
    let mut edits = json!({
        "/resources": [resource("zone", "thermal.zone"), resource("unit", "process.controller")],
        "/capabilities": [
            {"capability_id": HEAT, "resource": "zone"},
            {"capability_id": RUN, "resource": "unit", "input_schema": {"properties": {"parameters": parameters}}},
        ],
        "/safety/risk_class": "R2", "/safety/interlocks": null, "/safety/envelope": {},
    });
    let mut site = Value::Null;
    for ((source, place), rule) in rules {
        let (class, path, _) = PATHS[*place];
        let max = if path.ends_with("pair") {
            json!(rule.max)
        } else {
            json!(rule.max[0])
        };
        let limits = match source {
            Source::Binding => &mut edits["/capabilities"][usize::from(class == RUN)]["limits"],
            Source::Envelope => &mut edits["/safety/envelope"][class],
            Source::Pattern => &mut edits["/safety/envelope"][class.replace(".v1", ".*")],
            Source::Site if with_site => &mut site[class],
            Source::Site => continue,
        };
        limits[path] = json!({"min": rule.min, "max": max, "allowed": rule.allowed});
    }
    compile(&edits, &site)
}

impl Input {
    fn leaves(&self) -> Vec<(String, f64)> {
        let mut leaves = vec![("target_temperature".to_owned(), self.temperature)];
        leaves.extend(self.gain.map(|gain| ("gain".to_owned(), gain)));
        leaves.extend(
            self.pair
                .iter()
                .flatten()
                .zip(0..)
                .map(|(value, n)| (format!("pair {n}"), *value)),
        );
        for (cells, row) in self.rows.iter().zip(0..) {
            leaves.extend(
                cells
                    .iter()
                    .zip(0..)
                    .map(|(value, n)| (format!("row {row} cell {n}"), *value)),
            );
        }
        leaves
    }

    fn is_inside(&self, class: &str, rules: &Rules) -> bool {
        let keeps = |(leaf, value): &(String, f64)| {
            rules.iter().all(|((_, place), rule)| {
                let (of_class, path, covers) = PATHS[*place];
                let max = rule.max[usize::from(path.ends_with("pair") && leaf == "pair 1")];
                let holds = rule.min.is_none_or(|min| *value >= min.into())
                    && *value <= max.into()
                    && rule
                        .allowed
                        .iter()
                        .all(|all| all.iter().any(|one| *value == f64::from(*one)));
                holds || of_class != class || !fabric_schemas::glob::glob(covers, leaf)
            })
        };
        self.leaves().iter().all(keeps)
            && (class != HEAT || (-50.0..=300.0).contains(&self.temperature))
    }

    fn for_class(&self, class: &str) -> Value {
        if class == HEAT {
            return json!({"target_temperature": self.temperature});
        }
        let rows: Value = self
            .rows
            .iter()
            .map(|cells| json!({"cells": cells}))
            .collect();
        let mut parameters = json!({"gain": self.gain, "pair": self.pair, "rows": rows});
        parameters
            .as_object_mut()
            .unwrap()
            .retain(|_, value| !value.is_null());
        json!({"recipe_ref": "r", "parameters": parameters})
    }
}

/// Runs `property` on generated cases. It says which of two outcomes it saw, and both must be common.
fn for_all(property: impl Fn(&Rules, &[Input]) -> [u32; 2]) {
    let config = Config {
        cases: 400,
        rng_seed: RngSeed::Fixed(42),
        failure_persistence: None,
        ..Config::default()
    };
    let seen = Cell::new([0, 0]);
    let run = TestRunner::new(config).run(&(rules(), vec(inputs(), 24)), |(rules, inputs)| {
        let ([a, b], [more_a, more_b]) = (seen.get(), property(&rules, &inputs));
        seen.set([a + more_a, b + more_b]);
        Ok(())
    });
    run.unwrap();
    assert!(seen.get().iter().all(|count| *count >= 30), "{seen:?}");
}

#[test]
fn an_input_passes_unaltered_exactly_if_it_is_inside_every_limit() {
    for_all(|rules, inputs| {
        let mut seen = [0, 0];
        let Ok(contract) = compile_rules(rules, true) else {
            return seen;
        };
        for (input, class) in inputs
            .iter()
            .flat_map(|input| [(input, HEAT), (input, RUN)])
        {
            let inside = input.is_inside(class, rules);
            let outcome = binding(&contract, class).check(input.for_class(class));
            let outcome = outcome
                .map(|checked| checked.input().clone())
                .map_err(|error| error.code.clone());
            assert_eq!(
                outcome,
                inside
                    .then(|| input.for_class(class))
                    .ok_or(Code::EnvelopeViolation)
            );
            seen[usize::from(inside)] += 1;
        }
        seen
    });
}

#[test]
fn site_limits_are_refused_or_admit_nothing_new() {
    for_all(|rules, inputs| {
        let has_site_limits = rules.keys().any(|(source, _)| *source == Source::Site);
        let Some(regular) = compile_rules(rules, false).ok().filter(|_| has_site_limits) else {
            return [0, 0];
        };
        let narrowed = match compile_rules(rules, true) {
            Ok(narrowed) => narrowed,
            Err(error) => {
                assert_eq!(error.details["source"], "overlay", "{error}");
                return [1, 0];
            }
        };
        for (input, class) in inputs
            .iter()
            .flat_map(|input| [(input, HEAT), (input, RUN)])
        {
            let admits = |contract| {
                binding(contract, class)
                    .check(input.for_class(class))
                    .is_ok()
            };
            assert!(admits(&regular) || !admits(&narrowed));
        }
        [0, 1]
    });
}
