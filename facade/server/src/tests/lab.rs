//! An endpoint whose benches note what they are asked and answer as a test has arranged.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fabric_access::permit::{IssuedPermit, Permit, PermitRequest};
use fabric_access::quota::{AuditEvent, Quota};
use fabric_access::session::{Session, SessionChange, Sessions};
use fabric_access::{Caller, Credential, Grant};
use fabric_evidence::{Bundle, ExportQuery, Genesis, PageNotes};
use fabric_facade::methods::{ClusterStatus, method_not_found};
use fabric_facade::{AdminRequest, Directory, Endpoint, Role};
use fabric_proto::bench::{
    ARTIFACT_CHUNK_BYTES, ArtifactChunk, BenchCall, EventBatch, Origin, SessionTally, WatchTally,
};
use fabric_proto::reply::BenchReply;
use fabric_schemas::manifest::{Manifest, Mode, Verb};
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{
    Code, DeviceId, Digest, EndpointId, InstanceId, MhsError, Name, RawJson, ReceiptId, SessionId,
    Timestamp, json,
};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

pub const PSU: &str = "mhs://demo/b1/psu";
pub const METER: &str = "mhs://demo/b1/meter";
pub const PUMP: &str = "mhs://demo/b2/pump";
pub const DOSE: &str = "cap.actuation.pump.v1";
pub const MEASURE: &str = "cap.measure.temperature.v1";
pub const HALT: &str = "x-cap.acme.halt.v1";
/// How every receipt begins. No serialiser spells it so, which shows that nothing rewrites it.
pub const RECEIPT: &str = r#"{"status":  "completed", "output": 1.50,"#;
/// Where a stop of every device is noted.
pub const ALL: &str = "all";

pub struct Lab {
    endpoint_id: EndpointId,
    ca_pem: String,
    genesis: Genesis,
    pub state: watch::Sender<State>,
}

#[derive(Default)]
pub struct State {
    pub now: Timestamp,
    pub devices: Directory,
    pub sessions: Sessions,
    pub revoked: Vec<&'static str>,
    pub cut_off: bool,
    pub down: Vec<&'static str>,
    /// Benches that take a call and answer only once they are no longer listed here.
    pub stalled: Vec<&'static str>,
    /// Session lookups wait for a leader that never comes.
    pub leaderless: bool,
    /// An operation that is asked for is a dose of the pump.
    pub shows_operations: bool,
    pub asked: Vec<(String, BenchCall)>,
    pub answered: usize,
    pub stops: Vec<(String, StopOrder)>,
    pub batches: BTreeMap<&'static str, VecDeque<EventBatch>>,
    pub artifact: Vec<u8>,
    /// The `output` of every device's safety status.
    pub output: Value,
    pub record: Vec<Receipt>,
    /// The answer to every command, in place of `RECEIPT`.
    pub replay: Option<Receipt>,
    pub audit_events: Vec<AuditEvent>,
    pub quota: Quota,
    /// Runs within each `mhs.hello`, on its thread.
    pub during_hello: Option<Arc<dyn Fn() + Send + Sync>>,
}

pub fn device(id: &str, mode: &str, risk: &str, bindings: Value) -> (DeviceId, Arc<Manifest>) {
    let resource = |id: &str| {
        let properties = json!({"level": {"type": "number"}, "on": {"type": "boolean"}});
        json!({"resource_id": id, "kind": "test", "state_schema": {"properties": properties}})
    };
    let mut manifest = json!({
        "mhs_version": "1.0", "device_id": id, "instance_id": InstanceId::generate(),
        "display_name": "A device", "mode": mode, "profile": {"tags": [id.rsplit('/').next()]},
        "resources": [resource("main"), resource("aux")],
        "capabilities": bindings,
        "safety": {
            "risk_class": risk,
            "interlocks": [{"id": "lid", "description": "The lid is down.", "source": "hardware"}],
            "estop": {"kind": "software", "latching": true},
            "safe_state": {"description": "Off.", "achieved_by": [HALT]},
        },
    });
    if mode == "simulated" {
        manifest["fidelity"] = json!({
            "engine": "table", "fidelity_level": "F0", "determinism": {"kind": "exact"},
            "timestep_ms": 1, "realtime_factor": 1, "reset": "full", "snapshot_restore": true,
        });
    }
    let manifest: Manifest = serde_json::from_value(manifest).unwrap();
    (manifest.device_id.clone(), Arc::new(manifest))
}

