//! Tables from receipts that reach the record in another order than the run's.

use std::collections::BTreeMap;
use std::sync::Arc;

use fabric_schemas::receipt::Receipt;
use fabric_schemas::{CommandId, Digest, Labels, ReceiptId, Timestamp};
use serde_json::{Value, json};

use crate::{Selection, Survey, TableError};

const PSU: &str = "mhs://lab/b1/psu";
const OVEN: &str = "mhs://lab/b1/oven";
const METER: &str = "mhs://lab/b2/meter";
const PLAN: u128 = 7;

/// A run's receipts, in the order of its calls.
#[derive(Default)]
struct Run {
    receipts: Vec<Value>,
    /// The only device that the table's reader may read, if there is one.
    readable: Option<&'static str>,
}

impl Run {
    fn call(&mut self, device: &str, class: &str, input: Value, output: Value) -> &mut Value {
        let number = self.receipts.len() as u64 + 1;
        // The meter's bench has a clock that is an hour behind.
        let at =
            Timestamp::from_ms(1_800_000_000_000 + number - 3_600_000 * u64::from(device == METER));
        self.receipts.push(json!({
            "receipt_id": ReceiptId::from_u128(number.into()),
            "command_id": CommandId::from_u128(number.into()),
            "session_id": "mhs_s_1", "endpoint_id": "mhs://lab", "device_id": device,
            "capability_id": class, "resource_ids": ["main"], "status": "completed",
            "input_digest": Digest::of_json(&input), "mode": "hardware",
            "accepted_at": at, "ended_at": at, "output": output,
            "x-vendor": {"fabric": {
                "input": input, "labels": {"run": "1"},
                "turn": {"client": "script", "number": number},
                "units": {"input": {"voltage": "V"}, "output": {"current": "A"}},
            }},
        }));
        self.receipts.last_mut().unwrap()
    }

    fn write(&mut self, device: &str, values: Value) -> &mut Value {
        let output = json!({"applied": values});
        self.call(device, "cap.device.configure.v1", values, output)
    }

    fn read(&mut self, current: impl Into<Value>) -> &mut Value {
        let state = json!({"current": current.into()});
        let output = json!({"state": state, "readings": {"current": {"quality": "GOOD"}}});
        self.call(METER, "x-cap.labfabric.read.v1", json!({}), output)
    }

    fn switch_off(&mut self, device: &str) -> &mut Value {
        self.call(
            device,
            "x-cap.labfabric.safe_state.v1",
            json!({}),
            json!({}),
        )
    }

    fn script(&self) -> Table {
        let labels = BTreeMap::from([("run".to_owned(), "1".to_owned())]);
        self.table(Selection::Labels(Labels::try_from(labels).unwrap()))
            .unwrap()
    }

    fn plan(&self) -> Table {
        (self.table(Selection::Plan(CommandId::from_u128(PLAN)))).unwrap()
    }

    /// The meter's bench ships all of its receipts first, and the survey goes from the newest.
    fn table(&self, selection: Selection) -> Result<Table, TableError> {
        let mut shipped = self.receipts.clone();
        shipped.sort_by_key(|it| it["device_id"] != METER);
        let parsed = shipped
            .into_iter()
            .map(|it| serde_json::from_value(it).unwrap());
        let record: BTreeMap<u64, Receipt> = (1..).zip(parsed).collect();
        let mut survey = Survey::new(selection);
        for (seq, receipt) in record.iter().rev() {
            match self
                .readable
                .is_none_or(|it| crate::subject(receipt).as_str() == it)
            {
                true => survey.add(*seq, 1000, receipt)?,
                false => survey.add_hidden(*seq, 1000, receipt)?,
            }
        }
        let layout = survey.finish()?;
        let mut rows = Vec::new();
        while rows.len() < layout.total_rows() {
            let page = layout.page(rows.len(), 7);
            let wanted = layout.receipts_of(page.clone()).into_iter();
            let receipts = wanted.map(|seq| (seq, record[&seq].clone())).collect();
            rows.extend(layout.fill(page, &receipts)?);
        }
        let names = layout.columns().iter().map(|it| it.name.clone()).collect();
        Ok(Table {
            names,
            rows,
            unkept_reads: layout.unkept_reads,
        })
    }
}

