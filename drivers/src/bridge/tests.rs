//! A bridge against a scripted endpoint, whose reset can be held up or refused.

use std::sync::Arc;

use fabric_schemas::InstanceId;
use fabric_source::Source;
use futures::FutureExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{Bridge, Remote};
use crate::rig::{Rig, eventually};
use crate::{DriverError, Site, virtual_lab, web_fake};

const MOVE: &str = "x-cap.labfabric.move.v1";

#[derive(Default)]
struct Endpoint {
    /// If absent, that of a stage.
    manifest: Option<Value>,
    /// Until it has had a hello, it refuses all but stops.
    is_greeted: bool,
    /// The stops since the last reset.
    stops: Vec<Value>,
    sessions: u64,
    closed: Vec<Value>,
    refuses_resets: bool,
    misses_safe_state: bool,
    resets_begun: usize,
    resets_ended: usize,
    /// It has cut an output, and says so to the next command.
    has_cut: bool,
    /// The receipt of any command.
    receipt: Value,
}

fn manifest() -> Value {
    let mut manifest = json!(virtual_lab::build("stage").unwrap().description());
    manifest["device_id"] = "mhs://other/stage".into();
    manifest["instance_id"] = json!(InstanceId::generate());
    manifest["mhs_version"] = "1.0".into();
    manifest
}

impl Endpoint {
    fn answer(&mut self, method: &str, params: &Value) -> Value {
        let ended =
            |is_done: bool| json!({"status": if is_done { "completed" } else { "rejected" }});
        match method {
            "mhs.hello" => {
                self.is_greeted = params["protocol_versions"] == json!(["1.0"]);
                json!({"x-fabric": {"principal": {"id": "service:bridge"}}})
            }
            "mhs.devices.get" => self.manifest.clone().unwrap_or_else(manifest),
            "mhs.session.open" => {
                self.sessions += 1;
                json!({"session_id": self.sessions})
            }
            "mhs.session.close" => {
                self.closed.push(params["session_id"].clone());
                json!({})
            }
            "mhs.safety.estop" => {
                let stop = json!({"reason": params["reason"], "engaged_by": "service:bridge"});
                self.stops.push(stop);
                let output = json!({"safe_state_achieved": !self.misses_safe_state});
                json!({"status": "completed", "output": output})
            }
            "mhs.safety.status" => {
                let reason = self.stops.first().map(|it| &it["reason"]);
                let engaged = reason.is_some();
                json!({"estop": {"engaged": engaged, "reason": reason, "stops": self.stops}})
            }
            "mhs.safety.reset" => {
                self.resets_ended += 1;
                let works = !self.refuses_resets && !self.closed.contains(&params["session_id"]);
                self.stops.retain(|_| !works);
                ended(works)
            }
            "mhs.command" if !self.stops.is_empty() => ended(false),
            "mhs.command" if std::mem::take(&mut self.has_cut) => {
                json!({"status": "rejected", "error": {"details": {"reason": "interrupted"}}})
            }
            "mhs.command" => self.receipt.clone(),
            _ => json!({}),
        }
    }
}

struct Bridged {
    rig: Rig,
    other: Arc<Mutex<Endpoint>>,
    /// While it is true, a reset stays on its way.
    holds_resets: watch::Sender<bool>,
    _server: AbortOnDropHandle<()>,
}

async fn bridged(pinned: Value) -> Bridged {
    let other = Arc::new(Mutex::new(Endpoint {
        receipt: json!({"status": "completed"}),
        ..Endpoint::default()
    }));
    let (endpoint, (holds_resets, held)) = (other.clone(), watch::channel(false));
    let (address, _server) = web_fake::serve(move |_, body: String| {
        let (endpoint, mut held) = (endpoint.clone(), held.clone());
        let request: Value = serde_json::from_str(&body).unwrap();
        async move {
            let method = request["method"].as_str().unwrap();
            if method == "mhs.safety.reset" {
                endpoint.lock().resets_begun += 1;
                held.wait_for(|is_held| !is_held).await.unwrap();
            }
            if !endpoint.lock().is_greeted && !["mhs.hello", "mhs.safety.estop"].contains(&method) {
                let data = json!({"mhs_code": "MHS.PROTOCOL.INVALID_REQUEST"});
                let error = json!({"code": -32600, "message": "say hello", "data": data});
                return json!({"jsonrpc": "2.0", "id": 1, "error": error}).to_string();
            }
            let result = endpoint.lock().answer(method, &request["params"]);
            json!({"jsonrpc": "2.0", "id": 1, "result": result}).to_string()
        }
        .boxed()
    })
    .await;
    let remote = Remote::new(&Site::from(address), &[], "".into()).unwrap();
    let bridge = Bridge::new(&Source::new("stage.json", &pinned.to_string()), remote);
    Bridged {
        rig: Rig::new(Arc::new(bridge.unwrap())),
        other,
        holds_resets,
        _server,
    }
}

#[tokio::test]
async fn a_stop_during_a_release_leaves_the_other_endpoint_stopped() {
    let it = bridged(manifest()).await;
    let driver = it.rig.driver.clone();
    driver.stop().await.unwrap();
    it.holds_resets.send_replace(true);
    let releasing = tokio::spawn(async move { driver.release().await });
    eventually(async || it.other.lock().resets_begun == 1).await;

    it.rig.driver.stop().await.unwrap();
    it.holds_resets.send_replace(false);
    eventually(async || it.other.lock().resets_ended == 1).await;
    releasing.await.unwrap().unwrap();
    assert!(it.rig.call(MOVE, json!({"position": 1})).await.is_err());
    assert!(!it.other.lock().stops.is_empty());

    it.rig.driver.release().await.unwrap();
    assert!(it.other.lock().stops.is_empty());
}

