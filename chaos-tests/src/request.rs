//! What callers ask of the facility, and its form on the wire.

use std::fmt;

use fabric_access::session::MAX_TTL_S;
use fabric_drivers::faults::{FAULT_INJECT, Fault};
use fabric_plan::{PlanId, VERSION};
use fabric_schemas::{ApprovalId, CapabilityId, CommandId, LeaseId, PermitId};
use serde_json::{Value, json};

use crate::facility::Device;
use crate::plans::Plan;

/// A deadline that a healthy facility meets however busy its host is.
pub const PATIENT_MS: u64 = 8000;
/// A deadline at which the run of a plan is answered with its interim receipt.
pub(crate) const SUBMIT_ONLY_MS: u64 = 1;
pub(crate) const FLOW_UL_PER_S: f64 = 1000.0;

/// A dose's class and input.
pub(crate) fn dose(volume: f64, flow_rate: f64) -> (&'static str, Value) {
    let input = json!({"volume": volume, "flow_rate": flow_rate, "direction": "forward"});
    ("cap.actuation.pump.v1", input)
}

fn baking(oven: Device, soak_ms: u64) -> Value {
    let on = |name| json!({"name": name, "device": oven.to_string(), "write": {"enabled": true}});
    let steps = json!([on("heat"), {"name": "soak", "delay_ms": soak_ms}, on("go-on")]);
    json!({"version": VERSION, "name": "baking", "revision": "1", "step": steps})
}

/// A write of a voltage, or a dose.
#[derive(Clone, Debug)]
pub struct Command {
    pub device: Device,
    pub id: CommandId,
    /// Drawn at random to 15 digits, so it names the command in the instrument's log. Those that
    /// race for one permit share it.
    pub amount: f64,
    pub permit: Option<PermitId>,
    pub lease: Option<LeaseId>,
    pub deadline_ms: u64,
}

impl Command {
    pub fn new(device: Device, amount: f64) -> Self {
        Self::with_id(CommandId::generate(), device, amount)
    }

    pub fn with_id(id: CommandId, device: Device, amount: f64) -> Self {
        Self {
            device,
            id,
            amount,
            permit: None,
            lease: None,
            deadline_ms: PATIENT_MS,
        }
    }

    fn wire(&self) -> (&'static str, Value) {
        let (method, mut params) = if self.device.kind.is_pump() {
            let (class, dose) = dose(self.amount, FLOW_UL_PER_S);
            (
                "mhs.command",
                json!({"capability_id": class, "input": dose}),
            )
        } else {
            let write = json!({"resource_id": "output", "patch": {"voltage": self.amount}});
            ("mhs.resource.write", write)
        };
        params["command_id"] = json!(self.id);
        params["permit_id"] = json!(self.permit);
        params["lease"] = json!(self.lease);
        params["deadline_ms"] = self.deadline_ms.into();
        (method, params)
    }
}

#[derive(Clone, Debug)]
pub enum Request {
    Command(Command),
    /// Of one device, or of all that the endpoint serves.
    Stop(Option<Device>),
    Reset(Device, CommandId),
    Inject(Device, Fault, CommandId),
    ListUnknown(Device),
    Resolve(Device, CommandId, bool),
    /// For setting this voltage.
    Permit(Device, f64),
    ListApprovals,
    Decide(ApprovalId, bool),
    /// For this many seconds.
    Acquire(Device, u64),
    Release(LeaseId),
    Break(LeaseId),
    ListLeases,
    Plan(Plan),
    GetPlan(PlanId),
    /// About the dose at `place`: the plan sends it again, or goes on.
    DecidePlan {
        plan: PlanId,
        question: u32,
        place: usize,
        repeats: bool,
        /// It took effect only in part, so the plan can go on only without it.
        skips: bool,
    },
    /// A session for every device, which lasts for the whole run.
    OpenStanding,
    /// A session for an oven, for this many seconds.
    Open(Device, u64),
    Close {
        abandons: bool,
    },
    SwitchOn(Device, CommandId, Option<LeaseId>),
    /// A plan that switches an oven on, before and after a soak of this many milliseconds.
    Bake(Device, PlanId, u64),
    CancelPlan(PlanId),
    Safe(Device),
}

impl Request {
    pub fn needs_session(&self) -> bool {
        matches!(
            self,
            Self::Command(_)
                | Self::Reset(..)
                | Self::Inject(..)
                | Self::Permit(..)
                | Self::Acquire(..)
                | Self::Release(_)
                | Self::Plan(_)
                | Self::Safe(_)
        )
    }

