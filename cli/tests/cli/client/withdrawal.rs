//! What rests on a grant ends with it.

use fabric_schemas::CommandId;
use nix::sys::signal::Signal;

use super::*;
use crate::harness::Running;

const PSU: &str = "mhs://demo/b1/psu";

fn deny(lab: &Lab, device: &str) -> Finished {
    let rule = format!("--principal agent:demo --device b1/{device} --ops write,invoke");
    let line = format!("grants add no-{device} {rule} --effect deny");
    run(&mut typed(lab, "operator", &line))
}

/// Calls a method as the agent, in a session that outlasts the test.
fn in_session(lab: &Lab) -> impl Fn(&str, Value) -> Value + use<> {
    let client = lab.client("agent", "c1");
    let session = rpc(&client, "mhs.session.open", json!({"ttl_s": 3600})).unwrap();
    move |method, mut params| {
        params["session_id"] = session["session_id"].clone();
        rpc(&client, method, params).unwrap()
    }
}

fn switch_on() -> Value {
    let (patch, id) = (json!({"enabled": true}), CommandId::generate());
    json!({"device_id": PSU, "resource_id": "output", "patch": patch, "command_id": id, "deadline_ms": 30_000})
}

fn until_off(lab: &Lab) {
    eventually(|| match state(lab, "b1/psu") {
        state if state["enabled"] == false => Ok(()),
        state => Err(state),
    });
}

#[test]
fn a_lost_grant_ends_the_work_the_lease_and_the_output_that_rested_on_it_and_no_other() {
    let lab = Lab::start(Lab::SMALL);
    let call = in_session(&lab);
    let lease = json!({"device_ids": ["mhs://demo/b1/register"], "ttl_s": 3600});
    call("x-fabric.leases.acquire", lease);
    assert_eq!(
        call("mhs.resource.write", switch_on())["status"],
        "completed"
    );
    let dose = json!({
        "device_id": "mhs://demo/b1/pump", "capability_id": "cap.actuation.pump.v1",
        "input": {"volume": 1000, "flow_rate": 1, "direction": "forward"},
        "command_id": CommandId::generate(), "deadline_ms": 2000,
    });
    let dose = call("mhs.command", dose);
    until_pumping(&lab, true);
    let leases = || call("x-fabric.leases.list", json!({}))["leases"].take();

    deny(&lab, "pump").success();
    let asked = json!({"operation_id": dose["operation_id"], "deadline_ms": 30_000});
    let dose = call("mhs.operations.get", asked);
    assert_eq!(dose["status"], "cancelled", "{dose}");
    assert!(dose.to_string().contains("was withdrawn"), "{dose}");
    assert_eq!(state(&lab, "b1/pump")["running"], false);
    assert_eq!(state(&lab, "b1/psu")["enabled"], true);

    deny(&lab, "psu").success();
    assert_eq!(state(&lab, "b1/psu")["enabled"], false);
    let status = printed(agent(&lab, "status b1/psu --json"), 0);
    let cause = status["devices"][0]["last_cut"]["cause"].to_string();
    assert!(cause.contains("was withdrawn"), "{status}");
    assert_ne!(leases(), json!([]));

    deny(&lab, "register").success();
    assert_eq!(leases(), json!([]));
}

#[test]
fn a_bench_that_missed_the_loss_of_a_grant_hears_when_it_links_again() {
    let lab = Lab::start(Lab::SMALL);
    let call = in_session(&lab);
    assert_eq!(
        call("mhs.resource.write", switch_on())["status"],
        "completed"
    );
    lab.signal("b1", Signal::SIGSTOP);
    eventually(|| match call("x-fabric.status", json!({})) {
        status if status["benches"][0]["linked"] == false => Ok(()),
        status => Err(status),
    });
    deny(&lab, "psu").assert_failed(1, "NOT confirmed by b1");
    lab.signal("b1", Signal::SIGCONT);
    until_linked(&lab);
    until_off(&lab);
}