struct Table {
    names: Vec<String>,
    rows: Vec<Vec<Value>>,
    unkept_reads: usize,
}

impl Table {
    #[track_caller]
    fn column(&self, name: &str) -> Value {
        let place = self.names.iter().position(|it| it == name);
        let place = place.unwrap_or_else(|| panic!("{name} is not in {:?}", self.names));
        self.rows.iter().map(|row| row[place].clone()).collect()
    }
}

fn origin(receipt: &mut Value) -> &mut Value {
    &mut receipt["x-vendor"]["fabric"]
}

fn end<'a>(receipt: &'a mut Value, status: &str) -> &'a mut Value {
    receipt["status"] = status.into();
    receipt["output"] = Value::Null;
    receipt
}

/// Makes it a step at `path`. Each number in that is a pass of the loop before it.
fn mark<'a>(receipt: &'a mut Value, path: &str, position: &[u64]) -> &'a mut Value {
    let words = Vec::from_iter(path.split('/'));
    let loops = words.windows(2).filter_map(|pair| {
        let pass: u64 = pair[1].parse().ok()?;
        Some(json!({"step": pair[0], "name": pair[0], "pass": pass, "value": pass * 10}))
    });
    let step = json!({
        "plan_id": CommandId::from_u128(PLAN), "name": words.last(), "path": path,
        "position": position, "loops": Vec::from_iter(loops), "attempt": 1,
    });
    origin(receipt)["turn"] = Value::Null;
    origin(receipt)["step"] = step;
    &mut origin(receipt)["step"]
}

#[test]
fn a_scripts_points_are_paired_whatever_was_shipped_first_and_whatever_the_clocks_say() {
    let mut run = Run::default();
    for n in 0..300 {
        run.write(PSU, json!({"voltage": n}));
        run.read(n * 2);
    }
    let table = run.script();
    assert_eq!(
        table.column("b1/psu.set.voltage [V]"),
        Value::from_iter(0..300)
    );
    assert_eq!(
        table.column("b2/meter.current [A]"),
        (0..300).map(|n| n * 2).collect::<Value>()
    );
}

#[test]
fn a_setting_holds_until_it_is_written_again_or_switched_off() {
    let mut run = Run::default();
    for heat in [30, 40] {
        run.write(OVEN, json!({"target": heat}));
        for voltage in [1, 2] {
            run.write(PSU, json!({"voltage": voltage}));
            run.read(heat + voltage);
        }
    }
    run.read(43);
    run.switch_off(PSU);
    run.read(0);
    let table = run.script();
    assert_eq!(
        table.column("b1/oven.set.target"),
        json!([30, 30, 40, 40, 40, 40])
    );
    assert_eq!(
        table.column("b1/psu.set.voltage [V]"),
        json!([1, 2, 1, 2, 2, null])
    );
    assert_eq!(
        table.column("b2/meter.current [A]"),
        json!([31, 32, 41, 42, 43, 0])
    );
    assert_eq!(
        table.column("receipts")[1]
            .as_str()
            .unwrap()
            .split(' ')
            .count(),
        3
    );
}

#[test]
fn a_setting_that_its_bench_cut_is_not_carried_on() {
    let mut run = Run::default();
    let look = |run: &mut Run| {
        run.call(
            OVEN,
            "cap.measure.temperature.v1",
            json!({}),
            json!({"t": 1}),
        );
    };
    run.write(PSU, json!({"voltage": 5}));
    look(&mut run);
    origin(run.switch_off(PSU))["turn"] = Value::Null;
    look(&mut run);
    look(&mut run);
    let table = run.script();
    assert_eq!(
        table.column("b1/psu.set.voltage [V]"),
        json!([5, null, null])
    );
    assert_eq!(
        table.column("quality"),
        json!(["GOOD", "UNCERTAIN", "GOOD"])
    );
    assert!(
        table.column("problem")[1]
            .as_str()
            .unwrap()
            .contains("b1/psu was switched off")
    );
}

