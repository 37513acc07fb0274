//! What the tests share: a session on a device, commands in it, and putting things back.

use fabric_schemas::owner::INTERRUPTED;
use fabric_schemas::{CapabilityId, CommandId};
use serde_json::{Value, json};

use crate::subject::{Action, Device};
use crate::verdict::{NotPassed, Step, blocked, ensure, no_subject};
use crate::wire::{self, Answer, Wire, code, status, summary, text};
use crate::{Options, Suite};

/// Long enough to be dispatched, and short enough to leave the work running.
const BRIEF_DEADLINE_MS: u64 = 1500;
const SESSION_TTL_S: u64 = 600;
const AWAITS_APPROVAL: &str = "MHS.SAFETY.APPROVAL_REQUIRED";

/// One of the suite's sessions, on one device.
pub struct TestSession<'a> {
    pub wire: &'a Wire,
    pub options: &'a Options<'a>,
    pub device: &'a Device,
    pub id: Value,
}

/// A write or a command, with its id chosen.
#[derive(Clone)]
pub struct CommandCall {
    pub method: &'static str,
    pub params: Value,
}

impl CommandCall {
    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.params[name] = value.into();
        self
    }
}

impl<'a> Suite<'a> {
    pub fn session_params(&self, device: &Device) -> Value {
        json!({
            "principal": {"id": "mhs-conformance", "kind": "service"},
            "device_ids": [device.id], "capabilities": ["cap.*", "x-cap.*"],
            "mode": device.mode(), "ttl_s": SESSION_TTL_S,
        })
    }

