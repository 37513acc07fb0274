//! Outputs and their owners, through a member and across benches.

use std::fs;

use fabric_schemas::CommandId;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{AN_HOUR_MS, Desk, course, gate, plan, write};
use crate::harness::{Lab, eventually, rpc, run};

const TWO_BENCHES: &[&str] = &["--controls", "1", "--benches", "2"];
const CONFIGURE: &str = "cap.device.configure.v1";
const PSU: &str = "mhs://demo/b1/psu";

fn on() -> Value {
    json!({"voltage": 1, "enabled": true})
}

fn soak() -> Value {
    json!({"name": "soak", "delay_ms": AN_HOUR_MS})
}

impl Desk {
    fn status(&self) -> Value {
        let params = json!({"device_id": PSU, "deadline_ms": 60_000});
        eventually(|| rpc(&self.operator, "mhs.safety.status", params.clone()))
    }

    #[track_caller]
    fn until_output(&self, state: Value) -> Value {
        eventually(|| {
            let status = self.status();
            if status["output"]["state"] == state {
                Ok(status)
            } else {
                Err(status)
            }
        })
    }

    /// Switches the supply off under its owner, by a lockout that is lifted at once.
    fn cut(&self) {
        for locked in [true, false] {
            let params = json!({"device_id": PSU, "locked": locked, "reason": "a smell"});
            rpc(&self.operator, "x-fabric.devices.lockout", params).unwrap();
            self.until_output(Value::Null);
        }
    }

    fn until_cut_is_recorded(&self) -> Value {
        let search = json!({"capability_id": "x-cap.labfabric.safe_state.v1"});
        eventually(|| {
            let found = rpc(&self.operator, "x-fabric.evidence.search", search.clone()).unwrap();
            Some(found["receipts"][0].clone())
                .filter(|it| !it.is_null())
                .ok_or(found)
        })
    }
}

#[test]
fn only_a_plan_that_completes_leaves_its_output_on() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let switch_on = write("on", "b1/psu", on());

    let cancelled = desk.submit(plan("halt", &[switch_on.clone(), soak()]), 0);
    // A cancel during the write itself would stand in that write's receipt instead.
    desk.until(&cancelled, |plan| plan["steps_done"] == 1);
    assert_eq!(desk.until_output("owned".into())["output"]["is_plan"], true);
    let cancel = json!({"plan_id": cancelled, "reason": "wrong sample"});
    rpc(&desk.operator, "x-fabric.plans.cancel", cancel).unwrap();
    let receipt = desk.until_cut_is_recorded();
    let fabric = &receipt["x-vendor"]["fabric"];
    assert_eq!(fabric["labels"]["plan"], cancelled);
    let why = "agent:demo abandoned it: its plan was cancelled: wrong sample";
    assert_eq!(fabric["input"]["reason"], why);
    assert_eq!(desk.read("b1/psu", "output")["enabled"], false);

    // These cancels come before, during or just after the write.
    for delay_ms in (0..100).step_by(10) {
        let id = desk.submit(plan("halt", &[switch_on.clone(), soak()]), 0);
        std::thread::sleep(std::time::Duration::from_millis(delay_ms));
        desk.steer(&desk.operator, "cancel", &id).unwrap();
        desk.until(&id, |plan| plan["ended_at"].is_string());
        assert_eq!(desk.read("b1/psu", "output")["enabled"], false);
    }

    let too_high = write("high", "b1/psu", json!({"voltage": 40}));
    let failed = desk.submit(plan("halt", &[switch_on.clone(), too_high]), 0);
    desk.until_state(&failed, "failed");
    desk.until_output(Value::Null);
    assert_eq!(desk.read("b1/psu", "output")["enabled"], false);

    desk.until_state(&desk.submit(plan("halt", &[switch_on]), 0), "completed");
    desk.until_output("left_on".into());
    assert_eq!(desk.read("b1/psu", "output")["enabled"], true);
}