#[test]
fn a_clock_that_is_ahead_cannot_move_a_cut_before_its_devices_later_calls() {
    let mut run = Run::default();
    for voltage in 1..=3 {
        run.write(METER, json!({"voltage": voltage}));
        run.call(OVEN, "cap.measure.temperature.v1", json!({}), json!({}));
    }
    origin(run.switch_off(METER))["turn"] = Value::Null;
    let qualities = run.script().column("quality");
    assert_eq!(qualities, json!(["GOOD", "GOOD", "UNCERTAIN"]));
}

#[test]
fn another_principal_with_the_same_client_id_is_another_run() {
    let mut run = Run::default();
    run.write(PSU, json!({"voltage": 1}));
    run.read(1);
    let other = run.read(99);
    origin(other)["turn"]["number"] = 2.into();
    other["principal"] = json!({"id": "agent:other", "kind": "agent"});
    let table = run.script();
    assert_eq!(table.column("b1/psu.set.voltage [V]"), json!([1, null]));
    assert_eq!(table.column("b2/meter.current [A]"), json!([1, 99]));
}

#[test]
fn a_routines_loop_that_is_run_twice_for_one_pass_has_two_rows() {
    let mut run = Run::default();
    mark(run.read(1), "first/n/1/measure", &[0, 1, 1]);
    mark(run.read(2), "second/n/1/measure", &[2, 1, 3]);
    assert_eq!(run.plan().column("measure.current [A]"), json!([1, 2]));
}

#[test]
fn what_went_wrong_shows_in_its_own_row_and_shifts_no_other() {
    let mut run = Run::default();
    end(run.write(PSU, json!({"voltage": 1})), "rejected");
    run.write(PSU, json!({"voltage": 1}));
    run.read(1);
    run.write(PSU, json!({"voltage": 2}));
    end(run.read(0), "failed");
    end(run.write(PSU, json!({"voltage": 99})), "rejected");
    run.read(2);
    end(run.write(PSU, json!({"voltage": 3})), "unknown");
    run.read(3);
    run.write(PSU, json!({"voltage": 4}));
    run.read(Value::Null)["output"]["readings"]["current"] =
        json!({"quality": "BAD", "reason": "overload"});
    let table = run.script();
    assert_eq!(
        table.column("b1/psu.set.voltage [V]"),
        json!([1, 2, 2, null, 4])
    );
    assert_eq!(
        table.column("b2/meter.current [A]"),
        json!([1, null, 2, 3, null])
    );
    assert_eq!(
        table.column("status"),
        json!(["completed", "failed", "rejected", "unknown", "completed"])
    );
    assert_eq!(
        table.column("quality"),
        json!(["GOOD", "BAD", "UNCERTAIN", "UNCERTAIN", "BAD"])
    );
    assert_eq!(
        table.column("b2/meter.current.quality"),
        json!(["GOOD", null, "GOOD", "GOOD", "BAD"])
    );
    assert_eq!(
        table.column("problem")[4],
        "b2/meter.current is BAD: overload"
    );
}

#[test]
fn a_call_with_several_receipts_counts_once() {
    let mut run = Run::default();
    let settled = run.write(PSU, json!({"voltage": 1})).clone();
    end(&mut run.receipts[0], "unknown");
    let sent_again = run.read(1).clone();
    let mut misused_id = settled.clone();
    end(&mut misused_id, "rejected");
    run.receipts.extend([sent_again, settled, misused_id]);
    let table = run.script();
    assert_eq!(table.column("b1/psu.set.voltage [V]"), json!([1]));
    assert_eq!(table.column("status"), json!(["completed"]));
}