pub fn binding(capability: &str, resource: &str, verb: &str) -> Value {
    let schema = json!({"type": "object", "title": resource});
    json!({"capability_id": capability, "resource": resource, "verb": verb, "input_schema": schema})
}

impl Lab {
    pub fn new() -> Arc<Self> {
        let configure = binding("cap.device.configure.v1", "main", "write");
        let doses = ["main", "aux"].map(|resource| binding(DOSE, resource, "invoke"));
        let devices = [
            device(
                PSU,
                "simulated",
                "R1",
                json!([configure, binding(HALT, "main", "invoke")]),
            ),
            device(
                METER,
                "simulated",
                "R0",
                json!([binding(MEASURE, "main", "read")]),
            ),
            device(PUMP, "simulated", "R2", json!(doses)),
        ];
        let mut authority = rcgen::CertificateParams::default();
        authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        let key = rcgen::KeyPair::generate().unwrap();
        let (endpoint_id, now) = (EndpointId::literal("mhs://demo"), Timestamp::now());
        Arc::new(Self {
            ca_pem: authority.self_signed(&key).unwrap().pem(),
            genesis: Genesis::of_facility(endpoint_id.clone(), now),
            endpoint_id,
            state: watch::Sender::new(State {
                now,
                devices: devices.into(),
                ..State::default()
            }),
        })
    }

    pub fn arrange(&self, change: impl FnOnce(&mut State)) {
        self.state.send_modify(change);
    }

    pub async fn until(&self, condition: impl FnMut(&State) -> bool) {
        self.state.subscribe().wait_for(condition).await.unwrap();
    }

    /// What the benches were asked since the last look, but for their safety status.
    pub fn take_asked(&self) -> Vec<(String, BenchCall)> {
        let mut asked = Vec::new();
        self.arrange(|state| asked = std::mem::take(&mut state.asked));
        asked.retain(|(_, call)| !matches!(call, BenchCall::SafetyStatus { .. }));
        asked
    }

    pub fn take_stops(&self) -> Vec<(String, StopOrder)> {
        let mut stops = Vec::new();
        self.arrange(|state| stops = std::mem::take(&mut state.stops));
        stops
    }

    pub fn add_to_record(&self, reason: &str) {
        let order = StopOrder {
            id: fabric_schemas::StopId::generate(),
            command_id: fabric_schemas::CommandId::generate(),
            principal: Principal::new("operator", PrincipalKind::Operator),
            session_id: SessionId::transient(),
            labels: Default::default(),
            reason: reason.to_owned(),
            ordered_at: self.now(),
            only: None,
        };
        let control = self.endpoint_id.control_device();
        let act = order.act(self.endpoint_id.clone(), control, Mode::Simulated);
        let mut receipt = Receipt::begin(ReceiptId::generate(), act, self.now());
        receipt.status = Status::Completed;
        self.arrange(|state| state.record.push(receipt));
    }

    async fn take_events(&self, bench: &str, deadline: Instant) -> Result<BenchReply, MhsError> {
        let has_news = |state: &State| {
            state.down.contains(&bench) || state.batches.get(bench).is_some_and(|q| !q.is_empty())
        };
        let _ = timeout_at(deadline, self.until(has_news)).await;
        self.reachable(bench)?;
        let mut batch = None;
        self.arrange(|state| batch = state.batches.get_mut(bench).and_then(VecDeque::pop_front));
        Ok(batch.unwrap_or_default().into())
    }

    fn reachable(&self, bench: &str) -> Result<(), MhsError> {
        match self.state.borrow().down.contains(&bench) {
            true => Err(MhsError::new(Code::DeviceOffline, "the bench is down")),
            false => Ok(()),
        }
    }

