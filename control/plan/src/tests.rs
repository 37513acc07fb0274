use fabric_schemas::{EndpointId, published};
use fabric_source::Source;
use serde_json::json;

use super::*;

const HEADING: &str = "version = 1\nname = 'p'\nrevision = '1'\ninputs.volume = 20\n";

fn compile(body: &str, given: Value) -> Result<Plan, Vec<String>> {
    let document: Value = toml::from_str(&format!("{HEADING}{body}")).unwrap();
    let endpoint = EndpointId::literal("mhs://lab");
    Plan::compile(&document, given.as_object().unwrap(), &endpoint)
        .map_err(|mistakes| mistakes.iter().map(PlanMistake::to_string).collect())
}

const PULSES: &str = r#"
step = [
  {name = "fill", run = "pulse", times = 2},
  {name = "note", device = "b1/register", write = {value = "${dose.peaks.1}"}, undo.write.value = "${note.was}"},
]
routine.pulse = [{name = "dose", device = "b3/pump", call = "cap.actuation.pump.v1", input.volume = "${inputs.volume}"}]
"#;

#[test]
fn a_placeholder_takes_an_input_or_the_latest_output_of_its_step() {
    let plan = compile(PULSES, json!({"volume": 7})).unwrap();
    let names: Vec<_> = plan.steps.iter().map(|step| &step.name).collect();
    assert_eq!(names, ["fill/1/dose", "fill/2/dose", "note"]);
    let outputs = [
        json!({"peaks": [1, 2]}),
        json!({"peaks": [3, "${inputs.volume}"]}),
        json!({"was": 5}),
    ];
    let input = |step, is_undo| plan.input_of(step, is_undo, |it| outputs.get(it)).unwrap();
    assert_eq!(input(1, false), json!({"volume": 7}));
    assert_eq!(input(2, false), json!({"value": "${inputs.volume}"}));
    assert_eq!(input(2, true), json!({"value": 5}));

    // The second dose was skipped, and the first one's output must not stand in for it.
    let stale = plan.input_of(2, false, |it| outputs[..1].get(it));
    assert_eq!(stale.unwrap_err().message, "${dose.peaks.1} has no value");
}

#[test]
fn cycles_and_runaway_nesting_are_refused() {
    let chain = |depth: usize, times: usize, last: &str| {
        let mut text = "step = [{name = 'top', run = 'r1'}]\n".to_owned();
        for level in 1..depth {
            let next = format!("run = 'r{}', times = {times}", level + 1);
            text += &format!("routine.r{level} = [{{name = 's{level}', {next}}}]\n");
        }
        text += &format!("routine.r{depth} = [{{name = 'last', {last}}}]");
        compile(&text, json!({}))
    };
    assert_eq!(chain(3, 16, "delay_ms = 1").unwrap().steps.len(), 256);
    assert_eq!(chain(4, 1, "delay_ms = 1").unwrap().steps.len(), 1);
    for (outcome, cause) in [
        (chain(2, 1, "run = 'r1'"), "runs itself: r1 > r2 > r1"),
        (chain(5, 1, "delay_ms = 1"), "nest more than 4 deep"),
        (chain(4, 256, "delay_ms = 1"), "more than 256 steps"),
    ] {
        let mistakes = outcome.unwrap_err();
        assert!(mistakes[0].contains(cause), "{mistakes:?}");
    }
}

#[test]
fn each_mistake_in_a_step_is_named() {
    #[rustfmt::skip]
    let cases = [
        ("device = 'b1/psu'", "needs one of `call`"),
        ("delay_ms = 1, write = {}", "`delay_ms` does not go with `write`"),
        ("delay_ms = 1, undo.write = {}", "`undo` does not go with `delay_ms`"),
        ("delay_ms = 0", "`delay_ms` is 0"),
        ("delay = 5", "did you mean `delay_ms`"),
        ("write = {}", "`device` is missing"),
        ("device = 'psu', write = {}", "write bench/device"),
        ("device = 'b1/psu', write = {}, undo = {}", "`undo`: it needs either"),
        ("device = 'b1/psu', write.v = '${inputs.volum}'", "not among the plan's inputs"),
        ("device = 'b1/psu', write.v = '${s.v}'", "no earlier step"),
        ("device = 'b1/psu', write.v = '${inputs.volume} uL'", "nothing around it"),
        ("device = 'b1/psu', until = {field = 'v', timeout_ms = 1}", "needs either `equals`"),
        ("device = 'b1/psu', until = {field = 'v', min = 2, max = 1, timeout_ms = 1}", "above `max`"),
        ("run = 'rinse'", "no routine `rinse`"),
    ];
    for (keys, cause) in cases {
        let mistakes = compile(&format!("step = [{{name = 's', {keys}}}]"), json!({})).unwrap_err();
        assert!(mistakes[0].contains(cause), "{keys}: {mistakes:?}");
    }
}

#[test]
fn all_mistakes_are_listed_and_a_file_points_at_the_first() {
    let body = "[[step]]\nname = 'a'\ndelay_ms = 1\n[[step]]\nname = 'a'\ndelay_ms = 1\n";
    let mistakes = compile(body, json!({"volumes": 1})).unwrap_err();
    assert!(
        mistakes[0].contains("did you mean `volume`"),
        "{mistakes:?}"
    );
    assert_eq!(mistakes[1..], ["step `a`: another step has this name"]);
    let mistake = read(&Source::new("p.toml", &format!("{HEADING}{body}"))).unwrap_err();
    assert_eq!(mistake.line, Some(8));
}

#[test]
fn a_condition_compares_numbers_by_value() {
    let condition = |mut keys: Value| {
        (keys["field"], keys["timeout_ms"]) = ("v".into(), 1.into());
        Condition::deserialize(keys).unwrap()
    };
    assert!(condition(json!({"equals": 2})).holds(&json!(2.0)));
    assert!(!condition(json!({"equals": false})).holds(&Value::Null));
    let range = condition(json!({"min": 1, "max": 2}));
    let held = [json!(0.9), json!(1), json!(2), json!("2")].map(|it| range.holds(&it));
    assert_eq!(held, [false, true, true, false]);
}

#[test]
fn the_example_fits_the_schema() {
    let text = include_str!("../../../examples/experiment/plan.toml");
    let example = read(&Source::new("plan.toml", text)).unwrap();
    assert_eq!(published::validate("plan", &example), Ok(()));
}