#[test]
fn two_scripts_under_one_label_are_two_runs_and_own_labels_are_columns() {
    let mut run = Run::default();
    for (well, voltage) in [("007", 1), ("A2", 2)] {
        for (client, offset) in [("b", 0), ("a", 10)] {
            let claim = |receipt: &mut Value| {
                receipt["session_id"] = format!("mhs_s_{offset}").into();
                origin(receipt)["turn"]["client"] = client.into();
                origin(receipt)["labels"] = json!({"run": "1", "well": well, "status": "0.5"});
            };
            claim(run.write(PSU, json!({"voltage": voltage + offset})));
            claim(run.read(voltage + offset));
        }
    }
    let table = run.script();
    assert_eq!(table.column("run_number"), json!([1, 1, 2, 2]));
    assert_eq!(table.column("b2/meter.current [A]"), json!([1, 2, 11, 12]));
    assert_eq!(table.column("well"), json!(["007", "A2", "007", "A2"]));
    assert_eq!(table.column("status (2)")[0], 0.5);
    assert_eq!(table.column("status")[0], "completed");
    assert!(!table.names.contains(&"run".to_owned()));
}

#[test]
fn fields_of_one_name_never_share_a_column() {
    let mut run = Run::default();
    run.write(PSU, json!({"voltage": 1}))["resource_ids"] = json!(["ch1"]);
    run.write(PSU, json!({"voltage": 2}))["resource_ids"] = json!(["ch2"]);
    run.read(3);
    run.call(
        METER,
        "cap.measure.temperature.v1",
        json!({}),
        json!({"current": 4, "at": {"x": [5]}}),
    );
    let table = run.script();
    for (name, value) in [
        ("b1/psu.ch1.set.voltage [V]", json!(1)),
        ("b1/psu.ch2.set.voltage [V]", json!(2)),
        ("b2/meter.read.current [A]", json!(3)),
        ("b2/meter.temperature.current [A]", json!(4)),
        ("b2/meter.at.x", json!([5])),
    ] {
        assert_eq!(table.column(name), json!([value]));
    }
}

#[test]
fn a_grid_has_a_row_for_each_inner_pass_with_the_steps_around_it() {
    let mut run = Run::default();
    mark(run.read(-1), "baseline", &[0]);
    for heat in 1..=2 {
        let outer = format!("heat/{heat}");
        mark(
            run.write(OVEN, json!({"target": heat})),
            &format!("{outer}/warm"),
            &[1, heat, 0],
        );
        for bias in 1..=2 {
            let path = format!("{outer}/bias/{bias}/measure");
            mark(run.read(heat * 10 + bias), &path, &[1, heat, 1, bias, 0]);
        }
        mark(run.read(heat), &format!("{outer}/check"), &[1, heat, 2]);
    }
    mark(run.write(PSU, json!({"voltage": 0})), "park", &[2]);
    let table = run.plan();
    assert_eq!(table.names[..2], ["heat", "bias"]);
    assert_eq!(table.column("heat"), json!([10, 10, 20, 20]));
    assert_eq!(table.column("bias"), json!([10, 20, 10, 20]));
    assert_eq!(table.column("measure.current [A]"), json!([11, 12, 21, 22]));
    assert_eq!(
        table.column("baseline.current [A]"),
        json!([-1, -1, -1, -1])
    );
    assert_eq!(table.column("warm.target"), json!([1, 1, 2, 2]));
    assert_eq!(table.column("check.current [A]"), json!([null, 1, null, 2]));
    assert_eq!(
        table.column("park.voltage [V]"),
        json!([null, null, null, 0])
    );
}