    fn answer(&self, bench: &Name, call: BenchCall) -> BenchReply {
        let state = self.state.borrow();
        let (hash, devices) = (
            Digest::of_bytes(bench.as_str().as_bytes()),
            state.devices.keys(),
        );
        let own = devices.filter(|id| id.bench().as_ref() == Some(bench));
        match call {
            BenchCall::Read { revision, .. } => {
                let reading = json!({
                    "revision": revision.unwrap_or(7), "state": {"level": 1.5, "on": true},
                    "state_hash": hash, "sampled_at": state.now, "x-fabric": {"readings": {}},
                });
                BenchReply::Reading(fabric_schemas::json::to_raw(&reading).into())
            }
            BenchCall::SafetyStatus { device_ids, .. } => BenchReply::Statuses(
                device_ids
                    .iter()
                    .map(|id| typed(status(&state, id)))
                    .collect(),
            ),
            BenchCall::ListOperations { .. } => {
                BenchReply::Operations(own.map(|id| typed(operation(&state, bench, id))).collect())
            }
            BenchCall::GetOperation { .. } if state.shows_operations => {
                json::to_raw(&operation(&state, bench, &DeviceId::literal(PUMP))).into()
            }
            BenchCall::Command(_) if state.replay.is_some() => json::to_raw(&state.replay).into(),
            BenchCall::ListUnsettled => BenchReply::Receipts(
                own.map(|id| json::to_raw(&json!({"device_id": id})))
                    .collect(),
            ),
            BenchCall::SessionClosed { .. } => BenchReply::SessionTally(SessionTally {
                commands: 2,
                receipts_head: Some(hash),
                ..SessionTally::default()
            }),
            BenchCall::Unwatch { .. } => BenchReply::WatchTally(WatchTally {
                delivered: 3,
                dropped: 1,
            }),
            BenchCall::SessionRenewed { .. } | BenchCall::Watch(_) => BenchReply::Done(()),
            BenchCall::Artifact { offset, .. } => {
                let rest = &state.artifact[offset as usize..];
                BenchReply::Artifact(ArtifactChunk {
                    media_type: "image/png".to_owned(),
                    size_bytes: state.artifact.len() as u64,
                    data: rest[..rest.len().min(ARTIFACT_CHUNK_BYTES)].to_vec().into(),
                })
            }
            _ => receipt().into(),
        }
    }
}

fn typed<T: serde::de::DeserializeOwned>(document: Value) -> T {
    serde_json::from_value(document).unwrap()
}

fn receipt() -> RawJson {
    let rest = json!({
        "receipt_id": ReceiptId::generate(), "command_id": fabric_schemas::CommandId::generate(),
        "session_id": SessionId::transient(), "endpoint_id": "mhs://demo", "device_id": PSU,
        "capability_id": HALT, "input_digest": Digest::of_bytes(b"{}"), "mode": "simulated",
        "accepted_at": Timestamp::default(),
    });
    RawValue::from_string(rest.to_string().replacen('{', RECEIPT, 1)).unwrap()
}

fn status(state: &State, id: &DeviceId) -> Value {
    let engaged = state
        .stops
        .iter()
        .any(|(of, _)| of == ALL || of == id.as_str());
    json!({
        "device_id": id, "mode": "simulated", "risk_class": "R1", "armed": true,
        "output": state.output,
        "estop": {
            "engaged": engaged, "latching": true, "kind": "software", "latency_ms": 1000,
            "confirmed": false, "persisted": true, "restored": false, "terminated": false,
        },
        "interlocks": [{"id": "lid", "state": "closed", "description": "", "source": "hardware"}],
        "permits": [], "safe_state": {"description": "Off."}, "cumulative": [], "unsettled": [],
    })
}

fn operation(state: &State, bench: &Name, id: &DeviceId) -> Value {
    json!({
        "operation_id": fabric_schemas::OperationId::generate(bench),
        "command_id": fabric_schemas::CommandId::generate(),
        "device_id": id, "capability_id": DOSE, "progress": {}, "accepted_at": state.now,
        "state": if *id == PUMP { "running" } else { "completed" },
    })
}

#[async_trait]
impl Endpoint for Lab {
    fn endpoint_id(&self) -> &EndpointId {
        &self.endpoint_id
    }

    fn role(&self) -> Role {
        let during_hello = self.state.borrow().during_hello.clone();
        during_hello.inspect(|work| work());
        Role::Member(Name::literal("c1"))
    }

    fn ca_pem(&self) -> &str {
        &self.ca_pem
    }

    fn now(&self) -> Timestamp {
        self.state.borrow().now
    }

    fn authority(&self) -> Result<(), MhsError> {
        match self.state.borrow().cut_off {
            true => Err(MhsError::new(Code::Unavailable, "there is no quorum")),
            false => Ok(()),
        }
    }

    fn readiness(&self) -> Result<(), MhsError> {
        self.authority()
    }

    fn devices(&self) -> Arc<Directory> {
        Arc::new(self.state.borrow().devices.clone())
    }

