//! A device of another OpenMHS endpoint, under this bench's envelope and in its record.
//!
//! Its manifest is pinned in a file, so that the bench starts without it, and so that the
//! other endpoint cannot change what is enforced here.

mod latch;
mod remote;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use fabric_envelope::contract::Checked;
use fabric_envelope::foreign::read_manifest;
use fabric_facade::methods::MethodId;
use fabric_schemas::manifest::{
    Binding, Description, EstopKind, InterlockReading, InterlockState, Manifest, Mode, Quality,
    RiskClass,
};
use fabric_schemas::owner::INTERRUPTED;
use fabric_schemas::receipt::{Progress, Status, input_digest};
use fabric_schemas::{CapabilityId, Code, CommandId, DeviceId, Object, ResourceId, json};
use fabric_source::{Mistake, Source};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use self::latch::Latch;
pub use self::remote::Remote;
use crate::latest::Latest;
use crate::turns::Turns;
use crate::{Driver, DriverError, Execution, Output, Sample};

/// What the round trip to the other endpoint adds to the device's own stop latency.
const STOP_MARGIN_MS: u64 = 1000;
/// If the bench dies, the other endpoint ends its work after this long.
const SESSION_TTL: Duration = Duration::from_secs(30);
/// The time allowed to a command that declares no `max_duration_ms`.
const SHORT_COMMAND_MS: u64 = 10_000;
const MAX_DEADLINE_MS: u64 = 120_000;
const POLL: Duration = Duration::from_millis(100);
/// The pause after a poll that failed.
const POLL_AGAIN: Duration = Duration::from_secs(1);

pub struct Bridge {
    remote: Arc<Remote>,
    device_id: DeviceId,
    pinned: Description,
    description: Description,
    session: tokio::sync::Mutex<Option<Session>>,
    /// Read-locked by each command while it is under way.
    acting: tokio::sync::RwLock<()>,
    /// Commands that were sent and may yet arrive.
    commands_in_flight: AtomicUsize,
    /// The state of the remote latch. A stop takes it even from a release that is under way.
    latch: Turns<Latch>,
    /// This bench has stopped the device since the other endpoint last took a command. The bench
    /// has then told the output's owner itself, so that endpoint's report of the same cut is not
    /// passed on.
    is_cut_here: AtomicBool,
    /// The output in the other endpoint's last receipt.
    outputs: Latest<Object>,
}

struct Session {
    id: Value,
    /// The task that sends heartbeats. It finishes when the session has ended.
    renewing: AbortOnDropHandle<()>,
}

/// The members of another endpoint's receipt that the bridge reads.
#[derive(Deserialize)]
struct Receipt {
    status: Status,
    operation_id: Option<String>,
    #[serde(default)]
    output: Value,
    progress: Option<Progress>,
    seed: Option<u64>,
    #[serde(default)]
    error: Value,
}

/// The device's manifest as a file to pin: without its state.
pub async fn pin(remote: &Remote, device_id: &DeviceId) -> Result<Manifest, DriverError> {
    let params = json!({"device_id": device_id, "include_state": false});
    let served = remote.ask(MethodId::GetDevice, params).await?;
    read_manifest(served).map_err(|error| {
        let error = remote.redact(&error);
        DriverError::Unreachable(format!(
            "the other endpoint's manifest cannot be read: {error}"
        ))
    })
}