#[test]
fn a_plans_table_has_each_steps_last_try_and_nothing_that_only_claims_its_label() {
    let mut run = Run::default();
    mark(end(run.read(0), "failed"), "n/1/measure", &[0, 1, 0]);
    mark(run.read(1), "n/1/measure", &[0, 1, 0])["attempt"] = 2.into();
    mark(end(run.read(0), "failed"), "n/2/measure", &[0, 2, 0]);
    mark(run.read(99), "n/3/measure", &[0, 3, 0])["undo"] = true.into();
    mark(run.read(99), "n/4/measure", &[0, 4, 0])["plan_id"] = json!(CommandId::from_u128(8));
    run.read(99);
    let table = run.plan();
    assert_eq!(table.column("measure.current [A]"), json!([1, null]));
    assert_eq!(table.column("status"), json!(["completed", "failed"]));
}

#[test]
fn a_routine_has_one_column_unless_a_row_runs_it_twice() {
    let mut sweeps = Run::default();
    for (place, way) in [(0, "up"), (1, "down")] {
        mark(
            sweeps.read(place),
            &format!("{way}/1/measure"),
            &[place, 1, 0],
        );
    }
    assert_eq!(sweeps.plan().column("measure.current [A]"), json!([0, 1]));

    let mut branches = Run::default();
    mark(branches.read(2), "n/1/right/measure", &[0, 1, 1, 0]);
    mark(branches.read(1), "n/1/left/measure", &[0, 1, 0, 0]);
    let table = branches.plan();
    assert_eq!(table.column("n/left/measure.current [A]"), json!([1]));
    assert_eq!(table.column("n/right/measure.current [A]"), json!([2]));
}

#[test]
fn a_table_that_is_too_wide_is_refused() {
    let mut run = Run::default();
    let fields = (0..=crate::MAX_COLUMNS).map(|n| (format!("f{n}"), json!(1)));
    run.write(PSU, Value::Object(fields.collect()));
    let refusal = run.table(Selection::Labels(Labels::default())).err();
    assert_eq!(refusal, Some(TableError::TooWide));
}

#[test]
fn a_page_of_a_hundred_thousand_steps_needs_only_its_own_receipts() {
    const STEPS: u64 = 100_000;
    const BYTES: usize = 2048;
    let mut run = Run::default();
    mark(run.read(0), "n/1/measure", &[0, 1, 0]);
    let mut receipt: Receipt = serde_json::from_value(run.receipts.remove(0)).unwrap();
    let go_to = |receipt: &mut Receipt, pass: u64| {
        let step = Arc::make_mut(receipt.vendor.fabric.step.as_mut().unwrap());
        step.position[1] = pass;
        step.loops[0].pass = pass;
        step.loops[0].value = pass.into();
    };
    // The record has them in the opposite order.
    let mut survey = Survey::new(Selection::Plan(CommandId::from_u128(PLAN)));
    for pass in 1..=STEPS {
        go_to(&mut receipt, pass);
        survey.add(STEPS + 1 - pass, BYTES, &receipt).unwrap();
    }
    let layout = survey.finish().unwrap();
    assert_eq!(layout.total_rows(), 100_000);
    let page = layout.page(90_000, 10_000);
    assert!((1000..=2048).contains(&page.len()), "{page:?}");
    let wanted = layout.receipts_of(page.clone());
    assert_eq!(wanted.len(), page.len());
    let receipts = wanted.into_iter().map(|seq| {
        go_to(&mut receipt, STEPS + 1 - seq);
        (seq, receipt.clone())
    });
    let rows = layout.fill(page.clone(), &receipts.collect()).unwrap();
    let passes = rows.iter().map(|row| row[0].as_u64().unwrap() as usize);
    assert!(passes.eq(page.map(|row| row + 1)));
}

impl Run {
    /// A receipt of the cluster's, of a step or of the plan, that did not complete.
    fn mishap(&mut self, class: &str, status: &str) -> &mut Value {
        let receipt = self.call(
            "mhs://lab/control",
            class,
            json!({"kind": "until"}),
            json!({}),
        );
        let error = fabric_schemas::MhsError::new(fabric_schemas::Code::PreconditionUnmet, "no");
        receipt["error"] = json!(error);
        end(receipt, status)
    }
}

