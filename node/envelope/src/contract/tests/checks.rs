//! What a binding makes of an input.

use super::*;

fn dose(volume: f64) -> Value {
    json!({"volume": volume, "flow_rate": 10, "direction": "forward"})
}

#[test]
fn a_value_past_its_limit_is_a_safety_refusal_even_if_the_schema_refuses_it_too() {
    let error = refusal(&plain(), WRITE, json!({"voltage": 48}));
    assert_eq!(error.code, Code::EnvelopeViolation);
    assert_eq!(error.message, "voltage 48 V is above the limit of 12 V");
    let violation = json!({
        "path": "voltage", "kind": "max", "bound": 12, "value": 48, "unit": "V", "source": "binding",
        "limit_path": "voltage", "provenance": {"source": "vendor_doc", "ref": "manual, page 4"},
    });
    assert_eq!(error.details["violations"], json!([violation]));
    assert_eq!(
        (&error.details["bound"], &error.details["field"]),
        (&json!(12), &json!("voltage"))
    );
}

#[test]
fn the_first_step_that_fails_gives_the_refusal() {
    let contract = plain();
    for (capability, input, code) in [
        (
            WRITE,
            json!({"volts": 1, "tripped": true}),
            Code::FieldUnknown,
        ),
        (
            WRITE,
            json!({"tripped": true, "voltage": 48}),
            Code::NotWritable,
        ),
        (
            WRITE,
            json!({"range": 1, "voltage": 48}),
            Code::InputInvalid,
        ),
        (
            WRITE,
            json!({"coil": {"turns": 10}, "voltage": 48}),
            Code::InputInvalid,
        ),
        (WRITE, json!({"range": "mid"}), Code::EnvelopeViolation),
        (WRITE, json!({"voltage": "5"}), Code::InputInvalid),
        (WRITE, json!({}), Code::InputInvalid),
        (WRITE, json!([1]), Code::InputInvalid),
        (
            MOVE,
            json!({"joints": [9, 0], "force": 1}),
            Code::EnvelopeViolation,
        ),
        (
            MOVE,
            json!({"joints": [0, 0], "force": 1}),
            Code::LimitsUnset,
        ),
        (MOVE, json!({"joints": [0, 0, 0]}), Code::InputInvalid),
        (MOVE, json!({"sped": 1}), Code::InputInvalid),
        (
            MOVE,
            json!({"options": {"n": 1u64 << 53}}),
            Code::InputInvalid,
        ),
        // Inside the limit, which has no minimum, and outside the class's schema.
        (PUMP, dose(-1.0), Code::InputInvalid),
    ] {
        assert_eq!(
            refusal(&contract, capability, input.clone()).code,
            code,
            "{input}"
        );
    }
}

#[test]
fn a_patch_is_held_to_the_state_at_any_depth() {
    let read_only = refusal(
        &plain(),
        WRITE,
        json!({"coil": {"turns": 1, "temperature": 0}}),
    );
    assert_eq!(
        (&read_only.code, &read_only.details["fields"]),
        (&Code::NotWritable, &json!(["coil.temperature"]))
    );
    let unknown = refusal(&plain(), WRITE, json!({"coil": {"\u{1b}[2J": 1}}));
    assert_eq!(
        unknown.message,
        r#"the resource has no field coil."\u{1b}[2J"; you can write coil.turns, range, voltage"#
    );
}

#[test]
fn each_element_has_its_own_bound_and_name() {
    let error = refusal(&plain(), MOVE, json!({"joints": [1.5, 2.5]}));
    assert_eq!(
        error.message,
        "joints[0] (shoulder) 1.5 rad is above the limit of 1 rad"
    );
    assert_eq!(error.details["violations"][1]["bound"], 2);
}

#[test]
fn a_default_is_checked_and_drawn_but_never_filled_in() {
    let budgeted = at_site(json!({MOVE: {"speed": {"max": 100, "per": "session"}}})).unwrap();
    let checked = binding(&budgeted, MOVE).check(json!({})).unwrap();
    assert_eq!((checked.input(), checked.draws()), (&json!({}), &[5.0][..]));
    let slow = at_site(json!({MOVE: {"speed": {"max": 4}}})).unwrap();
    assert_eq!(refusal(&slow, MOVE, json!({})).details["source"], "overlay");
}

#[test]
fn a_default_inside_an_omitted_object_is_checked_too() {
    let contract = edited(json!({
        "/capabilities/2/input_schema/properties/options/properties": {"passes": {"type": "integer", "default": 3}},
        "/capabilities/2/limits/options.passes": {"max": 2},
    }));
    assert_eq!(
        refusal(&contract, MOVE, json!({})).details["path"],
        "options.passes"
    );
}

#[test]
fn site_limits_open_a_field_that_awaited_the_operator() {
    let unset = refusal(&plain(), MOVE, json!({"force": 1}));
    assert!(unset.has_reason("operator_required"));
    assert_eq!(unset.details["paths"], json!(["force"]));
    let budgeted = at_site(json!({MOVE: {"force": {"max": 9, "per": "session"}}})).unwrap();
    assert_eq!(
        refusal(&budgeted, MOVE, json!({"force": 1})).code,
        Code::LimitsUnset
    );
    let bounded = at_site(json!({MOVE: {"force": {"max": 2}}})).unwrap();
    binding(&bounded, MOVE).check(json!({"force": 2})).unwrap();
    assert_eq!(
        refusal(&bounded, MOVE, json!({"force": null})).details["kind"],
        "type"
    );
}