impl Bridge {
    pub fn new(pinned: &Source, remote: Remote) -> Result<Self, Mistake> {
        let manifest = read_manifest(pinned.parse_json()?).map_err(|why| pinned.mistake(why))?;
        let mut description = manifest.description.clone();
        if description.mode == Mode::Replay {
            return Err(pinned.mistake("a replay cannot be bridged; replay its evidence here"));
        }
        // The other endpoint's stop runs these itself, so the bench repeats them only where it
        // may not serve the device without them.
        if !needs_safe_state_actions(&description) {
            description.safety.safe_state.achieved_by.clear();
        }
        // The bench has a latch of its own.
        description.safety.estop.latching = true;
        description.safety.estop.native = Some("mhs.safety.estop at the other endpoint".into());
        let latency_ms = &mut description.safety.estop.latency_ms;
        *latency_ms = latency_ms.saturating_add(STOP_MARGIN_MS);
        description
            .fidelity
            .iter_mut()
            .for_each(|it| it.snapshot_restore = false);
        Ok(Self {
            remote: Arc::new(remote),
            device_id: manifest.device_id,
            pinned: manifest.description,
            description,
            session: tokio::sync::Mutex::default(),
            acting: tokio::sync::RwLock::default(),
            commands_in_flight: AtomicUsize::default(),
            latch: Turns::new(Latch::default()),
            is_cut_here: AtomicBool::default(),
            outputs: Latest::default(),
        })
    }

    /// Its id at the other endpoint.
    pub fn device_id(&self) -> &DeviceId {
        &self.device_id
    }

    /// The params of a call in a live session, to which `own` are added.
    async fn in_session(&self, mut own: Value) -> Result<Value, DriverError> {
        let mut session = self.session.lock().await;
        own["session_id"] = match session.as_ref().filter(|it| !it.renewing.is_finished()) {
            Some(live) => live.id.clone(),
            None => session.insert(self.open().await?).id.clone(),
        };
        own["device_id"] = self.device_id.as_str().into();
        Ok(own)
    }

    async fn open(&self) -> Result<Session, DriverError> {
        let mut served = pin(&self.remote, &self.device_id).await?.description;
        // A manifest that was pinned before endpoints declared safe values is still that device's.
        if self.pinned.fabric.safe_values.is_empty() {
            served.fabric.safe_values.clear();
            served.fabric.stays_on.clear();
        }
        if served != self.pinned {
            let message = "the other endpoint's device is no longer as it was pinned; \
                           run `labfabric bridge` again, review the change, and reload";
            return Err(DriverError::Unreachable(message.into()));
        }
        let params = json!({
            "principal": {"id": "service:labfabric", "kind": "service"},
            "device_ids": [self.device_id],
            "capabilities": [],
            "mode": self.pinned.mode,
            "ttl_s": SESSION_TTL.as_secs(),
        });
        let id = self.remote.ask(MethodId::OpenSession, params).await?["session_id"].take();
        let (remote, params) = (self.remote.clone(), json!({"session_id": id}));
        // The device's watchdog is kept here, against the real caller.
        let every_ms = self
            .pinned
            .watchdog_ms
            .map_or(1000, |ms| (ms / 3).clamp(10, 1000));
        let every = Duration::from_millis(every_ms);
        let renewing = tokio::spawn(async move {
            let beat =
                || remote.ask_until_answered(MethodId::Heartbeat, &params, every, SESSION_TTL);
            while beat().await.is_ok() {
                sleep(every).await;
            }
        });
        Ok(Session {
            id,
            renewing: AbortOnDropHandle::new(renewing),
        })
    }

    async fn status(&self) -> Result<Value, DriverError> {
        self.remote
            .ask(
                MethodId::GetSafetyStatus,
                json!({"device_id": self.device_id}),
            )
            .await
    }

