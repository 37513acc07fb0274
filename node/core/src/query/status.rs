//! `mhs.safety.status` for one device.

use std::time::{Duration, Instant};

use fabric_access::permit::Permit;
use fabric_schemas::custody::DeviceControls;
use fabric_schemas::owner::{OutputState, OutputStatus};
use fabric_schemas::status::{
    EstopStatus, InterlockStatus, PermitStatus, RunningOperation, SafetyStatus,
};
use fabric_schemas::time::millis;
use serde_json::Value;

use crate::context::Context;
use crate::device::{Device, Operation, PendingInterlocks};
use crate::envelope::{Interlocks, Latch};
use crate::safety::trips::SafeValuesRead;

/// A status may be asked for often, so it reads a device that is off at most this often.
const READ_EVERY: Duration = Duration::from_secs(5);
const READ_PATIENCE: Duration = Duration::from_secs(1);
/// A status shows this much of a running operation's input.
const SHOWN_INPUTS: usize = 16;
const SHOWN_TEXT_BYTES: usize = 64;

pub struct StatusRead {
    interlocks: PendingInterlocks,
    safe_values: Option<SafeValuesRead>,
}

impl StatusRead {
    pub fn begin(device: &mut Device, deadline: Instant, cx: &mut Context) -> Self {
        let mut safe_values = None;
        if device.activity.take_status_read(READ_EVERY, cx) {
            let give_up = cx.after(READ_PATIENCE.min(cx.until(deadline) / 2));
            safe_values = SafeValuesRead::if_off(device, give_up, cx);
        }
        Self {
            interlocks: device.instrument.read_interlocks(deadline, cx),
            safe_values,
        }
    }

    /// The status lists those of `permits` that could still be used here.
    pub fn poll(
        &mut self,
        device: &Device,
        permits: &[Permit],
        cx: &mut Context,
    ) -> Option<SafetyStatus> {
        let interlocks = self.interlocks.poll(cx)?;
        if let Some(read) = self.safe_values {
            read.poll(device, cx)?;
        }
        Some(status(device, interlocks, permits, cx))
    }
}

fn status(device: &Device, states: &Interlocks, permits: &[Permit], cx: &Context) -> SafetyStatus {
    let (safety, ledger) = (&device.description().safety, device.ledger());
    let interlocks = safety.interlocks.iter().map(|interlock| InterlockStatus {
        id: interlock.id.clone(),
        state: states.get(&interlock.id).copied().unwrap_or_default(),
        description: interlock.description.clone(),
        source: interlock.source,
    });
    let usable = permits.iter().filter(|permit| {
        permit.subject.device_id == *device.id() && ledger.check_unspent(permit).is_ok()
    });
    let permits = usable.map(|permit| PermitStatus {
        permit_id: permit.id.clone(),
        capability_id: permit.subject.capability_id.clone(),
        expires_at: permit.expires_at,
    });
    let overdue = device.rules().overdue_calibration(cx.now.wall);
    SafetyStatus {
        unreachable: device.instrument.is_unreachable(),
        device_id: device.id().clone(),
        mode: device.description().mode,
        risk_class: safety.risk_class,
        armed: ledger.is_armed(device.rules()),
        custody: DeviceControls {
            handover: None,
            ..ledger.standing.custody.clone()
        },
        output: output(device, cx),
        last_cut: ledger.last_cut.clone(),
        lease: ledger.standing.lease_status(cx.now.running_ms),
        calibration_overdue: overdue.map(|calibration| calibration.due.to_string()),
        estop: estop(device, cx),
        interlocks: interlocks.collect(),
        permits: permits.collect(),
        safe_state: safety.safe_state.clone(),
        cumulative: ledger.budgets(device.contract(), cx.now.running_ms),
        unsettled: ledger.unsettled.iter().map(|it| it.command_id).collect(),
        main_reading: device.instrument.main_reading(cx),
        running: device
            .open
            .iter()
            .filter_map(|it| running(it, cx))
            .collect(),
    }
}