#[test]
fn a_plan_that_loses_the_grant_for_its_output_fails() {
    let lab = Lab::start(Lab::SMALL);
    let call = in_session(&lab);
    let never = json!({"field": "position", "min": 1, "every_ms": 50, "timeout_ms": 3_600_000});
    let plan = json!({"version": 1, "name": "soak", "revision": "1", "on_failure": "halt", "step": [
        {"name": "on", "device": "b1/psu", "write": {"enabled": true}},
        {"name": "soak", "device": "b1/stage", "until": never},
    ]});
    let id = CommandId::generate();
    call(
        "mhs.composition.run",
        json!({"plan": plan, "command_id": id, "deadline_ms": 1}),
    );
    let client = lab.client("agent", "c1");
    let until = |pointer: &str, state: &str| {
        eventually(
            || match rpc(&client, "x-fabric.plans.get", json!({"plan_id": id})) {
                Ok(plan) if plan.pointer(pointer) == Some(&json!(state)) => Ok(()),
                other => Err(other),
            },
        )
    };
    until("/steps/1/state", "running");
    deny(&lab, "psu").success();
    until("/state", "failed");
    until_off(&lab);
}

#[test]
fn a_subscriber_that_loses_the_right_to_read_is_told_so_and_sees_no_more() {
    let lab = Lab::start(Lab::SMALL);
    let operator = |line: &str| run(&mut typed(&lab, "operator", line)).success();
    let mut watching = Running::start(&mut typed(
        &lab,
        "agent",
        "watch b1/psu b1/register -s state",
    ));
    watching.until(|it| {
        it.stderr()
            .contains("Watching")
            .then_some(())
            .ok_or("not yet")
    });
    operator("write b1/register label=open");
    watching.until_it_says("open");

    operator(
        "grants add blind --principal agent:demo --device b1/register --ops read --effect deny",
    );
    operator("write b1/register label=secret");
    operator("write b1/register label=secret-too");
    operator("write b1/psu voltage=0.5");
    watching.until_it_says("voltage 0.5 V");
    let seen = watching.stdout();
    let told = seen
        .matches("no longer read mhs://demo/b1/register")
        .count();
    assert!(told == 1 && !seen.contains("secret"), "{seen}");
}

#[test]
fn a_member_with_no_quorum_that_missed_the_loss_of_a_grant_serves_no_reads_but_stops() {
    let mut lab = Lab::start(&["--controls", "3", "--benches", "1"]);
    let (operator, agent) = (lab.client("operator", "c1"), lab.client("agent", "c3"));
    let open = json!({"device_ids": [PSU], "ttl_s": 3600});
    let session = eventually(|| rpc(&agent, "mhs.session.open", open.clone()));
    let read = json!({"session_id": session["session_id"], "device_id": PSU, "resource_id": "output", "deadline_ms": 60_000});
    eventually(|| rpc(&agent, "mhs.resource.read", read.clone()));

    lab.kill("c3");
    let grant = json!({
        "id": "blind", "principal": "agent:demo", "device": "b1/psu", "capability": "*",
        "ops": ["read"], "effect": "deny",
    });
    eventually(
        || match rpc(&operator, "x-fabric.grants.add", grant.clone()) {
            Ok(answer) if answer["pending"] == json!([]) => Ok(()),
            other => Err(other),
        },
    );
    for process in ["c1", "c2", "b1"] {
        lab.kill(process);
    }
    let _running = ["c3", "b1"].map(|process| lab.restart(process));
    eventually(|| match rpc(&agent, "mhs.resource.read", read.clone()) {
        Ok(state) => panic!("it was given {state}"),
        Err(error) if error.has_reason("grants_outdated") => Ok(()),
        Err(error) => Err(error),
    });
    let stopped = rpc(&agent, "mhs.safety.estop", read).unwrap();
    assert_eq!(stopped["status"], "completed");
}
