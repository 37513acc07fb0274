use fabric_schemas::{EndpointId, MhsError, published};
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

impl Outputs for Value {
    fn output(&self, name: &str) -> Option<&Value> {
        self.get(name)
    }
}

/// The positions of a run in which every `if` holds, and no `repeat` ends early.
fn positions(plan: &Plan) -> Vec<Position> {
    let (mut cursors, mut run) = (plan.first_cursors(), Vec::new());
    while let Some(at) = cursors.first().cloned() {
        let holds = matches!(plan.steps[at.step].work, Work::If { .. });
        plan.advance(&mut cursors, &at, holds);
        run.push(at);
    }
    run
}

fn paths(plan: &Plan) -> Vec<String> {
    positions(plan).iter().map(|at| plan.path(at)).collect()
}

fn input(plan: &Plan, at: &Position, is_undo: bool, outputs: &Value) -> Result<Value, Unfilled> {
    let action = plan.steps[at.step].action(is_undo).unwrap();
    Scope::new(plan, at, Some(outputs)).input(action)
}

/// What an expression gives after a step `warm-up` with this output.
fn evaluate(expression: &str, output: Value) -> Result<Value, String> {
    let steps = json!([
        {"name": "warm-up", "device": "b1/bath", "read": true},
        {"name": "set", "device": "b1/bath", "write": {"v": expression}},
    ]);
    let inputs = json!({"volume": 20, "soak-ms": 5, "wells": ["A1", "B2"]});
    let document =
        json!({"version": 1, "name": "p", "revision": "1", "inputs": inputs, "step": steps});
    let plan = Plan::compile(&document, &Object::new(), &EndpointId::literal("mhs://lab"))
        .map_err(|mistakes| mistakes[0].to_string())?;
    let filled = input(
        &plan,
        &positions(&plan)[1],
        false,
        &json!({ "warm-up": output }),
    );
    filled
        .map(|mut it| it["v"].take())
        .map_err(|it| MhsError::from(it).message.clone())
}

#[test]
fn a_placeholder_takes_an_input_or_the_output_of_its_step() {
    let plan = compile(PULSES, json!({"volume": 7})).unwrap();
    assert_eq!(paths(&plan), ["fill/1/dose", "fill/2/dose", "note"]);
    let (run, outputs) = (
        positions(&plan),
        json!({"dose": {"peaks": [3, "${inputs.volume}"]}, "note": {"was": 5}}),
    );
    let input = |place: usize, is_undo| input(&plan, &run[place], is_undo, &outputs).unwrap();
    assert_eq!(input(1, false), json!({"volume": 7}));
    assert_eq!(input(2, false), json!({"value": "${inputs.volume}"}));
    assert_eq!(input(2, true), json!({"value": 5}));
}

#[test]
fn arithmetic_is_what_a_scientist_expects() {
    let output = json!({"t": 21.5, "n": 3, "peaks": [4, 9], "x-y": 1, "mode": "run"});
    for (expression, expected) in [
        ("${7 / 2}", json!(3.5)),
        ("${warm-up.t * 2}", json!(43)),
        ("${warm-up.n + 0.5}", json!(3.5)),
        ("${warm-up.t-1}", json!(20.5)),
        ("${warm-up.t-warm-up.n}", json!(18.5)),
        ("${warm-up.x-y}", json!(1)),
        ("${inputs.soak-ms*2}", json!(10)),
        ("${0.1 + 0.2}", json!(0.3)),
        ("${1.5e-3 * 2}", json!(0.003)),
        ("${warm-up.n % 2 == 1}", json!(true)),
        ("${sqrt(warm-up.peaks.1) + warm-up.peaks[0]}", json!(7)),
        ("${min(abs(-3), pow(2, 3)) + round(2.6)}", json!(6)),
        ("${size(inputs.wells) / 4}", json!(0.5)),
        ("${inputs.wells[warm-up.n - 2]}", json!("B2")),
        (
            "${warm-up.mode == 'run' && warm-up.mode.startsWith('r')}",
            json!(true),
        ),
        (
            "${has(warm-up.absent) ? warm-up.absent : 'warm-up.t'}",
            json!("warm-up.t"),
        ),
        (
            "${inputs.volume} uL at ${warm-up.t}",
            json!("20 uL at 21.5"),
        ),
    ] {
        assert_eq!(
            evaluate(expression, output.clone()),
            Ok(expected),
            "{expression}"
        );
    }
}