    /// The method and params that carry `command` there.
    async fn request(&self, command: &Checked) -> Result<(MethodId, Value), DriverError> {
        let (id, resource, input) = (command.capability_id(), command.resource(), command.input());
        let call = json!({"capability_id": id, "resource": resource, "input": input});
        let (method, own) = match *id == CapabilityId::CONFIGURE {
            true => (
                MethodId::WriteResource,
                json!({"resource_id": resource, "patch": input}),
            ),
            false => (MethodId::SendCommand, call.clone()),
        };
        let mut params = self.in_session(own).await?;
        let mut bindings = self.description.capabilities.iter();
        let binding = bindings.find(|it| it.capability_id == *id && it.resource == *resource);
        if let Some(ms) = binding.and_then(deadline_ms) {
            params["deadline_ms"] = ms.into();
        }
        if binding.is_some_and(|it| it.requires_permit) {
            let mut permit = self.in_session(call).await?;
            permit["input_digest"] = json!(input_digest(id, Some(resource), input));
            params["permit_id"] =
                self.remote.ask(MethodId::RequestPermit, permit).await?["permit_id"].take();
        }
        params["command_id"] = json!(CommandId::generate());
        Ok((method, params))
    }

    async fn follow(
        &self,
        command: &Checked,
        (method, params): (MethodId, Value),
        execution: &Execution,
    ) -> Result<Output, DriverError> {
        let mut asked = json!({"session_id": params["session_id"]});
        let mut answer = self.remote.act(method, params).await?;
        let is_interrupted = |it: &Value| it["error"]["details"]["reason"] == INTERRUPTED;
        if answer["status"] != "rejected" {
            self.is_cut_here.store(false, Ordering::Relaxed);
        } else if is_interrupted(&answer) && self.is_cut_here.load(Ordering::Relaxed) {
            // It was rejected, so this is not a second actuation.
            let (method, params) = self.request(command).await?;
            asked["session_id"] = params["session_id"].clone();
            if execution.is_cancelled() {
                return Err(DriverError::Cancelled);
            }
            self.is_cut_here.store(false, Ordering::Relaxed);
            answer = self.remote.act(method, params).await?;
        }
        loop {
            let receipt = read_receipt(&answer, &self.remote)?;
            if !receipt.status.is_in_progress() {
                let output = receipt.output.as_object().cloned();
                self.outputs.remember(command, output.unwrap_or_default());
                return receipt.outcome(&self.remote);
            }
            receipt
                .progress
                .into_iter()
                .for_each(|progress| execution.report(progress));
            sleep(POLL).await;
            if let Some(id) = receipt.operation_id {
                asked["operation_id"] = id.into();
            }
            let polled = (self.remote).ask_until_answered(
                MethodId::GetOperation,
                &asked,
                POLL_AGAIN,
                SESSION_TTL,
            );
            answer = (polled.await).map_err(|error| DriverError::Unknown(error.to_string()))?;
        }
    }
}

/// Whether it is hazardous hardware with no physical stop (SAFE-045).
fn needs_safe_state_actions(device: &Description) -> bool {
    let estop = &device.safety.estop;
    let has_physical_stop = estop.kind != EstopKind::Software && estop.physical_ref.is_some();
    device.mode.is_physical() && device.safety.risk_class >= RiskClass::R2 && !has_physical_stop
}

/// The deadline of a short command, after which its outcome is unknown. None for a long one, which
/// is followed by its operation id.
fn deadline_ms(binding: &Binding) -> Option<u64> {
    let readbacks = binding.guards.readback.values();
    let readback_ms = readbacks.map(|it| it.settle_ms + it.timeout_ms).max();
    let own_ms = binding
        .constraints
        .max_duration_ms
        .unwrap_or(SHORT_COMMAND_MS);
    let is_short = binding.constraints.long_running != Some(true);
    is_short.then(|| (own_ms + readback_ms.unwrap_or(0)).min(MAX_DEADLINE_MS))
}

fn read_receipt(answer: &Value, remote: &Remote) -> Result<Receipt, DriverError> {
    Receipt::deserialize(answer).map_err(|error| {
        let error = remote.redact(&error.to_string());
        DriverError::Unknown(format!(
            "the other endpoint's receipt cannot be read: {error}"
        ))
    })
}