#[test]
fn a_step_that_went_wrong_away_from_its_bench_shows_in_its_row_until_it_is_put_right() {
    const STEP: &str = "x-cap.labfabric.plan_step.v1";
    let mut run = Run::default();
    for pass in 1..=5 {
        mark(run.read(pass), &format!("n/{pass}/look"), &[0, pass, 1]);
    }
    mark(run.mishap(STEP, "failed"), "n/1/wait", &[0, 1, 0]);
    // It was tried again, its bench knows the outcome, and an output was cut meanwhile.
    mark(run.mishap(STEP, "failed"), "n/2/look", &[0, 2, 1])["attempt"] = 0.into();
    mark(run.mishap(STEP, "unknown"), "n/3/look", &[0, 3, 1]);
    mark(run.mishap(STEP, "failed"), "n/4/look", &[0, 4, 1]);
    let own = run.mishap("cap.internal.composition_run.v1", "cancelled");
    mark(own, "n/5/look", &[0, 5, 1])["attempt"] = 9.into();
    let own: Receipt = serde_json::from_value(own.clone()).unwrap();

    let table = run.plan();
    assert_eq!(table.column("look.current [A]"), json!([1, 2, 3, 4, 5]));
    assert_eq!(
        table.column("quality"),
        json!(["UNCERTAIN", "GOOD", "GOOD", "UNCERTAIN", "UNCERTAIN"])
    );
    assert_eq!(
        table.column("status"),
        json!(["failed", "completed", "completed", "failed", "cancelled"])
    );
    assert_eq!(table.column("problem")[0], "wait: failed: no");
    assert_eq!(table.column("problem")[4], "the plan: cancelled: no");
    assert!(!table.names.iter().any(|it| it.contains("kind")));

    let note = |plan, with_reason| crate::ending(plan, &own, with_reason);
    assert_eq!(
        note(own.command_id, true).unwrap(),
        "The plan was cancelled: no"
    );
    assert_eq!(
        note(own.command_id, false).unwrap(),
        "The plan was cancelled"
    );
    assert_eq!(note(CommandId::from_u128(99), true), None);
}

#[test]
fn a_row_that_a_running_plan_has_half_done_is_not_a_good_one() {
    let mut run = Run::default();
    let started = run.mishap("x-cap.labfabric.plan_started.v1", "completed");
    origin(started)["labels"] = json!({"plan": CommandId::from_u128(PLAN)});
    for pass in 1..=2 {
        let set = run.write(PSU, json!({"voltage": pass}));
        mark(set, &format!("n/{pass}/set"), &[0, pass, 0]);
        let (table, last) = (run.plan(), pass as usize - 1);
        assert_eq!(table.column("status")[last], "running");
        assert_eq!(table.column("quality")[last], "UNCERTAIN");
        assert_eq!(table.column("ended_at")[last], Value::Null);
        mark(run.read(pass), &format!("n/{pass}/look"), &[0, pass, 1]);
    }
    assert_eq!(run.plan().column("quality"), json!(["GOOD", "GOOD"]));

    // Once the plan has ended, a pass with fewer steps is all that there was to do.
    let set = run.write(PSU, json!({"voltage": 3}));
    mark(set, "n/3/set", &[0, 3, 0]);
    let own = run.mishap("cap.internal.composition_run.v1", "completed");
    own["command_id"] = json!(CommandId::from_u128(PLAN));
    assert_eq!(run.plan().column("status")[2], "completed");
}