#[test]
fn a_plan_whose_output_is_cut_fails_there_and_follows_its_on_failure() {
    let lab = Lab::start(TWO_BENCHES);
    let desk = Desk::at(&lab);
    let mut note = write("note", "b2/register", json!({"value": 1}));
    note["undo"] = json!({"write": {"value": 0}});
    let steps = [note, write("on", "b1/psu", on()), soak()];
    let compensating = desk.submit(plan("compensate", &steps), 0);
    desk.until(&compensating, |plan| plan["steps_done"] == 2);
    desk.cut();
    let ended = desk.until_state(&compensating, "failed");
    assert_eq!(
        ended["error"]["details"]["reason"], "interrupted",
        "{ended:#}"
    );
    let expected = [
        "note completed",
        "on completed",
        "soak failed",
        "undo note completed",
    ];
    assert_eq!(course(&ended), expected);

    // A last step that switches off passes, and must not make the run look whole.
    let off = write("off", "b1/psu", json!({"enabled": false}));
    let asking = desk.submit(plan("ask", &[write("on", "b1/psu", on()), gate(1), off]), 0);
    desk.until(&asking, |plan| plan["steps"][1]["state"] == "running");
    desk.steer(&desk.operator, "pause", &asking).unwrap();
    desk.open_gate(1);
    desk.until(&asking, |plan| plan["steps_done"] == 2);
    desk.cut();
    desk.steer(&desk.operator, "resume", &asking).unwrap();
    desk.until_state(&asking, "awaiting_decision");
    let refusal = desk.decide(&asking, 1, "retry").unwrap_err();
    assert!(refusal.has_reason("output_cut"), "{refusal}");
    let go_on = json!({"plan_id": asking, "question": 1, "decision": "continue", "reason": "seen"});
    rpc(&desk.operator, "x-fabric.plans.decide", go_on).unwrap();
    let ended = desk.until_state(&asking, "failed");
    assert_eq!(
        ended["error"]["details"]["reason"], "interrupted",
        "{ended:#}"
    );
}

#[test]
fn an_owner_is_told_once_whichever_bench_its_next_command_goes_to() {
    let lab = Lab::start(TWO_BENCHES);
    let desk = Desk::at(&lab);
    for next in ["b2/register", "b1/register"] {
        assert_eq!(
            desk.command("b1/psu", CONFIGURE, on())["status"],
            "completed"
        );
        desk.cut();
        desk.until_cut_is_recorded();
        let told = desk.command(next, CONFIGURE, json!({"value": 1}));
        let details = &told["error"]["details"];
        assert_eq!(
            [&details["reason"], &details["device_id"]],
            ["interrupted", PSU],
            "{told:#}"
        );
        for device in ["b2/register", "b1/register"] {
            let receipt = desk.command(device, CONFIGURE, json!({"value": 1}));
            assert_eq!(receipt["status"], "completed", "{receipt:#}");
        }
    }
}

#[test]
fn a_frozen_bench_with_an_untold_cut_keeps_no_other_from_switching_off_or_telling() {
    let lab = Lab::start(TWO_BENCHES);
    let desk = Desk::at(&lab);
    for psu in ["b2/psu", "b1/psu"] {
        assert_eq!(desk.command(psu, CONFIGURE, on())["status"], "completed");
    }
    desk.cut();
    desk.until_cut_is_recorded();
    lab.signal("b1", Signal::SIGSTOP);
    // Less than a member would otherwise give a bench to answer.
    let write = |patch: Value| {
        let params = json!({
            "device_id": "mhs://demo/b2/psu", "resource_id": "output", "patch": patch,
            "command_id": CommandId::generate(), "deadline_ms": 1900,
        });
        desk.call("mhs.resource.write", params)
    };
    let (off, next) = (write(json!({"enabled": false})), write(on()));
    lab.signal("b1", Signal::SIGCONT);
    assert_eq!(off.unwrap()["status"], "completed");
    assert_eq!(next.unwrap()["error"]["details"]["reason"], "interrupted");
}

