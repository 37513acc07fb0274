//! A session's labels, in every kind of receipt that it causes.

use std::collections::BTreeSet;

use fabric_facade::client::Client;
use fabric_schemas::CommandId;
use serde_json::json;

use super::*;
use crate::harness::{Running, rpc};

const SAMPLE: &str = "=A7 <b>\"µ\"</b>";
const REGISTER: &str = "mhs://demo/b1/register";

fn open(client: &Client, run: &str) -> Value {
    let additions = json!({"labels": {"run": run, "sample": SAMPLE}});
    let mut opened = rpc(client, "mhs.session.open", json!({"x-fabric": additions})).unwrap();
    assert_eq!(opened["x-fabric"], additions);
    opened["session_id"].take()
}

fn within(session: &Value, method: &str, mut params: Value) -> Value {
    params["session_id"] = session.clone();
    params["deadline_ms"] = 60_000.into();
    if method.starts_with("mhs.") {
        params["command_id"] = json!(CommandId::generate());
    }
    params
}

/// The status and class of each receipt in the record that has this `run`.
fn recorded(client: &Client, run: &str) -> BTreeSet<String> {
    let page = rpc(client, "mhs.evidence.export", json!({})).unwrap();
    let receipts = page["receipts"].as_array().unwrap().iter();
    receipts
        .filter(|it| it["x-vendor"]["fabric"]["labels"]["run"] == run)
        .map(|it| format!("{} {}", it["status"], it["capability_id"]).replace('"', ""))
        .collect()
}

#[test]
fn every_receipt_of_a_session_keeps_its_labels() {
    let mut lab = Lab::start(Lab::SMALL);
    let client = lab.client("agent", "c1");
    let session = open(&client, "one");
    let call = |method, params| rpc(&client, method, within(&session, method, params));
    let write = |value: f64| json!({"device_id": REGISTER, "resource_id": "main", "patch": {"value": value}});

    let written = call("mhs.resource.write", write(1.0)).unwrap();
    let kept = &written["x-vendor"]["fabric"]["labels"];
    assert_eq!(kept, &json!({"run": "one", "sample": SAMPLE}));
    call("mhs.resource.write", write(1e18)).unwrap();
    let mut world = json!({"device_id": "mhs://demo/b1/world"});
    world["snapshot"] = call("mhs.snapshot", world.clone()).unwrap();
    call("mhs.restore", world).unwrap();
    let mut permit_request = json!({
        "device_id": "mhs://demo/b1/laser", "capability_id": "cap.optics.set_power.v1",
        "input": {"power": 1},
    });
    let asked = call("mhs.safety.permit", permit_request.clone()).unwrap_err();
    let decision = json!({"approval_id": asked.details["approval_id"], "approve": true});
    let operator = lab.client("operator", "c1");
    rpc(&operator, "x-fabric.approvals.decide", decision).unwrap();
    call("mhs.safety.permit", permit_request.take()).unwrap();
    let lease = json!({"device_ids": [REGISTER], "ttl_s": 60});
    let lease = json!({"lease": call("x-fabric.leases.acquire", lease).unwrap()["lease"]});
    call("x-fabric.leases.renew", lease.clone()).unwrap();
    call("x-fabric.leases.release", lease).unwrap();
    call("x-fabric.tokens.list", json!({})).unwrap_err();
    call("mhs.safety.estop", json!({"device_id": REGISTER})).unwrap();
    call("mhs.safety.reset", json!({"device_id": REGISTER})).unwrap();
    // Naming another's session puts nothing under its labels.
    let theirs = open(&operator, "theirs");
    rpc(&client, "mhs.session.close", json!({"session_id": theirs})).unwrap_err();

    let expected = [
        "completed cap.device.configure.v1",
        "rejected cap.device.configure.v1",
        "completed cap.internal.restore.v1",
        "completed x-cap.labfabric.approval_requested.v1",
        "completed cap.internal.safety_permit.v1",
        "completed x-cap.labfabric.lease_acquired.v1",
        "completed x-cap.labfabric.lease_renewed.v1",
        "completed x-cap.labfabric.lease_released.v1",
        "rejected x-cap.labfabric.refused.v1",
        "completed cap.internal.safety_estop.v1",
        "completed cap.internal.safety_reset.v1",
    ];
    assert_eq!(recorded(&client, "one"), expected.map(String::from).into());
    assert_eq!(recorded(&client, "theirs"), BTreeSet::new());

    bad_labels_are_refused_by_name(&lab);
    an_unknown_outcome_keeps_them_through_a_crash(&mut lab);
}

fn bad_labels_are_refused_by_name(lab: &Lab) {
    for (params, cause) in [
        (json!({"labels": {"run": "1"}}), "x-fabric"),
        (json!({"x-fabric": {"lables": {}}}), "lables"),
        (json!({"x-fabric": {"labels": {"run": "1\n"}}}), "control"),
    ] {
        let error = rpc(&lab.client("agent", "c1"), "mhs.session.open", params).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
    let write = "write b1/register value=2 --label";
    agent(lab, &format!("{write} run")).assert_failed(2, "not KEY=VALUE");
    agent(lab, &format!("{write} a=1 --label a=2")).assert_failed(2, "given twice");
    let client = lab.client("agent", "c1");
    let session = open(&client, "full");
    let own = (0..7)
        .map(|n| format!("k{n}=1"))
        .collect::<Vec<_>>()
        .join(" --label ");
    let write = format!("{write} {own} --session-id {}", session.as_str().unwrap());
    assert_shows(agent(lab, &write), 1, &["9 are more than the 8 allowed"]);
}

fn an_unknown_outcome_keeps_them_through_a_crash(lab: &mut Lab) {
    let dose = format!("{LONG_DOSE} --label run=crashed");
    let _dosing = Running::start(&mut typed(lab, "agent", &dose));
    until_pumping(lab, true);
    lab.kill("b1");
    let _bench = lab.restart("b1");
    let client = lab.client("agent", "c1");
    eventually(|| match recorded(&client, "crashed") {
        found if found.contains("unknown cap.actuation.pump.v1") => Ok(()),
        found => Err(found),
    });

    let token = std::fs::read_to_string(lab.process("b1")["token_file"].as_str().unwrap());
    let local = Client::new([lab.url("b1")], Some(token.unwrap().trim()), None).unwrap();
    let session = eventually(|| rpc(&local, "mhs.hello", json!({})).map(|_| open(&local, "own")));
    let stop = within(&session, "mhs.safety.estop", json!({}));
    let summary = rpc(&local, "mhs.safety.estop", stop).unwrap();
    assert_eq!(summary["x-vendor"]["fabric"]["labels"]["run"], "own");

    let stop = within(&open(&client, "all"), "mhs.safety.estop", json!({}));
    let summary = rpc(&client, "mhs.safety.estop", stop).unwrap();
    assert_eq!(summary["x-vendor"]["fabric"]["labels"]["run"], "all");
}