#[test]
fn an_expression_that_gives_no_sound_value_is_an_error() {
    let nested = format!("${{{}1{}}}", "(".repeat(400), ")".repeat(400));
    let chained = format!("${{1{}}}", "+1".repeat(400));
    for (expression, cause) in [
        ("${warm-up.absent}", "${warm-up.absent} has no value"),
        ("${warm-up.bad != 5}", "${warm-up.bad} has no value"),
        ("${!(warm-up.absent > 5)}", "${warm-up.absent} has no value"),
        ("${1 / warm-up.zero}", "not a finite number"),
        ("${sqrt(-1)}", "not a finite number"),
        ("${warmup.zero + 1}", "did you mean `warm-up`"),
        ("${[1].map(x, x)}", "no function `map`"),
        ("${tan(1)}", "no function `tan`"),
        ("${1 +}", "${1 +}: "),
        ("${1", "without its `}`"),
        ("${inputs.wells[2]}", "out of bounds"),
        (&nested, "limit"),
        (&chained, "limit"),
    ] {
        let error = evaluate(expression, json!({"bad": null, "zero": 0})).unwrap_err();
        assert!(error.contains(cause), "{expression}: {error}");
    }
}

#[test]
fn no_expression_panics_or_overflows_a_workers_stack() {
    let deepest = format!("${{{}1{}}}", "abs(1+".repeat(7), "+1)".repeat(7));
    let bracketed = format!("${{{}1{}}}", "(".repeat(15), ")".repeat(15));
    let tokens = [
        "warm-up", ".", "t", "-", "(", ")", "[", "]", "'", "\"", "\\", "é", " ", "1", "9e999",
        "has(", "size", "?", ":", "&&", "!", "{", "%", ",", "b'", "0x", "u", "in", "null", "min(",
    ];
    let worker = std::thread::Builder::new().stack_size(1 << 20);
    let evaluations = worker.spawn(move || {
        assert_eq!(evaluate(&deepest, json!({})), Ok(json!(15)));
        assert_eq!(evaluate(&bracketed, json!({})), Ok(json!(1)));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let text: String = (0..random.usize(1..10))
                .map(|_| tokens[random.usize(..tokens.len())])
                .collect();
            drop(evaluate(&format!("${{{text}}}"), json!({"t": [1]})));
        }
    });
    evaluations.unwrap().join().unwrap();
}

const GRID: &str = r#"
step = [
  {name = "rows", run = "row", for = {name = "x", values = [10, 20]}},
  {name = "both", parallel = ["left", "right"]},
]
routine.row = [
  {name = "set", device = "b1/stage", write.to = "${x + y}", for = {name = "y", from = -0.3, to = 0.6, points = 4}},
]
routine.left = [{name = "a", delay_ms = 100, times = 2}]
routine.right = [{name = "b", delay_ms = 500, if = "inputs.volume > 0"}]
finally = [{name = "tidy", delay_ms = 7}]
"#;

#[test]
fn a_grid_has_round_points_and_marks_that_sort_in_the_order_of_the_run() {
    let plan = compile(GRID, json!({})).unwrap();
    let mark = |at: &Position| Scope::new(&plan, at, None).mark(PlanId::from_u128(1), 0, false);
    let marks: Vec<_> = positions(&plan).iter().map(mark).collect();
    assert!(marks.is_sorted_by(|a, b| a.position < b.position));
    assert_eq!(marks[5].path, "rows/2/set/2");
    let ys = marks[..4].iter().map(|it| it.loops[1].value.clone());
    assert_eq!(Value::from_iter(ys), json!([-0.3, 0, 0.3, 0.6]));
    let last = &positions(&plan)[7];
    assert_eq!(
        input(&plan, last, false, &json!({})),
        Ok(json!({"to": 20.6}))
    );
    assert_eq!(plan.steps_total(), 12);
    assert_eq!(plan.least_ms(0..plan.steps.len()), 207);
}

#[test]
fn a_walk_takes_branches_from_their_fork_and_leaves_out_what_a_known_condition_does() {
    let times = |volume: u8| {
        let (plan, mut times) = (
            compile(GRID, json!({ "volume": volume })).unwrap(),
            BTreeMap::new(),
        );
        plan.walk(&Pace::default(), &mut |visit| {
            times.insert(plan.path(visit.at), visit.at_ms);
            std::ops::ControlFlow::Continue(())
        });
        (times["both/a/1"], times["tidy"])
    };
    assert_eq!([times(1), times(0)], [(9, 512), (9, 212)]);
}