#[tokio::test]
async fn a_release_that_was_refused_is_made_before_the_next_command() {
    let it = bridged(manifest()).await;
    it.rig.driver.stop().await.unwrap();
    it.other.lock().refuses_resets = true;
    assert!(it.rig.driver.release().await.is_err());
    it.other.lock().refuses_resets = false;
    it.rig.call(MOVE, json!({"position": 1})).await.unwrap();
}

#[tokio::test]
async fn a_stop_that_someone_added_at_the_other_endpoint_is_not_released() {
    for (member, value) in [
        ("reason", "a hand is in the way"),
        ("engaged_by", "service:another-bridge"),
    ] {
        let it = bridged(manifest()).await;
        it.rig.driver.stop().await.unwrap();
        let mut theirs = it.other.lock().stops[0].clone();
        theirs[member] = value.into();
        it.other.lock().stops.push(theirs);
        it.rig.driver.release().await.unwrap();
        assert_eq!(it.other.lock().stops.len(), 2);
    }
}

#[tokio::test]
async fn a_cut_at_the_other_endpoint_is_passed_on_unless_the_bench_made_it_too() {
    let it = bridged(manifest()).await;
    let go = async || it.rig.call(MOVE, json!({"position": 1})).await;
    it.rig.driver.stop().await.unwrap();
    it.rig.driver.release().await.unwrap();
    it.other.lock().has_cut = true;
    go().await.unwrap();

    it.other.lock().has_cut = true;
    assert!(go().await.is_err());
    go().await.unwrap();
}

#[tokio::test]
async fn a_latch_without_the_safe_state_is_no_confirmed_stop() {
    let it = bridged(manifest()).await;
    it.other.lock().misses_safe_state = true;
    assert!(it.rig.driver.stop().await.is_err());
}

#[tokio::test]
async fn a_cancelled_command_has_the_output_of_the_other_endpoint_s_receipt() {
    let it = bridged(manifest()).await;
    let (far, output) = (json!({"position": 90}), json!({"position": 12.5}));
    it.other.lock().receipt = json!({"status": "cancelled", "output": output});
    let outcome = it.rig.call(MOVE, far.clone()).await;
    assert_eq!(outcome, Err(DriverError::Cancelled));
    let command = it.rig.check(MOVE, far);
    let so_far = it.rig.driver.outputs_so_far(&command).await;
    assert_eq!(Value::from(so_far), output);
}

#[tokio::test]
async fn safe_values_are_passed_on_and_a_manifest_pinned_without_them_still_fits() {
    let it = bridged(manifest()).await;
    let safe_values = &it.rig.driver.description().fabric.safe_values;
    assert_eq!(json!(safe_values), json!({"axis": {"moving": false}}));

    let mut older = manifest();
    older["x-fabric"]["safe_values"] = json!({});
    let it = bridged(older).await;
    it.rig.call(MOVE, json!({"position": 1})).await.unwrap();
}

#[tokio::test]
async fn an_endpoint_is_greeted_again_after_its_restart_and_a_stop_waits_for_no_hello() {
    let it = bridged(manifest()).await;
    for _ in 0..2 {
        it.rig.call(MOVE, json!({"position": 1})).await.unwrap();
        it.other.lock().is_greeted = false;
    }
    let it = bridged(manifest()).await;
    it.rig.driver.stop().await.unwrap();
    assert!(!it.other.lock().is_greeted);
}

#[tokio::test]
async fn each_start_of_a_process_on_stdio_is_greeted() {
    // It ends at a first message that is no hello, and after the second.
    let script = r#"read first; case $first in *mhs.hello*) ;; *) exit;; esac
        echo '{"id": 1, "result": {}}'; read second; echo '{"id": 2, "result": 7}'; read third"#;
    let command = ["sh", "-c", script].map(str::to_owned);
    let remote = Remote::new(&Site::default(), &command, ".".into()).unwrap();
    let ask = || remote.ask(super::MethodId::GetSafetyStatus, json!({}));
    for _ in 0..2 {
        assert_eq!(ask().await.unwrap(), 7);
        assert!(ask().await.is_err());
    }
}

#[tokio::test]
async fn a_manifest_with_only_what_the_specification_requires_is_served() {
    const PURGE: &str = "x-cap.acme.purge.v1";
    let least = json!({
        "mhs_version": "1.0", "device_id": "mhs://other/valve", "display_name": "Valve",
        "instance_id": InstanceId::generate(), "mode": "hardware",
        "resources": [
            {"resource_id": "main", "kind": "valve", "state_schema": {}, "sampling": {}, "revision": "7"},
        ],
        "capabilities": [{"capability_id": PURGE, "resource": "main"}],
        "safety": {
            "risk_class": "R1", "interlocks": [{"id": "lid"}],
            "estop": {"kind": "software", "latching": false},
            "safe_state": {"description": "", "achieved_by": ["close the valve"]},
        },
    });
    let mut simulated = least.clone();
    simulated["mode"] = "simulated".into();
    simulated["fidelity"] = json!({});
    let mut hazardous = least.clone();
    hazardous["safety"]["risk_class"] = "R2".into();
    hazardous["safety"]["safe_state"]["achieved_by"] = json!([PURGE]);
    for manifest in [least, simulated, hazardous] {
        fabric_schemas::published::validate("device", &manifest).unwrap();
        let it = bridged(manifest.clone()).await;
        it.other.lock().manifest = Some(manifest);
        it.rig.call(PURGE, json!({})).await.unwrap();
    }
}
