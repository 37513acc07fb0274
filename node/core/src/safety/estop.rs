//! The emergency stop: latch first, then the instrument, and the disk last.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_schemas::manifest::Mode;
use fabric_schemas::receipt::{DeviceStop, Receipt, ReceiptSubject, Status};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::time::millis;
use fabric_schemas::{CapabilityId, Code, MhsError, RawJson, StopId, json};
use serde_json::Value;

use super::{owner, safe_state};
use crate::action::Report;
use crate::context::{Context, GRACE, Step, Ticket, step_all};
use crate::device::{Device, Interruption, Securing, Trigger};
use crate::journal::{Entry, Filing};

/// How long a stop's answer waits for a slow disk. The instrument never does.
const DISK_PATIENCE: Duration = Duration::from_secs(3);
/// For a stop that has no caller's deadline. Each device's own budget bounds it sooner.
pub const STOP_WITHIN: Duration = Duration::from_secs(20);
const MAX_REMEMBERED_STOPS: usize = 64;

/// How a stop came to the device.
pub enum Origin {
    /// A call for this device or this bench.
    Direct,
    /// The command `cap.motion.estop.v1`, whose receipt is of this act.
    Command(Box<ReceiptSubject>),
    /// The cluster keeps it.
    Facility,
}

/// What a stop came to on one device.
#[derive(Clone)]
pub struct Stopped {
    /// It names the receipt only if that is on disk. Until then the bench still owes the stop.
    pub summary: DeviceStop,
    /// The receipt, without `evidence` if the disk had not taken it in time. None if the stop was
    /// carried out so long ago that only the ledger remembers it.
    receipt: Option<RawJson>,
}

impl Stopped {
    pub fn answer(&self) -> Result<RawJson, MhsError> {
        self.receipt.clone().ok_or_else(|| {
            let message =
                "this stop has been carried out already, and its receipt is in the bench's chain";
            MhsError::new(Code::CommandIdReuse, message).reason("stop_served")
        })
    }

    fn earlier(device: &Device) -> Self {
        let is_safe = !device.ledger().owes_safe_state;
        let message = "the device was stopped, and has yet to confirm its safe state";
        let pending = || MhsError::new(Code::SafeStateUnreached, message).reason("timeout");
        let summary = DeviceStop {
            device_id: device.id().clone(),
            status: if is_safe {
                Status::Completed
            } else {
                Status::Failed
            },
            receipt_id: None,
            safe_state_achieved: is_safe,
            error: (!is_safe).then(pending),
        };
        let receipt = None;
        Self { summary, receipt }
    }
}

/// A device's latest stops. An order may arrive many times, and latches for the first.
#[derive(Default)]
pub struct Stops {
    running: Vec<Stop>,
    ended: VecDeque<(StopId, Stopped)>,
}

impl Stops {
    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    fn is_running(&self, id: StopId) -> bool {
        self.running.iter().any(|stop| stop.id == id)
    }

    /// The device is latched when this returns.
    pub fn engage(
        &mut self,
        device: &mut Device,
        order: &StopOrder,
        origin: &Origin,
        deadline: Instant,
        cx: &mut Context,
    ) {
        let has_ended = self.ended.iter().any(|(id, _)| *id == order.id);
        if !has_ended && !self.is_running(order.id) && !device.ledger().has_recorded(order.id) {
            // Only here, so that however many stops end in one step, their callers find them.
            let surplus = self.ended.len().saturating_sub(MAX_REMEMBERED_STOPS);
            self.ended.drain(..surplus);
            (self.running).push(Stop::begin(device, order, origin, deadline, cx));
        }
    }

    /// For a stop that has been given to [`Self::engage`]. None while it runs.
    pub fn result(&self, device: &Device, id: StopId) -> Option<Stopped> {
        if self.is_running(id) {
            return None;
        }
        let ended = self.ended.iter().find(|(ended, _)| *ended == id);
        Some(ended.map_or_else(|| Stopped::earlier(device), |(_, it)| it.clone()))
    }

    pub fn advance(&mut self, device: &mut Device, cx: &mut Context) -> bool {
        step_all(&mut self.running, |stop| {
            let step = stop.step(device, cx)?;
            Some(step.map(|stopped| self.ended.push_back((stop.id, stopped))))
        })
    }
}

struct Stop {
    id: StopId,
    began: Instant,
    /// From the order's arrival at the bench until the latch was set.
    latched_after: Duration,
    /// Its caller's.
    deadline: Instant,
    receipt: Arc<Receipt>,
    securing: Securing,
    latch: Ticket,
    phase: Phase,
}

enum Phase {
    AwaitingStopPath,
    SavingLatch {
        result: Result<(), MhsError>,
        took: Duration,
        give_up: Instant,
    },
    Recording {
        ticket: Ticket,
        give_up: Instant,
    },
}

