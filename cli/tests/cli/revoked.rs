//! A member that missed a revocation, and has no quorum to learn of it from.

use fabric_facade::client::Client;
use fabric_schemas::{Code, MhsError};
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
    let (stolen, own) = (params_of(&revoked), params_of(&valid));
    eventually(|| rpc(&revoked, "mhs.resource.read", stolen.clone()));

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

    eventually(|| rpc(&valid, "mhs.resource.read", own.clone()));
    let is_refused = |answer: &Result<Value, MhsError>| matches!(answer, Err(it) if it.code == Code::Unauthenticated && it.has_reason("token_revoked"));
    for method in ["mhs.resource.read", "mhs.safety.status", "mhs.snapshot"] {
        let answer = rpc(&revoked, method, stolen.clone());
        assert!(is_refused(&answer), "{method}: {answer:?}");
    }
    let stopped = rpc(&revoked, "mhs.safety.estop", stolen).unwrap();
    assert_eq!(stopped["status"], "completed");
}