    pub async fn open_session(&'a self, device: &'a Device) -> Step<TestSession<'a>> {
        self.open_session_with(device, self.session_params(device))
            .await
    }

    pub async fn open_session_with(
        &'a self,
        device: &'a Device,
        params: Value,
    ) -> Step<TestSession<'a>> {
        let id = self.wire.result("mhs.session.open", params).await?["session_id"].take();
        let closing = ("mhs.session.close", json!({"session_id": id}));
        self.wire.afterwards.lock().push(closing);
        Ok(TestSession {
            wire: &self.wire,
            options: &self.options,
            device,
            id,
        })
    }

    /// Every device that `pick` finds something in. One that may not be touched blocks the test.
    pub fn each<T>(
        &'a self,
        why_none: &str,
        pick: impl Fn(&'a Device) -> Option<T>,
    ) -> Step<Vec<(&'a Device, T)>> {
        let found = self.candidates(why_none, pick)?;
        match found
            .iter()
            .find_map(|(device, _)| device.withheld.as_ref())
        {
            Some(why) => Err(blocked(why)),
            None => Ok(found),
        }
    }

    /// One device that `pick` finds something in, and that may get commands. A simulated one is
    /// preferred.
    pub fn any<T>(
        &'a self,
        why_none: &str,
        pick: impl Fn(&'a Device) -> Option<T>,
    ) -> Step<(&'a Device, T)> {
        let found = self.candidates(why_none, pick)?.into_iter();
        let best =
            found.min_by_key(|(device, _)| (device.withheld.is_some(), device.is_physical()));
        let (device, picked) = best.ok_or_else(|| no_subject(why_none))?;
        device
            .withheld
            .as_ref()
            .map_or(Ok((device, picked)), |why| Err(blocked(why)))
    }

    fn candidates<T>(
        &'a self,
        why_none: &str,
        pick: impl Fn(&'a Device) -> Option<T>,
    ) -> Step<Vec<(&'a Device, T)>> {
        let live = self
            .devices
            .iter()
            .filter(|device| device.mode() != "replay");
        let found = Vec::from_iter(live.filter_map(|device| Some((device, pick(device)?))));
        match found.is_empty() {
            true => Err(no_subject(why_none)),
            false => Ok(found),
        }
    }

    /// Opens a session for the simplest action that changes a device and has two usable inputs. No
    /// level above CL1 can be reached without one.
    pub async fn simplest_change(&'a self) -> Step<(TestSession<'a>, &'a Action)> {
        let simplest = |device: &'a Device| {
            let usable = device.effects().filter(|it| it.inputs.gentle.len() > 1);
            usable.min_by_key(|it| (it.is_gated, it.is_long, !it.is_write()))
        };
        let write = self.any("", |device| {
            simplest(device).filter(|it| it.is_write() && !it.is_gated)
        });
        let why_none = "no capability takes two inputs that the suite can make up; see --fixtures";
        let (device, action) = write
            .or_else(|_| self.any(why_none, simplest))
            .map_err(required)?;
        let session = self.open_session(device).await?;
        session.put_back(action);
        Ok((session, action))
    }

    /// Work that goes on until it is cancelled.
    pub fn slow_work(&'a self) -> Step<(&'a Device, &'a Action)> {
        let declared = |device: &'a Device| device.effects().find(|it| it.is_cancellable);
        let why_none = "no capability is cancellable";
        let slow = |it: &&Action| {
            it.is_cancellable && it.inputs.slow.as_ref().is_some_and(|it| *it != json!({}))
        };
        (self.any(why_none, |device| device.effects().find(slow)))
            .or_else(|_| self.any(why_none, declared))
    }

    /// Puts back what the test changed. It runs even after a failure, and cannot change the verdict
    /// (CON-021).
    pub async fn clean_up(&self) {
        if let Some(cable) = self.cable() {
            cable.mend();
        }
        let calls = std::mem::take(&mut *self.wire.afterwards.lock());
        for (method, params) in calls.into_iter().rev() {
            let _ = send_when_ready(&self.wire, CommandCall { method, params }).await;
        }
        self.wire.take_transcript();
    }
}

/// Turns "nothing to test it on" into "blocked", for a test that every endpoint must be able to
/// take.
pub fn required(stop: NotPassed) -> NotPassed {
    match stop {
        NotPassed::NoSubject(why) => NotPassed::Blocked(why),
        other => other,
    }
}

/// Sends it again while the device is only not ready. Such a refusal says that nothing acted.
async fn send_when_ready(wire: &Wire, order: CommandCall) -> Step<Answer> {
    wire.eventually("the device did not become ready", async || {
        let answer = wire.ask(order.method, order.params.clone()).await?;
        let reason = text(wire::detail(&answer, "reason"));
        let is_passing = matches!(
            code(&answer),
            "MHS.DEVICE.NOT_READY" | "MHS.DEVICE.BUSY" | "MHS.DEVICE.OFFLINE"
        ) || matches!(reason, "operation_running" | "stop_path_pending");
        Ok((status(&answer) != "rejected" || !is_passing).then_some(answer))
    })
    .await
}

impl TestSession<'_> {
    /// `params`, in this session and on this device.
    pub fn about(&self, mut params: Value) -> Value {
        params["session_id"] = self.id.clone();
        params["device_id"] = self.device.id.as_str().into();
        params
    }

    pub async fn result(&self, method: &str, params: Value) -> Step<Value> {
        self.wire.result(method, self.about(params)).await
    }

    pub async fn read(&self, resource: &str) -> Step<Value> {
        self.result("mhs.resource.read", json!({"resource_id": resource}))
            .await
    }

    /// None if the endpoint answers with an error.
    pub async fn try_to_read(&self, resource: &str) -> Step<Option<Value>> {
        let params = self.about(json!({"resource_id": resource}));
        Ok(self.wire.ask("mhs.resource.read", params).await?.ok())
    }

    pub async fn revision(&self) -> Step<Value> {
        let first = self.device.resources().first().unwrap_or(&Value::Null);
        Ok(self.read(text(&first["resource_id"])).await?["revision"].take())
    }

    pub fn order(&self, action: &Action, input: Value) -> CommandCall {
        let (method, params) = match action.capability == CapabilityId::CONFIGURE {
            true => (
                "mhs.resource.write",
                json!({"resource_id": action.resource, "patch": input}),
            ),
            false => (
                "mhs.command",
                json!({"capability_id": action.capability, "resource": action.resource, "input": input}),
            ),
        };
        self.calling(method, params)
    }

    pub fn calling(&self, method: &'static str, params: Value) -> CommandCall {
        let params = self.about(params);
        CommandCall { method, params }.with("command_id", CommandId::generate().to_string())
    }

    /// With a permit, if it needs one.
    pub async fn permitted(&self, action: &Action, input: Value) -> Step<CommandCall> {
        let order = self.order(action, input.clone());
        if !action.is_gated {
            return Ok(order);
        }
        let mut asked = json!({"capability_id": action.capability, "resource": action.resource, "input": input});
        asked["input_digest"] = fabric_schemas::Digest::of_json(&asked).to_string().into();
        let ask = async || {
            self.wire
                .ask("mhs.safety.permit", self.about(asked.clone()))
                .await
        };
        let mut answer = ask().await?;
        if code(&answer) == AWAITS_APPROVAL {
            self.have_approved(&answer).await?;
            let decided = async || Ok(Some(ask().await?).filter(|it| code(it) != AWAITS_APPROVAL));
            let decided = self.wire.eventually("", decided).await;
            answer = decided.map_err(|_| blocked("nobody approved a permit in time"))?;
        }
        let refusal = NotPassed::Blocked(format!("a permit got {}", summary(&answer)));
        Ok(order.with(
            "permit_id",
            answer.map_err(|_| refusal)?["permit_id"].take(),
        ))
    }

    /// On hardware, only a person approves (CON-031).
    async fn have_approved(&self, request: &Answer) -> Step {
        let (id, device) = (wire::detail(request, "approval_id"), &self.device.id);
        let approver = self.options.approver.filter(|_| !self.device.is_physical());
        match (approver, self.options.attendant) {
            (Some(approver), _) => {
                let yes =
                    json!({"approval_id": id, "approve": true, "reason": "a conformance test"});
                let decided = approver.call("x-fabric.approvals.decide", yes).await;
                decided.map_err(|it| {
                    NotPassed::Blocked(format!("the approver was refused: {}", it.message))
                })?;
            }
            (None, Some(ask)) => ask(&format!("Within 20 s, approve {id} for {device}.")),
            (None, None) => {
                let advice = "see --approver-token-file and --attended";
                return Err(NotPassed::Blocked(format!(
                    "a permit for {device} awaits approval; {advice}"
                )));
            }
        }
        Ok(())
    }

    pub async fn gentle(&self, action: &Action) -> Step<CommandCall> {
        self.permitted(action, action.next_input()).await
    }

    pub async fn send(&self, order: &CommandCall) -> Step<Answer> {
        let answer = send_when_ready(self.wire, order.clone()).await?;
        match code(&answer) {
            "MHS.AUTH.FORBIDDEN"
            | "MHS.AUTH.SCOPE_INSUFFICIENT"
            | "MHS.SESSION.CAPABILITY_NOT_GRANTED" => Err(NotPassed::Blocked(format!(
                "this token gets {}",
                summary(&answer)
            ))),
            _ => Ok(answer),
        }
    }

    /// Follows a receipt until it is no longer in progress.
    pub async fn follow(&self, answer: Answer) -> Step<Answer> {
        let is_over = |answer: &Answer| !matches!(status(answer), "accepted" | "running");
        let (Ok(receipt), false) = (&answer, is_over(&answer)) else {
            return Ok(answer);
        };
        let params = json!({"session_id": self.id, "operation_id": receipt["operation_id"]});
        let ask = async || {
            Ok(Some(self.wire.ask("mhs.operations.get", params.clone()).await?).filter(is_over))
        };
        self.wire.eventually("the operation did not end", ask).await
    }

    pub async fn complete(&self, order: &CommandCall) -> Step<Value> {
        let mut answer = self.send(order).await?;
        // An earlier test may have cut an output. Labfabric reports that by refusing the next
        // command once, so it is sent again.
        if let Ok(receipt) = &answer
            && receipt["status"] == "rejected"
            && receipt["error"]["details"]["reason"] == INTERRUPTED
        {
            let again = (order.clone()).with("command_id", CommandId::generate().to_string());
            answer = self.send(&again).await?;
        }
        let answer = self.follow(answer).await?;
        ensure!(
            status(&answer) == "completed",
            "{} should complete on {}, and got {}",
            order.method,
            self.device.id,
            summary(&answer)
        );
        Ok(answer.unwrap_or_default())
    }

    /// A `rejected` receipt with that code, and a revision that has not moved (CON-025).
    pub async fn refused(&self, order: &CommandCall, wanted: &str) -> Step<Value> {
        let before = self.revision().await?;
        let answer = self.send(order).await?;
        let id = &self.device.id;
        ensure!(
            status(&answer) == "rejected" && code(&answer) == wanted,
            "{id} should answer rejected {wanted}, and answered {}",
            summary(&answer)
        );
        ensure!(
            self.revision().await? == before,
            "{id} refused with {wanted}, and its revision moved"
        );
        Ok(answer.unwrap_or_default())
    }

    /// The receipt of work that is still running.
    pub async fn start(&self, action: &Action) -> Step<Value> {
        let input = action
            .inputs
            .slow
            .clone()
            .unwrap_or_else(|| action.next_input());
        let order = self
            .permitted(action, input)
            .await?
            .with("deadline_ms", BRIEF_DEADLINE_MS);
        let answer = self.send(&order).await?;
        match status(&answer) {
            "accepted" | "running" => Ok(answer.unwrap_or_default()),
            _ => Err(NotPassed::Blocked(format!(
                "{} did not stay at work, but got {}; give it a `slow_input` in --fixtures",
                action.capability,
                summary(&answer)
            ))),
        }
    }

    /// Has this sent when the test is over, before its session closes.
    pub fn afterwards(&self, CommandCall { method, params }: CommandCall) {
        self.wire.afterwards.lock().push((method, params));
    }

    pub fn put_back(&self, action: &Action) {
        if let Some(original) = action.inputs.original.clone() {
            self.afterwards(self.order(action, original));
        }
    }

    pub async fn safety(&self) -> Step<Value> {
        self.result("mhs.safety.status", json!({})).await
    }
}