#[test]
fn the_last_branch_to_end_goes_on_whichever_it_is() {
    let plan = compile(GRID, json!({})).unwrap();
    for seed in 0..20 {
        let (mut random, mut cursors, mut run) = (
            fastrand::Rng::with_seed(seed),
            plan.first_cursors(),
            Vec::new(),
        );
        while let Some(at) = random.choice(&cursors).cloned() {
            plan.advance(&mut cursors, &at, true);
            run.push(at);
        }
        assert_eq!(plan.path(run.last().unwrap()), "tidy");
        let mut expected = positions(&plan);
        expected.sort();
        run.sort();
        assert_eq!(run, expected);
    }
}

#[test]
fn what_a_run_could_not_know_or_do_is_refused() {
    let read = "device = 'b1/bath', read = true";
    let branches = |left: &str, right: &str| {
        format!(
            "step = [{{name = 's', parallel = ['l', 'r']}}]\nroutine.l = [{left}]\nroutine.r = [{right}]"
        )
    };
    let looped = |keys: &str, body: &str| {
        format!(
            "step = [{{name = 's', run = 'r', {keys}}}]\nroutine.r = [{{name = 'm', {read}}}, {body}]"
        )
    };
    let write = "name = 'w', device = 'b1/psu', write.v = 1";
    for (body, cause) in [
        (
            branches(
                &format!("{{name = 'm', {read}}}"),
                "{name = 'd', delay_ms = '${m.t}'}",
            ),
            "runs at the same time",
        ),
        (
            branches(
                &format!("{{name = 'm', {read}}}"),
                "{name = 'again', run = 'l'}",
            ),
            "two branches",
        ),
        (
            looped("times = 300", &format!("{{{write}, undo.write.v = 0}}")),
            "may run 256 times",
        ),
        (
            looped(
                "times = 200",
                &format!("{{{write}, undo.write.v = '${{m.t}}'}}"),
            ),
            "does not remember",
        ),
        (
            looped("times = '${m.t}'", &format!("{{{write}}}")),
            "only the plan's inputs",
        ),
        (
            looped("times = 6000000", &format!("{{{write}}}")),
            "more than 10000000 steps",
        ),
        (
            looped("times = 91", "{name = 'day', delay_ms = 86400000}"),
            "90 days",
        ),
        (
            looped("for = {name = 'm', values = [1]}", &format!("{{{write}}}")),
            "already names a step",
        ),
        (
            format!("step = [{{{write}}}]\nsimulated = ['b1/pump']"),
            "which no step uses",
        ),
    ] {
        let mistakes = compile(&body, json!({})).unwrap_err();
        assert!(mistakes[0].contains(cause), "{body}: {mistakes:?}");
    }
}

#[test]
fn the_example_for_models_compiles() {
    let example = LANGUAGE.split("\n\n").nth(1).unwrap();
    assert!(read(&Source::new("plan.json", example)).is_ok());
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
    assert_eq!(
        chain(3, 400, "delay_ms = 1").unwrap().steps_total(),
        160_000
    );
    assert_eq!(chain(8, 1, "delay_ms = 1").unwrap().steps_total(), 1);
    for (outcome, cause) in [
        (chain(2, 1, "run = 'r1'"), "runs itself: r1 > r2 > r1"),
        (chain(9, 1, "delay_ms = 1"), "nest more than 8 deep"),
        (chain(4, 256, "delay_ms = 1"), "more than 10000000 steps"),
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
        ("device = 'b1/psu', write.v = 1, within.w = {min = 0, max = 1}", "does not set"),
        ("delay_ms = '5 s'", "write a number"),
        ("delay_ms = 1, times = 2, repeat = {until = 'true', max = 2}", "only one of"),
        ("delay_ms = 1, for = {name = 'x', from = 0, to = 1}", "`for` needs either"),
        ("delay_ms = 1, for = {name = 'x', values = []}", "one value or more"),
        ("delay_ms = 1, times = 2.5", "whole number"),
        ("device = 'b1/psu', until = {field = 'v', min = 1, for_ms = 5, timeout_ms = 5}", "shorter than"),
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
        Condition::<f64>::deserialize(keys).unwrap()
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
