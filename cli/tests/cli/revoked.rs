//! A member that missed a revocation, and has no quorum to learn of it from.

use fabric_facade::client::Client;
use fabric_schemas::Code;
use serde_json::{Value, json};

use crate::harness::{Lab, eventually, rpc};

const REGISTER: &str = "mhs://demo/b1/register";

#[test]
fn a_bench_refuses_a_revoked_token_through_any_member_and_after_a_restart_but_not_its_stop() {
    let mut lab = Lab::start(&["--controls", "3", "--benches", "1"]);
    let operator = lab.client("operator", "c1");
    let principal = json!({"principal": {"id": "agent:demo", "kind": "agent"}});
    let created = eventually(|| rpc(&operator, "x-fabric.tokens.create", principal.clone()));
    let revoked = Client::new([lab.url("c3")], created["token"].as_str(), None).unwrap();
    let valid = lab.client("agent", "c3");
    let params_of = |client: &Client| {
        let open = json!({"device_ids": [REGISTER], "ttl_s": 3600});
        let session = eventually(|| rpc(client, "mhs.session.open", open.clone()));
        json!({"session_id": session["session_id"], "device_id": REGISTER, "deadline_ms": 60_000})
    };
    let read = |client: &Client, mut params: Value| {
        params["resource_id"] = "main".into();
        rpc(client, "mhs.resource.read", params)
    };
    let (stolen, own) = (params_of(&revoked), params_of(&valid));
    eventually(|| read(&revoked, stolen.clone()));

    lab.kill("c3");
    let which = json!({"token_id": created["token_id"]});
    eventually(
        || match rpc(&operator, "x-fabric.tokens.revoke", which.clone()) {
            Ok(answer) if answer["pending"] == json!([]) => Ok(()),
            other => Err(other),
        },
    );
    for process in ["c1", "c2", "b1"] {
        lab.kill(process);
    }
    let _running = ["c3", "b1"].map(|process| lab.restart(process));

    eventually(|| read(&valid, own.clone()));
    for answer in [
        read(&revoked, stolen.clone()),
        rpc(&revoked, "mhs.safety.status", stolen.clone()),
        rpc(&revoked, "mhs.snapshot", stolen.clone()),
    ] {
        let refusal = answer.unwrap_err();
        assert_eq!(refusal.code, Code::Unauthenticated, "{refusal}");
        assert!(refusal.has_reason("token_revoked"), "{refusal}");
    }
    let stopped = rpc(&revoked, "mhs.safety.estop", stolen).unwrap();
    assert_eq!(stopped["status"], "completed");
}