    /// A token is its principal's name, then perhaps `+` and a scope.
    async fn authenticate(&self, token: &str) -> Result<Caller, MhsError> {
        let (token, scopes) = match token.split_once('+') {
            Some((name, scope)) => (name, Some(vec![scope.parse().unwrap()])),
            None => (token, None),
        };
        let (kind, device, ops) = match token {
            _ if self.state.borrow().revoked.contains(&token) => None,
            "operator" => Some((PrincipalKind::Operator, "*", &Verb::ALL[..])),
            "agent" => Some((PrincipalKind::Agent, "*", &Verb::ALL[..])),
            "viewer" => Some((PrincipalKind::Service, "*", &[Verb::Read][..])),
            "b2-only" => Some((PrincipalKind::Agent, "b2/*", &Verb::ALL[..])),
            "stranger" => Some((PrincipalKind::Agent, "*", &[][..])),
            _ => None,
        }
        .ok_or_else(|| MhsError::new(Code::Unauthenticated, "the token is not known"))?;
        let principal = Principal::new(token, kind);
        let mut grant = Grant::everywhere(&principal, ops);
        grant.device = device.to_owned();
        let mut caller =
            Caller::new(principal, [&grant], self.devices()).with_credential(Credential {
                scopes,
                ..Credential::default()
            });
        caller.quota = self.state.borrow().quota.clone();
        Ok(caller)
    }

    async fn session(&self, id: &SessionId) -> Result<Option<Arc<Session>>, MhsError> {
        if self.state.borrow().leaderless {
            std::future::pending::<()>().await;
        }
        Ok(self.state.borrow().sessions.get(id).cloned())
    }

    async fn change_session(&self, change: SessionChange) -> Result<Arc<Session>, MhsError> {
        self.authority()?;
        let mut outcome = None;
        self.arrange(|state| outcome = Some(state.sessions.apply(change, state.now)));
        Ok(outcome.unwrap()?.session)
    }

    async fn ask(
        &self,
        bench: &Name,
        call: BenchCall,
        _: Origin,
        by: Instant,
    ) -> Result<BenchReply, MhsError> {
        self.reachable(bench.as_str())?;
        self.arrange(|state| match &call {
            BenchCall::Stop { device_id, order } => {
                state.stops.push((device_id.to_string(), order.clone()));
            }
            call => state.asked.push((bench.to_string(), call.clone())),
        });
        if let BenchCall::TakeEvents { .. } = call {
            return self.take_events(bench.as_str(), by).await;
        }
        let moving = self.until(|state| !state.stalled.contains(&bench.as_str()));
        let late = |_| MhsError::new(Code::DeviceOffline, "the bench did not answer");
        timeout_at(by, moving).await.map_err(late)?;
        self.arrange(|state| state.answered += 1);
        Ok(self.answer(bench, call))
    }

    async fn stop_all(&self, order: StopOrder, _: Instant) -> Result<RawJson, MhsError> {
        self.arrange(|state| state.stops.push((ALL.to_owned(), order)));
        Ok(receipt())
    }

    async fn export(&self, query: ExportQuery) -> Result<Bundle, MhsError> {
        let state = self.state.borrow();
        let place = |id: ReceiptId| state.record.iter().position(|it| it.receipt_id == id);
        let first = query
            .since_receipt
            .and_then(place)
            .map_or(0, |place| place + 1);
        let end = state.record.len().min(first + query.limit);
        let (mut head, mut start, mut receipts) = (self.genesis.head(), None, Vec::new());
        for (place, receipt) in state.record[..end].iter().enumerate() {
            let (before, body) = (head, json::canonical(receipt));
            let link = head.append(&body);
            if place >= first {
                start.get_or_insert(before);
                receipts.push(link.attach(&body).unwrap());
            }
        }
        let notes = PageNotes {
            more: end < state.record.len(),
            ..PageNotes::default()
        };
        let start = start.unwrap_or(head);
        Ok(Bundle::page(
            &self.genesis,
            start,
            receipts,
            head.digest,
            notes,
            state.now,
        ))
    }

    /// No operator ever answers here.
    async fn request_permit(
        &self,
        _: &Caller,
        _: PermitRequest,
        _: Duration,
    ) -> Result<IssuedPermit, MhsError> {
        Err(MhsError::new(
            Code::ApprovalRequired,
            "an operator must approve it",
        ))
    }

    fn permits(&self, _: &Principal) -> Vec<Permit> {
        Vec::new()
    }

    fn note(&self, _: &Principal, event: AuditEvent) {
        self.arrange(|state| state.audit_events.push(event));
    }

    async fn status(&self, _: &Caller) -> ClusterStatus {
        ClusterStatus {
            leader: Some(Name::literal("c1")),
            ..ClusterStatus::default()
        }
    }

    async fn administer(&self, request: AdminRequest<'_>) -> Result<RawJson, MhsError> {
        Err(method_not_found(request.method.name()))
    }
}