#[test]
fn hardware_takes_no_number_without_a_limit_except_to_stop() {
    let input = json!({"options": {"gains": [1]}});
    binding(&plain(), MOVE).check(input.clone()).unwrap();
    let real = edited(hardware(json!({})));
    let error = refusal(&real, MOVE, input);
    assert!(error.has_reason("no_limit"));
    assert_eq!(error.details["paths"], json!(["options.gains[0]", "speed"]));
    binding(&real, STOP)
        .check(json!({"deceleration": 3}))
        .unwrap();
}

#[test]
fn a_budget_draws_magnitudes_and_leaves_the_bound_on_each_call() {
    let contract = at_site(json!({MOVE: {"joints[*]": {"max": 1, "per": "session"}}})).unwrap();
    let checked = binding(&contract, MOVE)
        .check(json!({"joints": [-1, 2]}))
        .unwrap();
    assert_eq!(checked.draws(), [3.0]);
    assert_eq!(binding(&contract, MOVE).budgets[0].path, "joints");
    assert_eq!(
        refusal(&contract, PUMP, dose(1001.0)).details["bound"],
        1000
    );
}

#[test]
fn bindings_of_one_class_share_the_smallest_budget_and_nothing_else() {
    let contract = edited(json!({
        "/resources/-": {"resource_id": "second", "kind": "fluid.pump", "state_schema": {"type": "object"}},
        "/capabilities/-": {
            "capability_id": PUMP, "resource": "second",
            "limits": {"volume": {"min": 5, "max": 700, "per": "rolling_1h"}},
        },
    }));
    let (pump, second) = (CapabilityId::literal(PUMP), ResourceId::literal("second"));
    let first = contract
        .resolve(&pump, Some(&ResourceId::literal("output")))
        .unwrap();
    let second = contract.resolve(&pump, Some(&second)).unwrap();
    assert_eq!(
        (&first.budgets, first.budgets[0].limit),
        (&second.budgets, 700.0)
    );
    assert!(first.check(dose(1.0)).is_ok() && second.check(dose(1.0)).is_err());
    assert!(first.check(dose(2000.0)).is_err() && second.check(dose(2000.0)).is_ok());

    let ambiguous = contract.resolve(&pump, None).unwrap_err();
    assert!(ambiguous.code == Code::InvalidParams && ambiguous.has_reason("resource_required"));
    let elsewhere = contract
        .resolve(&pump, Some(&ResourceId::literal("arm")))
        .unwrap_err();
    assert_eq!(
        elsewhere.details["bound_resources"],
        json!(["output", "second"])
    );
    let absent = contract.resolve(&CapabilityId::literal("cap.world.step.v1"), None);
    assert_eq!(absent.unwrap_err().code, Code::CapabilityUnknown);
}

#[test]
fn a_refusal_stays_small_however_large_the_input() {
    let many: Object = (0..5000)
        .map(|n| (format!("{n}{}", "x".repeat(500)), json!(n)))
        .collect();
    let deep = (0..40).fold(json!(1), |inner, _| json!({"options": inner}));
    for capability in [WRITE, MOVE] {
        for input in [
            json!(many),
            json!({"range": "x".repeat(100_000)}),
            deep.clone(),
        ] {
            assert!(json::canonical(&refusal(&plain(), capability, input)).len() < 8000);
        }
    }
}

#[test]
fn an_output_and_a_state_are_held_to_their_schemas() {
    let contract = plain();
    binding(&contract, MOVE)
        .check_output(&json!({"reached": true}))
        .unwrap();
    assert_eq!(
        binding(&contract, MOVE)
            .check_output(&json!({}))
            .unwrap_err()
            .code,
        Code::OutputInvalid
    );
    let check = |state: Value| {
        contract.check_state(&ResourceId::literal("output"), state.as_object().unwrap())
    };
    assert_eq!(check(json!({"voltage": null})), Ok(()));
    assert_eq!(check(json!({"voltage": 31})), Ok(()));
    assert_eq!(
        check(json!({"voltage": "high"})).unwrap_err().code,
        Code::StateInvalid
    );
    assert_eq!(check(json!({})).unwrap_err().code, Code::StateInvalid);
}

#[test]
fn a_hash_leaves_out_only_what_is_excluded() {
    let state = json!({"voltage": 1, "coil": {"turns": 2, "temperature": 20.5}});
    let hashed = json!({"voltage": 1, "coil": {"turns": 2}});
    let (id, state) = (ResourceId::literal("output"), state.as_object().unwrap());
    assert_eq!(plain().resource_hash(&id, state), Digest::of_json(&hashed));
    let whole = DeviceState::from([(id, state.clone())]);
    assert_eq!(
        plain().state_hash(&whole),
        Digest::of_json(&json!({"output": hashed}))
    );
}
