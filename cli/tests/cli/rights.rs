//! Every method and route, called as each kind of caller.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use fabric_facade::client::Client;
use fabric_facade::methods::MethodId;
use fabric_schemas::{CommandId, Digest};
use serde_json::{Value, json};

use crate::harness::{Lab, rpc};

const REGISTER: &str = "mhs://demo/b1/register";
const WORLD: &str = "mhs://demo/b1/world";

const OK: &str = "";
const NO_TOKEN: &str = "MHS.AUTH.UNAUTHENTICATED";
const FORBIDDEN: &str = "MHS.AUTH.FORBIDDEN";
const NO_GRANT: &str = "MHS.SESSION.CAPABILITY_NOT_GRANTED";
const NO_SESSION: &str = "MHS.SESSION.UNKNOWN";
const NO_DEVICE: &str = "MHS.DEVICE.UNKNOWN";
const NO_OPERATION: &str = "MHS.OPERATION.UNKNOWN";
const NO_COMMAND: &str = "MHS.EVIDENCE.UNKNOWN";
const NO_LEASE: &str = "MHS.CONFLICT.LEASE_CONFLICT";
/// The caller got past the door, and named something that does not exist.
const NO_SUCH: &str = "MHS.PROTOCOL.INVALID_PARAMS";

/// What the viewer, the agent, another agent and the operator get. Nobody gets `NO_TOKEN`.
///
/// The other agent may use `b1/thermo` alone, and names the first agent's session.
type Answers = [&'static str; 4];
const ANYONE: Answers = [OK; 4];
const READERS: Answers = [OK, OK, NO_DEVICE, OK];
const WHOLE_READERS: Answers = [OK, OK, FORBIDDEN, OK];
const OWNERS: Answers = [OK, OK, NO_SESSION, OK];
const ACTORS: Answers = [NO_GRANT, OK, NO_SESSION, OK];
const OPERATORS: Answers = operators(OK);

const fn operators(get: &'static str) -> Answers {
    [FORBIDDEN, FORBIDDEN, FORBIDDEN, get]
}

const fn owners(get: &'static str) -> Answers {
    [get, get, NO_SESSION, get]
}

/// `operation`, `command` and the plan `waiting` are the agent's.
#[rustfmt::skip]
fn methods(operation: &Value, command: &Value, snapshot: &Value, waiting: &Value) -> Vec<(&'static str, Value, Answers)> {
    let register = json!({"device_id": REGISTER});
    let about = json!({"device_id": "mhs://demo/b1/pump", "command_id": command});
    let grant = json!({"id": "g", "principal": "x", "device": "*", "capability": "*", "ops": ["read"], "effect": "allow"});
    let configure = json!({"device_id": REGISTER, "capability_id": "cap.device.configure.v1", "input": {"value": 1}});
    let lease = json!({"lease": fabric_schemas::LeaseId::generate()});
    let plan = json!({"plan": {"version": 1, "name": "p", "revision": "1", "step": [{"name": "s", "device": "b1/world", "call": "cap.world.reset.v1", "input": {"seed": 1}}]}});
    let own_plan = [NO_OPERATION, OK, NO_OPERATION, OK];
    let own_command = [NO_COMMAND, OK, NO_DEVICE, OK];
    let own_operation = [NO_OPERATION, OK, NO_SESSION, OK];
    vec![
        ("mhs.hello", json!({"protocol_versions": ["1.0"]}), ANYONE),
        ("mhs.devices.list", json!({}), ANYONE),
        ("mhs.devices.get", register.clone(), READERS),
        ("mhs.schema.get", json!({"ref": "receipt"}), ANYONE),
        ("mhs.session.open", json!({"device_ids": [REGISTER]}), [OK, OK, NO_GRANT, OK]),
        ("mhs.session.heartbeat", json!({}), OWNERS),
        ("mhs.session.close", json!({}), OWNERS),
        ("mhs.resource.read", json!({"device_id": REGISTER, "resource_id": "main"}), OWNERS),
        ("mhs.resource.write", json!({"device_id": REGISTER, "resource_id": "main", "patch": {"value": 1}}), ACTORS),
        ("mhs.command", configure.clone(), ACTORS),
        ("mhs.operations.get", json!({"operation_id": operation}), own_operation),
        ("mhs.operations.list", json!({}), OWNERS),
        ("mhs.operations.cancel", json!({"operation_id": operation}), own_operation),
        ("mhs.subscribe", json!({"device_id": REGISTER, "streams": ["state"]}), OWNERS),
        ("mhs.unsubscribe", json!({"subscription_id": fabric_schemas::SubscriptionId::generate()}), owners(NO_SESSION)),
        ("mhs.snapshot", json!({"device_id": WORLD}), OWNERS),
        ("mhs.restore", json!({"device_id": WORLD, "snapshot": snapshot}), ACTORS),
        ("mhs.safety.status", register.clone(), READERS),
        ("mhs.safety.permit", configure, ACTORS),
        ("mhs.safety.estop", json!({"device_id": "mhs://demo/b1/stage", "reason": "a test"}), ANYONE),
        ("mhs.safety.reset", json!({"device_id": "mhs://demo/b1/stage"}), ACTORS),
        ("x-fabric.devices.safe", json!({"device_id": "mhs://demo/b1/psu", "deadline_ms": 60_000}), ACTORS),
        ("mhs.evidence.export", json!({}), WHOLE_READERS),
        ("mhs.evidence.verify", json!({}), WHOLE_READERS),
        ("mhs.composition.run", plan.clone(), ACTORS),
        ("x-fabric.plans.preflight", plan, OWNERS),
        ("x-fabric.plans.get", json!({"plan_id": waiting}), own_plan),
        ("x-fabric.plans.read", json!({"text": "version = 1\nname = 'p'\nrevision = '1'\nstep = [{name = 'a', delay_ms = 1}]"}), ANYONE),
        ("x-fabric.plans.list", json!({}), ANYONE),
        ("x-fabric.plans.resume", json!({"plan_id": waiting}), own_plan),
        ("x-fabric.plans.pause", json!({"plan_id": waiting}), own_plan),
        ("x-fabric.plans.confirm", json!({"plan_id": waiting, "task": 1}), operators(NO_SUCH)),
        ("x-fabric.plans.decide", json!({"plan_id": waiting, "question": 1, "decision": "halt", "reason": "a test"}), operators(NO_SUCH)),
        ("x-fabric.plans.cancel", json!({"plan_id": waiting}), own_plan),
        ("x-fabric.evidence.search", register.clone(), READERS),
        ("x-fabric.data.get", json!({"labels": {"run": "1"}}), ANYONE),
        ("x-fabric.data.list", json!({}), ANYONE),
        ("x-fabric.signatures.list", json!({"labels": {"run": "1"}}), ANYONE),
        ("x-fabric.signatures.add", json!({"labels": {"run": "1"}, "digest": Digest::of_bytes(b"a run"), "meaning": "review"}), operators(NO_SUCH)),
        ("x-fabric.people.add", json!({"name": "operator:x", "token_hash": Digest::of_bytes(b"a token"), "signature": ""}), operators(FORBIDDEN)),
        ("x-fabric.history.query", json!({"device_id": REGISTER, "field": "value", "since": "2020-01-01T00:00:00Z"}), READERS),
        ("x-fabric.history.close", json!({}), OPERATORS),
        ("x-fabric.history.verify", json!({}), OPERATORS),
        ("x-fabric.commands.get", about.clone(), own_command),
        ("x-fabric.commands.list", register.clone(), READERS),
        ("x-fabric.commands.reconcile", about.clone(), own_command),
        ("x-fabric.commands.resolve", json!({"device_id": REGISTER, "applied": true, "reason": "seen"}), operators(NO_COMMAND)),
        ("x-fabric.status", json!({}), ANYONE),
        ("x-fabric.alarms.set", json!({"id": "a", "device_id": REGISTER, "field": "value"}), OPERATORS),
        ("x-fabric.alarms.list", json!({}), ANYONE),
        ("x-fabric.alarms.acknowledge", json!({"id": "a", "reason": "seen"}), OPERATORS),
        ("x-fabric.alarms.shelve", json!({"id": "a", "for_ms": 1000, "reason": "a test"}), OPERATORS),
        ("x-fabric.alarms.remove", json!({"id": "a"}), OPERATORS),
        ("x-fabric.receivers.set", json!({"name": "r"}), operators(NO_SUCH)),
        ("x-fabric.receivers.list", json!({}), OPERATORS),
        ("x-fabric.receivers.test", json!({"name": "r"}), operators(NO_SUCH)),
        ("x-fabric.receivers.remove", json!({"name": "r"}), operators(NO_SUCH)),
        ("x-fabric.join_tokens.create", json!({"role": "bench", "name": "b9"}), OPERATORS),
        ("x-fabric.members.remove", json!({"name": "c9", "reason": "a test"}), operators(NO_SUCH)),
        ("x-fabric.benches.retire", json!({"name": "b8", "reason": "a test"}), operators(NO_DEVICE)),
        ("x-fabric.benches.recover", json!({"name": "b1", "reason": "a test"}), OPERATORS),
        ("x-fabric.bench.reload", json!({}), operators("MHS.PROTOCOL.METHOD_NOT_FOUND")),
        ("x-fabric.ca.rotate", json!({"certificate_pem": "", "key_pem": "", "reason": "a test"}), operators(NO_SUCH)),
        ("x-fabric.settings.get", json!({}), ANYONE),
        ("x-fabric.settings.set", json!({}), OPERATORS),
        ("x-fabric.time.set", json!({"time": "2020-01-01T00:00:00Z", "reason": "a test"}), operators(NO_SUCH)),
        ("x-fabric.evidence.checkpoint", json!({}), ANYONE),
        ("mhs.conformance.report", json!({}), ANYONE),
        ("x-fabric.conformance.record", json!({"report": {}}), operators(NO_SUCH)),
        ("x-fabric.extensions.list", json!({}), ANYONE),
        ("x-fabric.extensions.pin", json!({}), operators(NO_SUCH)),
        ("x-fabric.extensions.unpin", json!({"uri": "urn:none", "major": 1}), operators(NO_SUCH)),
        ("x-fabric.extensions.publish", json!({"device_id": REGISTER, "event": "seen", "deadline_ms": 60_000, "extension": {"uri": "urn:none", "version": "1.0.0", "critical": false}}), ACTORS),
        ("x-fabric.tokens.create", json!({"principal": {"id": "agent:third", "kind": "agent"}}), OPERATORS),
        ("x-fabric.tokens.list", json!({}), OPERATORS),
        ("x-fabric.tokens.revoke", json!({"token_id": fabric_schemas::TokenId::generate()}), operators(NO_SUCH)),
        ("x-fabric.grants.add", grant, OPERATORS),
        ("x-fabric.grants.remove", json!({"id": "g"}), OPERATORS),
        ("x-fabric.grants.list", json!({}), ANYONE),
        ("x-fabric.grants.explain", json!({"device_id": REGISTER, "principal": "agent:demo"}), [FORBIDDEN, OK, FORBIDDEN, OK]),
        ("x-fabric.approvals.list", json!({}), ANYONE),
        ("x-fabric.approvals.decide", json!({"approval_id": fabric_schemas::ApprovalId::generate(), "approve": true}), operators(NO_SUCH)),
        ("x-fabric.sessions.find", json!({}), ANYONE),
        ("x-fabric.sessions.note", json!({"digest": fabric_schemas::Digest::of_bytes(b"a call"), "command_id": command, "step": "answered"}), OWNERS),
        ("x-fabric.leases.acquire", json!({"device_ids": [REGISTER], "ttl_s": 60}), ACTORS),
        ("x-fabric.leases.renew", lease.clone(), owners(NO_LEASE)),
        ("x-fabric.leases.release", lease.clone(), owners(NO_LEASE)),
        ("x-fabric.leases.list", json!({}), ANYONE),
        ("x-fabric.leases.break", json!({"lease": lease["lease"], "reason": "gone home"}), operators(NO_LEASE)),
        ("x-fabric.topology.get", json!({}), OPERATORS),
        ("x-fabric.topology.set", json!({}), OPERATORS),
        ("x-fabric.devices.arm", json!({"device_id": REGISTER, "armed": true, "reason": "checked"}), OPERATORS),
        ("x-fabric.devices.lockout", json!({"device_id": "mhs://demo/b1/psu", "locked": true, "reason": "rewiring"}), OPERATORS),
        ("x-fabric.limits.list", json!({}), ANYONE),
        ("x-fabric.limits.set", json!({"principal": "x", "weight": 2}), OPERATORS),
        ("x-fabric.limits.clear", json!({"principal": "x"}), OPERATORS),
        ("x-fabric.overrides.issue", json!({"principal": "agent:demo", "limit": "operations", "device_id": REGISTER, "command_id": command, "reason": "urgent"}), OPERATORS),
        ("x-fabric.overrides.list", json!({}), ANYONE),
    ]
}

/// The status that nobody, the viewer, the agent, another agent and the operator get.
/// The session in a path is the agent's.
fn routes(session: &str) -> [(&'static str, String, [u16; 5]); 18] {
    let digest = Digest::of_bytes(b"none");
    let route = |pattern: &'static str, rest: &str, statuses| {
        let fixed = pattern.split('{').next().unwrap();
        (pattern, format!("{fixed}{rest}"), statuses)
    };
    [
        route("/mhs/v1/rpc", "", [401, 200, 200, 200, 200]),
        route(
            "/mhs/v1/events",
            &format!("?session_id={session}"),
            [401, 403, 200, 403, 403],
        ),
        // These three requests pass the door, and lack the headers that their protocols need.
        route("/mhs/v1/ws", "", [401, 400, 400, 400, 400]),
        route("/x-fabric/v1/watch", "", [401, 400, 400, 400, 400]),
        route("/mcp", "", [401, 406, 406, 406, 406]),
        route(
            "/mhs/v1/schema/{*reference}",
            "receipt",
            [401, 200, 200, 200, 200],
        ),
        route(
            "/mhs/v1/artifacts/{digest}",
            &format!("{digest}?device_id={REGISTER}"),
            [401, 404, 404, 404, 404],
        ),
        route("/metrics", "", [401, 200, 200, 403, 200]),
        route("/metrics/targets", "", [401, 200, 200, 403, 200]),
        route("/x-fabric/v1/backup", "", [401, 403, 403, 403, 200]),
        route("/.well-known/mhs.json", "", [200; 5]),
        route("/healthz", "", [200; 5]),
        route("/readyz", "", [200; 5]),
        route("/", "", [200; 5]),
        route("/console/{*file}", "main.js", [200; 5]),
        route("/mhs/v1/sign-in", "", [200; 5]),
        // This facility has no identity provider.
        route("/.well-known/oauth-protected-resource/mcp", "", [404; 5]),
        route("/.well-known/oauth-protected-resource", "", [404; 5]),
    ]
}

struct Callers {
    lab: Lab,
    /// The viewer's, the agent's, another agent's and the operator's.
    tokens: [String; 4],
}

impl Callers {
    fn start() -> Self {
        let lab = Lab::start(Lab::SMALL);
        let operator = lab.client("operator", "c1");
        let other = json!({"principal": {"id": "agent:other", "kind": "agent"}});
        let other = rpc(&operator, "x-fabric.tokens.create", other).unwrap();
        let grant = json!({
            "id": "thermo", "principal": "agent:other", "device": "b1/thermo",
            "capability": "*", "ops": ["read", "write", "invoke"], "effect": "allow",
        });
        rpc(&operator, "x-fabric.grants.add", grant).unwrap();
        let tokens = ["viewer", "agent", "other", "operator"].map(|role| match role {
            "other" => other["token"].as_str().unwrap().to_owned(),
            _ => std::fs::read_to_string(lab.token_file(role))
                .unwrap()
                .trim()
                .to_owned(),
        });
        Self { lab, tokens }
    }

    fn client(&self, caller: Option<usize>) -> Client {
        let token = caller.map(|caller| self.tokens[caller].as_str());
        Client::new([self.lab.url("c1")], token, None).unwrap()
    }

    fn open(&self, caller: usize) -> Value {
        rpc(&self.client(Some(caller)), "mhs.session.open", json!({})).unwrap()["session_id"].take()
    }

    /// In a session of its own, which is then closed so that it leaves no lease behind.
    fn call(&self, caller: Option<usize>, method: &str, params: &Value) -> Result<Value, String> {
        let owner = caller.filter(|caller| *caller != 2).unwrap_or(1);
        let (session, mut params) = (self.open(owner), params.clone());
        let names_session = [
            "session.h",
            "session.c",
            "sessions.note",
            "resource",
            "mhs.command",
            "operations",
            "subscribe",
            "composition",
            "preflight",
            "publish",
            "devices.safe",
        ]
        .into_iter()
        .chain([
            "snapshot", "restore", "permit", "reset", "acquire", "renew", "release",
        ]);
        let mut usual = json!({});
        if names_session.into_iter().any(|part| method.contains(part)) {
            usual["session_id"] = session.clone();
        }
        if method.starts_with("mhs.") || method.starts_with("x-fabric.commands") {
            usual["deadline_ms"] = 60_000.into();
            usual["command_id"] = json!(CommandId::generate());
        }
        for (name, value) in usual.as_object().unwrap() {
            params
                .as_object_mut()
                .unwrap()
                .entry(name)
                .or_insert(value.clone());
        }
        let answer = rpc(&self.client(caller), method, params);
        let close = json!({"session_id": session});
        drop(rpc(&self.client(Some(owner)), "mhs.session.close", close));
        answer.map_err(|error| format!("{} {}", error.code, error.message))
    }

    fn status(&self, caller: Option<usize>, path: &str) -> u16 {
        let host = self.lab.url("c1").strip_prefix("http://").unwrap();
        let (verb, body) = match path.ends_with("rpc") || path == "/mcp" {
            true => (
                "POST",
                r#"{"jsonrpc": "2.0", "id": 1, "method": "mhs.devices.list"}"#,
            ),
            false => ("GET", ""),
        };
        let bearer =
            caller.map(|caller| format!("Authorization: Bearer {}\r\n", self.tokens[caller]));
        let (bearer, length) = (bearer.unwrap_or_default(), body.len());
        let mut socket = TcpStream::connect(host).unwrap();
        let headers =
            format!("Host: {host}\r\nContent-Type: application/json\r\nContent-Length: {length}");
        write!(
            socket,
            "{verb} {path} HTTP/1.1\r\n{bearer}{headers}\r\n\r\n{body}"
        )
        .unwrap();
        let line = BufReader::new(socket).lines().next().unwrap().unwrap();
        line.split(' ').nth(1).unwrap().parse().unwrap()
    }
}

#[test]
fn each_method_and_route_answers_each_caller_as_the_table_says() {
    let (callers, mut wrong) = (Callers::start(), Vec::new());
    let dose = json!({
        "device_id": "mhs://demo/b1/pump", "capability_id": "cap.actuation.pump.v1",
        "input": {"volume": 1, "flow_rate": 1000, "direction": "forward"},
    });
    let dose = callers.call(Some(1), "mhs.command", &dose).unwrap();
    let snapshot = callers.call(Some(1), "mhs.snapshot", &json!({"device_id": WORLD}));
    let wait = json!({"version": 1, "name": "p", "revision": "1", "step": [{"name": "s", "delay_ms": 86_400_000}]});
    let wait = json!({"plan": wait, "deadline_ms": 1});
    let waiting = callers.call(Some(1), "mhs.composition.run", &wait).unwrap();
    let methods = methods(
        &dose["operation_id"],
        &dose["command_id"],
        &snapshot.unwrap(),
        &waiting["command_id"],
    );
    let listed: BTreeSet<_> = methods.iter().map(|(method, ..)| *method).collect();
    assert_eq!(
        listed,
        MethodId::ALL.iter().map(|id| id.name()).collect(),
        "each method needs a row"
    );

    let everyone = || [None, Some(0), Some(1), Some(2), Some(3)].into_iter();
    for (method, params, answers) in methods {
        for (caller, expected) in everyone().zip([NO_TOKEN].into_iter().chain(answers)) {
            let got = callers
                .call(caller, method, &params)
                .err()
                .unwrap_or_default();
            if got.split(' ').next() != Some(expected) {
                wrong.push(format!("{method} as {caller:?}: {got:?}, not {expected:?}"));
            }
        }
    }

    let routes = routes(callers.open(1).as_str().unwrap());
    assert_eq!(
        routes.each_ref().map(|(pattern, ..)| *pattern),
        fabric_server::ROUTES
    );
    for (_, path, statuses) in routes {
        let got: Vec<_> = everyone()
            .map(|caller| callers.status(caller, &path))
            .collect();
        if got != statuses {
            wrong.push(format!("{path}: {got:?}, not {statuses:?}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
