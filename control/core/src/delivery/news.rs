//! Which receipts are news, in which words, and for whom.

use fabric_plan::PlanId;
use fabric_schemas::alarm::{AlarmChange, AlarmEvent, AlarmKind, AlarmStatus, Severity};
use fabric_schemas::display::word;
use fabric_schemas::glob::glob;
use fabric_schemas::notify::{Notification, Receiver, Topic};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{ApprovalId, DeviceId, Name, json};
use serde::Deserialize;

use crate::Context;
use crate::runner::PLAN_WAITING;
use crate::state::{APPROVAL_REQUESTED, Approval, PlanEntry, State, key_of};

/// A receipt with none of these in its text is not even parsed.
const MARKS: [&str; 5] = [
    AlarmChange::CLASS,
    APPROVAL_REQUESTED,
    PLAN_WAITING,
    fabric_plan::CLASS,
    r#""status":"unknown""#,
];
const MAX_TEXT_CHARS: usize = 1500;

pub struct News {
    notification: Notification,
    /// The bench, member or receiver of an alarm that is about no device.
    process: Option<Name>,
    waiting: Option<Waiting>,
}

/// What escalates if nobody attends to it.
enum Waiting {
    Alarm(Box<AlarmStatus>),
    Approval(ApprovalId),
    /// With the path of the step.
    Plan(PlanId, String),
}

impl News {
    pub fn in_receipt(body: &str, state: &State) -> Option<Self> {
        MARKS.iter().find(|mark| body.contains(**mark))?;
        let receipt: Receipt = serde_json::from_str(body).ok()?;
        let is_of_cluster = receipt.vendor.fabric.bench.is_none();
        let is_done = receipt.status == Status::Completed;
        let mut news = match receipt.capability_id.as_str() {
            AlarmChange::CLASS if is_done => Self::of_alarm(&receipt, state),
            APPROVAL_REQUESTED if is_of_cluster => Self::of_approval(&receipt, state),
            PLAN_WAITING if is_of_cluster => Self::of_waiting_plan(&receipt, state),
            fabric_plan::CLASS if is_of_cluster => Self::of_ended_plan(&receipt, state),
            _ if receipt.status == Status::Unknown => Some(Self::of_unknown(&receipt)),
            _ => None,
        }?;
        let summary = &mut news.notification.summary;
        *summary = json::abridge(summary, MAX_TEXT_CHARS);
        Some(news)
    }

    pub fn notification(&self) -> Notification {
        self.notification.clone()
    }

    pub fn concerns(&self, receiver: &Receiver, cx: Context) -> bool {
        let Notification {
            topic, severity, ..
        } = &self.notification;
        let devices = self.notification.device_ids.iter().map(DeviceId::path);
        let subjects = Vec::from_iter(devices.chain(self.process.iter().map(Name::as_str)));
        let matches = |pattern: &String| subjects.iter().any(|it| glob(pattern, it));
        (receiver.topics.is_empty() || receiver.topics.contains(topic))
            && receiver.min_severity.is_none_or(|least| *severity >= least)
            && (receiver.devices.is_empty() || receiver.devices.iter().any(matches))
            && (receiver.escalate_after_ms.is_none() || self.still_waits(cx))
    }

    fn still_waits(&self, cx: Context) -> bool {
        let state = cx.state;
        match &self.waiting {
            Some(Waiting::Alarm(then)) => (state.alarms.get(&key_of(then)))
                .is_some_and(|now| now.needs_attention() && now.raised_at == then.raised_at),
            Some(Waiting::Approval(id)) => {
                (state.approval(id, cx.leader_time)).is_ok_and(|it| it.is_pending())
            }
            Some(Waiting::Plan(id, step)) => {
                (state.plans.get(id)).is_some_and(|it| waits_at(it, step))
            }
            None => false,
        }
    }

    fn new(receipt: &Receipt, topic: Topic, event: &str, id: impl ToString) -> Self {
        Self {
            notification: Notification {
                receipt_id: receipt.receipt_id,
                at: receipt.ended_at.unwrap_or(receipt.accepted_at),
                topic,
                event: event.to_owned(),
                severity: Severity::Minor,
                id: id.to_string(),
                device_ids: Vec::new(),
                summary: String::new(),
                guidance: String::new(),
            },
            process: None,
            waiting: None,
        }
    }