#[test]
fn a_broken_lease_and_a_revoked_token_switch_off_and_a_released_lease_does_not() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let heat_under_lease = || {
        let wanted = json!({"device_ids": [PSU], "ttl_s": 3600});
        let lease = desk.call("x-fabric.leases.acquire", wanted).unwrap()["lease"].take();
        assert_eq!(
            desk.command("b1/psu", CONFIGURE, on())["status"],
            "completed"
        );
        lease
    };
    desk.call(
        "x-fabric.leases.release",
        json!({"lease": heat_under_lease()}),
    )
    .unwrap();
    desk.until_output("left_on".into());
    let broken = json!({"lease": heat_under_lease(), "reason": "overdue"});
    rpc(&desk.operator, "x-fabric.leases.break", broken).unwrap();
    let cause = desk.until_output(Value::Null)["last_cut"]["cause"].take();
    assert_eq!(
        cause,
        "agent:demo abandoned it: its lease was broken: overdue"
    );

    let principal = json!({"principal": {"id": "agent:demo", "kind": "agent"}});
    let created = rpc(&desk.operator, "x-fabric.tokens.create", principal).unwrap();
    let second =
        fabric_facade::client::Client::new([lab.url("c1")], created["token"].as_str(), None);
    let second = Desk::of(second.unwrap(), lab.client("operator", "c1"));
    assert_eq!(
        second.command("b1/psu", CONFIGURE, on())["status"],
        "completed"
    );
    let revoked = json!({"token_id": created["token_id"]});
    rpc(&desk.operator, "x-fabric.tokens.revoke", revoked).unwrap();
    let cause = desk.until_output(Value::Null)["last_cut"]["cause"].take();
    assert_eq!(cause, "agent:demo abandoned it: its token was revoked");
}

#[test]
fn a_bench_that_was_away_learns_that_a_session_was_closed_in_order() {
    let mut lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    desk.command("b1/psu", CONFIGURE, on());
    lab.kill("b1");
    let closed = desk.call("mhs.session.close", json!({})).unwrap();
    assert_eq!(closed["x-fabric"]["unreachable"], json!(["b1"]));
    let _bench = lab.restart("b1");
    desk.until_output("left_on".into());
}

#[test]
fn a_laser_goes_to_zero_with_no_approval_in_a_command_and_in_a_plan() {
    let lab = Lab::start(Lab::SMALL);
    let (desk, class) = (Desk::at(&lab), "cap.optics.set_power.v1");
    let refused = desk.command("b1/laser", class, json!({"power": 1}));
    assert_eq!(refused["error"]["details"]["reason"], "permit_required");
    assert_eq!(
        desk.command("b1/laser", class, json!({"power": 0}))["status"],
        "completed"
    );
    let off = json!({"name": "off", "device": "b1/laser", "call": class, "input": {"power": 0}});
    desk.until_state(&desk.submit(plan("halt", &[off]), 0), "completed");
}

#[test]
fn a_lockout_follows_a_renamed_instrument_and_is_lifted_under_its_new_name() {
    let mut lab = Lab::start(Lab::SMALL);
    run(&mut lab.command("operator", &["lockout", "b1/psu", "--reason", "a leak"])).success();
    lab.signal("b1", Signal::SIGTERM);
    lab.until_it_ends("b1");
    let argv = lab.process("b1")["argv"].as_array().unwrap();
    let config = argv[argv.iter().position(|it| it == "--config").unwrap() + 1]
        .as_str()
        .unwrap();
    let text = fs::read_to_string(config).unwrap();
    fs::write(
        config,
        text.replace(r#"name = "psu""#, r#"name = "supply""#),
    )
    .unwrap();
    let _bench = lab.restart("b1");

    let switch_on = || {
        let desk = Desk::at(&lab);
        let (id, command_id) = ("mhs://demo/b1/supply", CommandId::generate());
        let params = json!({"device_id": id, "resource_id": "output", "patch": on(), "command_id": command_id});
        desk.call("mhs.resource.write", params)
    };
    assert_eq!(
        eventually(switch_on)["error"]["details"]["reason"],
        "locked_out"
    );
    let lift = ["lockout", "b1/supply", "--lift", "--reason", "mended"];
    run(&mut lab.command("operator", &lift)).success();
    assert_eq!(switch_on().unwrap()["status"], "completed");
}