    /// The method, and all its params but the session.
    pub fn wire(&self) -> (&'static str, Value) {
        let (method, mut params) = match self {
            Self::Command(command) => command.wire(),
            Self::Stop(_) => ("mhs.safety.estop", json!({"reason": "a fault run"})),
            Self::Reset(_, id) => ("mhs.safety.reset", json!({"command_id": id})),
            Self::Inject(_, fault, id) => {
                let input = json!({"fault": fault, "enabled": true});
                let params =
                    json!({"capability_id": FAULT_INJECT, "input": input, "command_id": id});
                ("mhs.command", params)
            }
            Self::ListUnknown(_) => ("x-fabric.commands.list", json!({})),
            Self::Resolve(_, id, applied) => (
                "x-fabric.commands.resolve",
                json!({"command_id": id, "applied": applied, "reason": "its log says so"}),
            ),
            Self::Permit(_, volts) => (
                "mhs.safety.permit",
                json!({"capability_id": CapabilityId::CONFIGURE, "input": {"voltage": volts}}),
            ),
            Self::ListApprovals => ("x-fabric.approvals.list", json!({})),
            Self::Decide(id, approve) => (
                "x-fabric.approvals.decide",
                json!({"approval_id": id, "approve": approve}),
            ),
            Self::Acquire(device, ttl_s) => (
                "x-fabric.leases.acquire",
                json!({"device_ids": [device.id()], "ttl_s": ttl_s}),
            ),
            Self::Release(lease) => ("x-fabric.leases.release", json!({"lease": lease})),
            Self::Break(lease) => (
                "x-fabric.leases.break",
                json!({"lease": lease, "reason": "another caller waits"}),
            ),
            Self::ListLeases => ("x-fabric.leases.list", json!({})),
            Self::Plan(plan) => (
                "mhs.composition.run",
                json!({"plan": plan.document(), "command_id": plan.id, "deadline_ms": SUBMIT_ONLY_MS}),
            ),
            Self::GetPlan(id) => ("x-fabric.plans.get", json!({"plan_id": id})),
            Self::DecidePlan {
                plan,
                question,
                repeats,
                skips,
                ..
            } => {
                let decision = match (repeats, skips) {
                    (true, _) => "retry",
                    (false, true) => "skip",
                    (false, false) => "continue",
                };
                let mut params =
                    json!({"plan_id": plan, "question": question, "decision": decision});
                params["reason"] = "its log says so".into();
                ("x-fabric.plans.decide", params)
            }
            Self::OpenStanding => ("mhs.session.open", json!({"ttl_s": MAX_TTL_S})),
            Self::Open(oven, ttl_s) => (
                "mhs.session.open",
                json!({"device_ids": [oven.id()], "ttl_s": ttl_s}),
            ),
            Self::Close { abandons } => {
                let abandon = abandons.then_some("its program has failed");
                (
                    "mhs.session.close",
                    json!({"x-fabric": {"abandon": abandon}}),
                )
            }
            Self::SwitchOn(_, id, lease) => (
                "mhs.resource.write",
                json!({"patch": {"enabled": true}, "resource_id": "output", "command_id": id, "lease": lease}),
            ),
            Self::Bake(oven, id, soak_ms) => (
                "mhs.composition.run",
                json!({"plan": baking(*oven, *soak_ms), "command_id": id, "deadline_ms": SUBMIT_ONLY_MS}),
            ),
            Self::CancelPlan(id) => ("x-fabric.plans.cancel", json!({"plan_id": id})),
            Self::Safe(_) => ("x-fabric.devices.safe", json!({})),
        };
        if let Some(device) = self.named_device() {
            params["device_id"] = device.id().into();
        }
        if matches!(
            self,
            Self::Reset(..) | Self::Inject(..) | Self::SwitchOn(..) | Self::Safe(_)
        ) {
            params["deadline_ms"] = PATIENT_MS.into();
        }
        (method, params)
    }

    pub(crate) fn named_device(&self) -> Option<Device> {
        match self {
            Self::Command(Command { device, .. })
            | Self::Stop(Some(device))
            | Self::Reset(device, _)
            | Self::Inject(device, ..)
            | Self::ListUnknown(device)
            | Self::Resolve(device, ..)
            | Self::SwitchOn(device, ..)
            | Self::Safe(device)
            | Self::Permit(device, _) => Some(*device),
            _ => None,
        }
    }

    /// What it is counted as.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Command(command) if command.device.kind.is_pump() => "dose",
            Self::Command(_) => "write",
            Self::Stop(Some(_)) => "stop of a device",
            Self::Stop(None) => "stop of all",
            Self::Reset(..) => "reset",
            Self::Resolve(..) => "resolve",
            Self::Permit(..) => "permit",
            Self::Decide(..) => "approval",
            Self::Acquire(..) => "lease",
            Self::Release(_) | Self::Break(_) => "end of a lease",
            Self::Plan(_) => "run of a plan, or its repeat",
            Self::DecidePlan { .. } => "decision in a plan",
            Self::SwitchOn(..) => "switch-on",
            Self::Safe(_) => "safe state",
            _ => "other",
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::Plan(Plan { id, doses, .. }) = self {
            write!(f, "plan {id}:")?;
            return (doses.iter()).try_for_each(|(device, amount)| write!(f, " {device} {amount}"));
        }
        let Self::Command(command) = self else {
            let (method, params) = self.wire();
            return write!(f, "{method} {params}");
        };
        let Command {
            device,
            id,
            amount,
            deadline_ms,
            ..
        } = command;
        write!(f, "{device} {amount} as {id} in {deadline_ms} ms")?;
        (command.permit.iter()).try_for_each(|permit| write!(f, " with {permit}"))?;
        (command.lease.iter()).try_for_each(|lease| write!(f, " under {lease}"))
    }
}