    fn of_alarm(receipt: &Receipt, state: &State) -> Option<Self> {
        let input = &receipt.vendor.fabric.input;
        let AlarmChange { event, alarm, .. } = AlarmChange::deserialize(input).ok()?;
        let is_call = match event {
            _ if alarm.shelved.is_some() => return None,
            AlarmEvent::Raised => true,
            AlarmEvent::Unshelved if alarm.needs_attention() => true,
            AlarmEvent::Cleared => false,
            _ => return None,
        };
        let mut news = Self::new(receipt, Topic::Alarms, &word(&event), &alarm.id);
        let told = &mut news.notification;
        let (id, subject, message) = (&alarm.id, alarm.subject(), &alarm.message);
        let acknowledge = format!("Run `labfabric alarm acknowledge {id} --reason R`.");
        told.severity = alarm.severity;
        if is_call {
            let severity = word(&alarm.severity);
            told.summary = format!("ALARM {id} ({severity}) on {subject}: {message}");
            told.guidance = format!("{} {acknowledge}", alarm.guidance).trim().into();
        } else {
            told.summary = format!("Cleared: {id} on {subject}. It was: {message}");
            told.guidance
                .extend(alarm.is_raised().then_some(acknowledge));
        }
        told.device_ids.extend(alarm.device_id.clone());
        if alarm.device_id.is_none() {
            // Whoever looks after an instrument must hear of trouble with its bench.
            let devices = state.devices_of(&alarm.process);
            let devices = devices.filter(|_| alarm.kind != AlarmKind::Receiver);
            (told.device_ids).extend(devices.map(|it| it.device_id.clone()));
            news.process = Some(alarm.process.clone());
        }
        news.waiting = is_call.then(|| Waiting::Alarm(Box::new(alarm)));
        Some(news)
    }

    fn of_approval(receipt: &Receipt, state: &State) -> Option<Self> {
        let approval = Approval::deserialize(&receipt.vendor.fabric.input).ok()?;
        let (id, request) = (approval.approval_id, approval.permit_request);
        let mut news = Self::new(receipt, Topic::Approvals, "waiting", &id);
        let told = &mut news.notification;
        let (asker, device) = (&request.subject.principal, &request.subject.device_id);
        let path = device.path();
        told.summary = format!("{asker} waits for approval on {path}: {}", request.summary);
        told.guidance = format!(
            "Decide {id} by {}. `labfabric approvals list` shows it.",
            approval.expires_at
        );
        told.device_ids = match PlanId::deserialize(&request.input["plan_id"]).ok() {
            Some(plan) if device.bench().is_none() => devices_of_plan(plan, state),
            _ => vec![device.clone()],
        };
        news.waiting = Some(Waiting::Approval(id));
        Some(news)
    }

    fn of_waiting_plan(receipt: &Receipt, state: &State) -> Option<Self> {
        let input = &receipt.vendor.fabric.input;
        let id = PlanId::deserialize(&input["plan_id"]).ok()?;
        let mut news = Self::new(receipt, Topic::Approvals, "plan_waiting", id);
        let told = &mut news.notification;
        let [name, step, message] = ["name", "step", "message"].map(|key| word(&input[key]));
        told.summary = format!("The plan {name} waits for a person at step {step}: {message}");
        told.guidance = format!("Run `labfabric plan show {id}`.");
        told.device_ids = devices_of_plan(id, state);
        news.waiting = Some(Waiting::Plan(id, input["step"].as_str()?.to_owned()));
        Some(news)
    }

    fn of_ended_plan(receipt: &Receipt, state: &State) -> Option<Self> {
        let (id, output, status) = (receipt.command_id, receipt.output.as_ref()?, receipt.status);
        let mut news = Self::new(receipt, Topic::Plans, &status.to_string(), id);
        let told = &mut news.notification;
        told.severity = match status {
            Status::Completed | Status::Cancelled => Severity::Info,
            Status::Failed => Severity::Minor,
            Status::Unknown => Severity::Major,
            _ => return None,
        };
        told.summary = format!("The plan {} has ended: {status}", word(&output["name"]));
        (told.summary).extend(receipt.error.as_ref().map(|it| format!("; {}", it.message)));
        told.guidance = format!("Run `labfabric plan show {id}`.");
        // The state forgets a plan, and its receipt does not.
        let children = output["child_receipts"].as_array().into_iter().flatten();
        let used = children.filter_map(|it| DeviceId::deserialize(&it["device_id"]).ok());
        told.device_ids = used.chain(devices_of_plan(id, state)).collect();
        told.device_ids.sort();
        told.device_ids.dedup();
        Some(news)
    }

    fn of_unknown(receipt: &Receipt) -> Self {
        let (id, path) = (receipt.command_id, receipt.device_id.path());
        let mut news = Self::new(receipt, Topic::Unknowns, "unknown", id);
        let told = &mut news.notification;
        told.severity = Severity::Major;
        let class = &receipt.capability_id;
        told.summary = format!("The outcome of a command on {path} is unknown ({class})");
        (told.summary).extend(receipt.error.as_ref().map(|it| format!(": {}", it.message)));
        told.guidance = format!("Run `labfabric commands reconcile {path} {id}`.");
        told.device_ids.push(receipt.device_id.clone());
        news
    }
}

/// A later step's wait has its own receipt, and escalates in its own time.
fn waits_at(PlanEntry { spec, progress }: &PlanEntry, step: &str) -> bool {
    let asked = progress.question().map(|(_, attempt)| attempt);
    let mut waiting = progress.awaiting_person(&spec.plan).chain(asked);
    waiting.any(|it| spec.plan.path(&it.at) == step)
}

fn devices_of_plan(id: PlanId, state: &State) -> Vec<DeviceId> {
    let plan = state.plans.get(&id).into_iter();
    plan.flat_map(|it| it.spec.session.devices.keys().cloned())
        .collect()
}