/// None for a command that is no operation, or has ended.
fn running(operation: &Operation, cx: &Context) -> Option<RunningOperation> {
    let operation_id = operation.id().filter(|_| operation.is_running())?.clone();
    let receipt = operation.receipt();
    let is_short = |value: &Value| match value {
        Value::String(text) => text.len() <= SHOWN_TEXT_BYTES,
        other => other.is_number() || other.is_boolean(),
    };
    let input = receipt.sent().as_object().into_iter().flatten();
    let input = input
        .filter(|(_, value)| is_short(value))
        .take(SHOWN_INPUTS);
    Some(RunningOperation {
        operation_id,
        command_id: receipt.command_id,
        capability_id: receipt.capability_id.clone(),
        principal: operation.principal.id.clone(),
        input: input
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect(),
        plan_id: receipt.vendor.fabric.step.as_ref().map(|step| step.plan_id),
        elapsed_ms: millis(cx.since(operation.began)),
        progress: receipt.progress.clone().unwrap_or_default(),
        cancellable: operation.class.cancellable && !operation.class.urgent,
        cancelled_by: operation.interruption().map(|why| why.by.clone()),
    })
}

fn estop(device: &Device, cx: &Context) -> EstopStatus {
    let declared = &device.description().safety.estop;
    let latch = device.ledger().latch.as_ref();
    EstopStatus {
        engaged: latch.is_some(),
        latching: true,
        kind: declared.kind,
        latency_ms: declared.latency_ms,
        confirmed: latch.is_some() && device.safety.is_confirmed(),
        persisted: cx.is_journal_healthy,
        restored: latch.is_some() && !device.safety.was_stopped_in_this_run(),
        terminated: declared.terminal.is_some() && device.stop_path.has_run(),
        epoch: device.ledger().stop_epoch,
        reason: latch.map(|latch| latch.first.reason.clone()),
        engaged_by: latch.map(|latch| latch.first.engaged_by.clone()),
        engaged_at: latch.map(|latch| latch.first.engaged_at),
        stops: latch.map(Latch::stops).unwrap_or_default(),
        escapes: latch.map_or(0, |latch| latch.escapes),
    }
}

fn output(device: &Device, cx: &Context) -> Option<OutputStatus> {
    let output = &device.ledger().output;
    let owner = output.owner.as_ref();
    let is_switching_off = device.ledger().owes_safe_state;
    let state = match owner.map(|owner| owner.left) {
        _ if is_switching_off => OutputState::SwitchingOff,
        None => OutputState::Unowned,
        Some(None) => OutputState::Owned,
        Some(Some(left)) if left.in_order => OutputState::LeftOn,
        Some(Some(_)) => OutputState::Abandoned,
    };
    let ends = [owner_remaining(device, cx), watchdog_remaining(device, cx)];
    let remaining = ends.into_iter().flatten().min();
    Some(OutputStatus {
        state,
        since: output.on_since?,
        principal: owner.map(|it| it.recipient.principal.clone()),
        session_id: output.live_owner().map(|it| it.session_id.clone()),
        client: owner.and_then(|it| it.recipient.client.clone()),
        labels: owner.map(|it| it.labels.clone()).unwrap_or_default(),
        is_plan: owner.is_some_and(|it| it.is_plan),
        is_leased: output.live_owner().is_some_and(|it| it.lease.is_some()),
        remaining_ms: remaining.filter(|_| !is_switching_off).map(millis),
        left_at: owner.and_then(|it| Some(it.left?.at)),
    })
}

/// How long the owner keeps the output on, unless it renews its session and its lease.
fn owner_remaining(device: &Device, cx: &Context) -> Option<Duration> {
    let ledger = device.ledger();
    let owner = ledger.output.live_owner();
    let owner = owner.filter(|_| !device.installed().config.holds_when_abandoned())?;
    let session = cx.sessions.remaining(&owner.session_id, cx.now.instant);
    let lease = owner.lease.as_ref().map(|lease| {
        let remaining_ms = ledger.standing.remaining_ms(lease, cx.now.running_ms);
        Duration::from_millis(remaining_ms.unwrap_or_default())
    });
    Some(lease.map_or(session, |lease| lease.min(session)))
}

/// How long the watchdog will still wait, if it is waiting.
fn watchdog_remaining(device: &Device, cx: &Context) -> Option<Duration> {
    let patience = Duration::from_millis(device.description().watchdog_ms?);
    device.ledger().driven.as_ref()?;
    let controller = device.activity.controller();
    let silence = controller.map(|it| cx.since(it.last_heard(cx)));
    Some(patience.saturating_sub(silence.unwrap_or_default()))
}