#[test]
fn a_reader_of_some_devices_sees_which_rows_went_wrong_and_not_why() {
    let mut run = Run::default();
    for pass in 1..=4 {
        mark(run.read(pass), &format!("n/{pass}/look"), &[0, pass, 1]);
    }
    let mut set = |pass: u64, attempt: u64, status| {
        let write = end(run.write(PSU, json!({"voltage": 7})), status);
        mark(write, &format!("n/{pass}/set"), &[0, pass, 0])["attempt"] = attempt.into();
    };
    set(1, 1, "completed");
    set(2, 1, "failed");
    set(2, 2, "completed");
    set(3, 1, "unknown");
    let guarded = run.mishap("cap.internal.composition_run.v1", "failed");
    mark(guarded, "n/4/look", &[0, 4, 1]);

    run.readable = Some(METER);
    let table = run.plan();
    assert_eq!(table.column("look.current [A]"), json!([1, 2, 3, 4]));
    assert_eq!(
        table.column("quality"),
        json!(["GOOD", "GOOD", "UNCERTAIN", "UNCERTAIN"])
    );
    let problem = "the plan: failed: this token may not read why";
    assert_eq!(table.column("problem")[3], problem);
    assert!(!table.names.iter().any(|it| it.contains("voltage")));

    run.readable = Some(OVEN);
    assert!(run.plan().rows.is_empty());
}

#[test]
fn a_read_that_no_bench_recorded_is_a_bad_row_unless_its_receipt_turns_up() {
    let mut run = Run::default();
    for voltage in 1..=3 {
        run.write(PSU, json!({"voltage": voltage}));
        let unkept = run.mishap(crate::UNKEPT_READ, "failed");
        origin(unkept)["input"] = json!({"device_id": METER});
        let turn = origin(unkept)["turn"].clone();
        if voltage != 2 {
            origin(run.read(voltage))["turn"] = turn;
        }
    }
    let table = run.script();
    assert_eq!(table.column("b2/meter.current [A]"), json!([1, null, 3]));
    assert_eq!(table.column("quality"), json!(["GOOD", "BAD", "GOOD"]));
    assert_eq!(table.column("problem")[1], "b2/meter: failed: no");
    assert_eq!(table.unkept_reads, 1);
}

#[test]
fn a_cut_at_another_bench_is_placed_by_what_each_had_heard_and_never_by_their_clocks() {
    // The record has the meter's write and its cut first, and then the oven's five measurements.
    let mut run = Run::default();
    run.write(METER, json!({"voltage": 5}));
    for heard in [0, 1, 1, 2, 2] {
        let look = run.call(OVEN, "cap.measure.temperature.v1", json!({}), json!({}));
        origin(look)["after_seq"] = heard.into();
    }
    origin(run.switch_off(METER))["turn"] = Value::Null;
    let table = run.script();
    assert_eq!(
        table.column("b2/meter.set.voltage [V]"),
        json!([5, 5, 5, null, null])
    );
    assert_eq!(
        table.column("quality"),
        json!(["UNCERTAIN", "UNCERTAIN", "UNCERTAIN", "UNCERTAIN", "GOOD"])
    );

    // The meter's clock is an hour behind, and the supply's bench had heard of two of its reads.
    let mut run = Run::default();
    run.write(PSU, json!({"voltage": 5}));
    for current in 1..=3 {
        run.read(current);
    }
    let cut = origin(run.switch_off(PSU));
    (cut["turn"], cut["after_seq"]) = (Value::Null, 2.into());
    let table = run.script();
    assert_eq!(
        table.column("quality"),
        json!(["GOOD", "GOOD", "UNCERTAIN"])
    );
    let problem = table.column("problem")[2].to_string();
    assert!(problem.contains("before or after"), "{problem}");
}

#[test]
fn a_ramp_that_was_cut_short_shows_how_far_it_got_on_its_own_row() {
    let mut run = Run::default();
    let ramp = end(run.write(PSU, json!({"voltage": 5})), "cancelled");
    ramp["output"] = json!({"reached": {"voltage": 1.25}});
    run.read(1);
    run.write(PSU, json!({"voltage": 2}));
    run.read(2);
    let table = run.script();
    assert_eq!(table.column("b1/psu.set.voltage [V]"), json!([null, 2]));
    assert_eq!(
        table.column("b1/psu.reached.voltage [V]"),
        json!([1.25, null])
    );
    assert_eq!(table.column("status"), json!(["cancelled", "completed"]));
}