impl Receipt {
    fn outcome(self, remote: &Remote) -> Result<Output, DriverError> {
        let said = |key: &str| {
            json::abridge(
                &remote.redact(self.error[key].as_str().unwrap_or_default()),
                300,
            )
        };
        let (code, status) = (said("mhs_code"), self.status);
        let words = format!(
            "the other endpoint's receipt is `{status}`: {code} {}",
            said("message")
        );
        Err(match status {
            Status::Completed => {
                return Ok(Output {
                    seed: self.seed,
                    ..self.output.into()
                });
            }
            Status::Rejected if code == Code::DeviceBusy.as_str() => DriverError::Busy(words),
            Status::Rejected if code == Code::InputInvalid.as_str() => DriverError::Invalid(words),
            Status::Rejected => DriverError::Unreachable(words),
            Status::Failed => DriverError::Failed(Code::DeviceFailed, words),
            Status::Cancelled => DriverError::Cancelled,
            _ => DriverError::Unknown(words),
        })
    }
}

#[async_trait]
impl Driver for Bridge {
    fn description(&self) -> &Description {
        &self.description
    }

    async fn read(&self, resource: &ResourceId) -> Result<Sample, DriverError> {
        let params = self.in_session(json!({"resource_id": resource})).await?;
        let reading = self.remote.ask(MethodId::ReadResource, params).await?;
        let stateless =
            || DriverError::Failed(Code::StateInvalid, "the reading has no state".into());
        let state = reading["state"].as_object().ok_or_else(stateless)?.clone();
        let not_good = state.iter().filter_map(|(field, value)| {
            let told = Quality::deserialize(&reading["x-fabric"]["readings"][field]["quality"]);
            let quality = if value.is_null() {
                Quality::Bad
            } else {
                told.ok()?
            };
            (quality != Quality::Good).then(|| (field.clone(), quality))
        });
        Ok(Sample {
            quality: not_good.collect(),
            ..state.clone().into()
        })
    }

    async fn execute(
        &self,
        command: &Checked,
        execution: &Execution,
    ) -> Result<Output, DriverError> {
        self.outputs.forget(command.resource());
        let ready = async {
            self.finish_release().await;
            (self.acting.read().await, self.request(command).await)
        };
        let (_acting, request) = tokio::select! {
            biased;
            () = execution.cancelled() => return Err(DriverError::Cancelled),
            ready = ready => ready,
        };
        let request = request?;
        // The stop that follows latches the other endpoint, which then refuses what is on its way.
        self.commands_in_flight.fetch_add(1, Ordering::Relaxed);
        let following = self.follow(command, request, execution);
        tokio::pin!(following);
        let outcome = tokio::select! {
            outcome = &mut following => outcome,
            () = execution.cancelled() => {
                let time_limit = Duration::from_millis(self.description.safety.estop.latency_ms);
                let unheard = "the command was interrupted, and the other endpoint has not said how it ended";
                let outcome = timeout(time_limit, following).await;
                outcome.unwrap_or(Err(DriverError::Unknown(unheard.into())))
            }
        };
        let is_accounted_for = !matches!(outcome, Err(DriverError::Unknown(_)));
        self.commands_in_flight
            .fetch_sub(is_accounted_for.into(), Ordering::Relaxed);
        outcome
    }

    async fn stop(&self) -> Result<(), DriverError> {
        self.is_cut_here.store(true, Ordering::Relaxed);
        self.engage_latch().await
    }

    async fn release(&self) -> Result<(), DriverError> {
        self.release_latch().await
    }

    async fn outputs_so_far(&self, command: &Checked) -> Object {
        self.outputs.recall(command).unwrap_or_default()
    }

    async fn interlocks(&self) -> BTreeMap<String, InterlockState> {
        let status = self.status().await.unwrap_or_default();
        let readings = Vec::<InterlockReading>::deserialize(&status["interlocks"]);
        readings
            .into_iter()
            .flatten()
            .map(|it| (it.id, it.state))
            .collect()
    }

    fn is_quarantined(&self) -> bool {
        self.remote.is_quarantined()
    }
}
