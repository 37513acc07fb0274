use super::*;

fn of(fields: Value, limits: Value, state: Value) -> Inputs {
    let required = Vec::from_iter(fields.as_object().unwrap().keys());
    let schema = json!({"type": "object", "properties": fields, "required": required});
    let binding = json!({"input_schema": schema, "limits": limits});
    Inputs::of(&binding, &Value::Null, &json!({"state": state}), None)
}

fn probes(inputs: &Inputs) -> Value {
    json!(Vec::from_iter(inputs.beyond.iter().map(|(_, probe)| probe)))
}

#[test]
fn a_gentle_input_stays_near_the_state_and_turns_back_at_a_limit() {
    let gentle = |here: f64| {
        let limits = json!({"v": {"min": 0, "max": 5}});
        json!(of(json!({"v": {"type": "number"}}), limits, json!({"v": here})).gentle)
    };
    assert_eq!(gentle(1.5), json!([{"v": 1.51}, {"v": 1.52}]));
    assert_eq!(gentle(5.0), json!([{"v": 4.99}, {"v": 4.98}]));
}

#[test]
fn every_side_of_every_element_and_every_gap_of_a_set_is_probed() {
    let joints = json!({"q": {"type": "array", "minItems": 2, "items": {"type": "integer"}}});
    let inputs = of(
        joints,
        json!({"q": {"min": [-5, -7], "max": [50, 70]}}),
        Value::Null,
    );
    let expected = json!([{"q": [-6, 1]}, {"q": [51, 1]}, {"q": [1, -8]}, {"q": [1, 71]}]);
    assert_eq!(probes(&inputs), expected);

    let gain = json!({"g": {"type": "integer"}});
    let inputs = of(gain, json!({"g": {"allowed": [1, 2, 10]}}), Value::Null);
    assert_eq!(probes(&inputs), json!([{"g": 0}, {"g": 11}, {"g": 3}]));
}

#[test]
fn a_limit_that_no_input_reaches_is_listed_and_not_dropped() {
    let fields = json!({"id": {"type": "string", "pattern": "^A$"}, "v": {"type": "number"}});
    let inputs = of(fields, json!({"v": {"max": 5}}), Value::Null);
    assert_eq!(inputs.beyond, [("v".to_owned(), None)]);
}