impl Stop {
    fn begin(
        device: &mut Device,
        order: &StopOrder,
        origin: &Origin,
        deadline: Instant,
        cx: &mut Context,
    ) -> Self {
        device.safety.note_emergency_stop(cx.now.instant);
        let latch = device.record.ledger_mut().engage(order, cx.now.wall);
        if matches!(origin, Origin::Facility) && order.only.is_none() {
            latch.uncommitted = Some(order.clone());
        }
        if matches!(origin, Origin::Facility) {
            device.record.ledger_mut().begin_stop(order);
        }
        let reason = format!("emergency stop: {}", order.reason);
        let why = Interruption::new(&order.principal, reason)
            .asked_by(owner::asker(device, &order.principal, &order.session_id))
            .triggered_by(Trigger::EmergencyStop);
        let mut securing = safe_state::interrupt(device, &why, cx);
        securing.run.deadline = securing.run.deadline.min(deadline);
        let latch = device.commit(Entry::Latch(device.id().clone()), cx);
        device.announce_safety("estop_engaged", &order.reason, cx);

        let act = match origin {
            Origin::Command(act) => (**act).clone(),
            _ => {
                let endpoint = cx.identity.endpoint_id.clone();
                order.act(endpoint, device.id().clone(), device.description().mode)
            }
        };
        let mut receipt = device.begin_receipt(act, cx);
        receipt.vendor.fabric.stop_id = Some(order.id);
        securing.loss.enter_if_cut(&mut receipt);
        device.advance_revision(&mut receipt, true);
        // From this the cluster learns which approvals the stop has voided.
        let epoch = device.ledger().stop_epoch;
        (receipt.vendor.other).insert("stop_epoch".to_owned(), epoch.into());
        Self {
            id: order.id,
            began: cx.now.instant,
            latched_after: cx.since(cx.event_arrived),
            deadline,
            receipt: Arc::new(receipt),
            securing,
            latch,
            phase: Phase::AwaitingStopPath,
        }
    }

    fn step(&mut self, device: &mut Device, cx: &mut Context) -> Option<Step<Stopped>> {
        // The disk may answer before the instrument does.
        self.latch.poll(cx);
        self.phase = match &mut self.phase {
            Phase::AwaitingStopPath => {
                let result = device.stop_path.result(self.securing.run, cx)?;
                let took = cx.since(self.began);
                cx.report(Report::StopLatency(device.id().clone(), took));
                Phase::SavingLatch {
                    result,
                    took,
                    give_up: cx.after(DISK_PATIENCE).min(self.deadline + GRACE),
                }
            }
            Phase::SavingLatch {
                result,
                took,
                give_up,
            } => {
                let is_persisted = self.latch.poll_by(*give_up, cx)?.is_ok();
                let receipt = Arc::make_mut(&mut self.receipt);
                let cancelled = &self.securing.cancelled;
                safe_state::report(device, receipt, result.clone(), cancelled, cx);
                if let Some(Value::Object(output)) = &mut receipt.output {
                    output.extend([
                        ("estop".into(), kind(device).into()),
                        ("latched".into(), true.into()),
                        (
                            "latency_ms".into(),
                            millis(self.latched_after + *took).into(),
                        ),
                        ("latch_latency_ms".into(), millis(self.latched_after).into()),
                        ("latch_persisted".into(), is_persisted.into()),
                    ]);
                }
                device.record.ledger_mut().record_stop(self.id);
                device
                    .safety
                    .await_confirmation(receipt, CapabilityId::ESTOP);
                let entry = Entry::receipt(self.receipt.clone(), Filing::Stop);
                Phase::Recording {
                    ticket: device.commit(entry, cx),
                    give_up: *give_up,
                }
            }
            Phase::Recording { ticket, give_up } => {
                let is_durable = ticket.poll_by(*give_up, cx)?.is_ok();
                let receipt = &self.receipt;
                device.announce_outcome(receipt, cx);
                let chained = ticket.take_chained();
                return Some(Step::Finished(Stopped {
                    summary: DeviceStop {
                        device_id: receipt.device_id.clone(),
                        status: receipt.status,
                        receipt_id: is_durable.then_some(receipt.receipt_id),
                        safe_state_achieved: receipt.status == Status::Completed,
                        error: receipt.error.clone(),
                    },
                    receipt: Some(chained.unwrap_or_else(|| json::to_raw(receipt))),
                }));
            }
        };
        Some(Step::Moved)
    }
}

fn kind(device: &Device) -> &'static str {
    let description = device.description();
    match (description.mode, &description.safety.estop.native) {
        (Mode::Simulated | Mode::Replay, None) => "software_only",
        _ => "engaged",
    }
}

/// A stop that the bench orders itself.
pub fn own_order(reason: &str, cx: &mut Context) -> StopOrder {
    StopOrder {
        id: cx.new_id(),
        command_id: cx.new_id(),
        principal: cx.principal(),
        session_id: cx.new_id(),
        labels: Default::default(),
        reason: reason.to_owned(),
        ordered_at: cx.now.wall,
        only: None,
    }
}
