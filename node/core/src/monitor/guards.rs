//! What sends a device to its safe state unasked: an interlock, silence, an instrument that leaves
//! its safe state, and a limit that was tightened.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fabric_schemas::manifest::LinkLoss;

use crate::action::Report;
use crate::context::Context;
use crate::device::{Device, Interruption, PendingInterlocks, PendingScan, RunWait, Scan, Trigger};
use crate::envelope::{excess, interlock_error, not_closed};
use crate::event::Route;
use crate::safety::safe_state::{secure, secure_unasked};
use crate::safety::trips::{self, SafeValuesRead};

const READ_INTERLOCKS_EVERY: Duration = Duration::from_millis(50);
/// A command can come on a new link just before the bench hears of that link.
const LINK_NEWS_WITHIN: Duration = Duration::from_millis(50);
const CHECK_STOPPED_EVERY: Duration = Duration::from_secs(1);
/// Slower, because these reads share the line with commands.
const CHECK_ON_EVERY: Duration = Duration::from_secs(5);

/// The interlocks that must stay closed for what the device is doing.
pub fn gates(device: &Device) -> impl Iterator<Item = &String> {
    let is_guarded = !device.ledger().owes_safe_state;
    let running = device.open.acting().flat_map(|operation| &operation.gates);
    let left_on = device.ledger().driven.iter().flatten();
    is_guarded
        .then(|| left_on.chain(running))
        .into_iter()
        .flatten()
}

/// SAFE-013, extended to outputs that stay on after their command has ended.
pub enum InterlockGuard {
    Idle {
        until: Instant,
    },
    Reading {
        /// Only a gate that mattered throughout the read can trip the device.
        gates: BTreeSet<String>,
        read: PendingInterlocks,
    },
}

impl InterlockGuard {
    pub fn poll(&mut self, device: &mut Device, cx: &mut Context) -> Option<()> {
        loop {
            *self = match self {
                Self::Idle { until } => {
                    gates(device).next()?;
                    cx.wait_until(*until)?;
                    // A command that found them closed has just done this read.
                    if let Some((at, states)) = device.activity.interlocks()
                        && not_closed(device.contract(), gates(device), states).is_empty()
                    {
                        cx.wait_until(*at + READ_INTERLOCKS_EVERY)?;
                    }
                    Self::Reading {
                        gates: gates(device).cloned().collect(),
                        read: (device.instrument).read_interlocks(cx.after(CHECK_ON_EVERY), cx),
                    }
                }
                Self::Reading {
                    gates: before,
                    read,
                } => {
                    let states = read.poll(cx)?;
                    let still = before.iter().filter(|id| gates(device).any(|it| it == *id));
                    let blocking = not_closed(device.contract(), still, states);
                    if !blocking.is_empty() {
                        let error = interlock_error(blocking);
                        let why = Interruption::unasked(&error.message, cx);
                        secure(device, &why.triggered_by(Trigger::Fault(error)), cx);
                    }
                    let until = cx.after(READ_INTERLOCKS_EVERY);
                    Self::Idle { until }
                }
            };
        }
    }
}

pub fn minds_silence(device: &Device) -> bool {
    let description = device.description();
    description.watchdog_ms.is_some()
        || matches!(description.fabric.link_loss, LinkLoss::StopAfterMs(_))
}

/// The watchdog and the link-loss policy.
pub fn guard_silence(device: &mut Device, started: Instant, cx: &mut Context) {
    let ledger = device.ledger();
    if minds_silence(device)
        && ledger.driven.is_some()
        && !ledger.owes_safe_state
        && let Some(reason) = silence(device, started, cx)
    {
        secure_unasked(device, &reason, cx);
    }
}

fn silence(device: &Device, started: Instant, cx: &mut Context) -> Option<String> {
    let description = device.description();
    let controller = device.activity.controller();
    let heard = controller.map_or(started, |it| it.last_heard(cx));
    if let Some(ms) = description.watchdog_ms
        && cx.is_due(heard + Duration::from_millis(ms))
    {
        return Some(format!("watchdog: no command or heartbeat for {ms} ms"));
    }
    let LinkLoss::StopAfterMs(ms) = description.fabric.link_loss else {
        return None;
    };
    let is_remote = controller.is_none_or(|it| it.route == Route::Cluster);
    let due = cx.alone_since.filter(|_| is_remote)? + Duration::from_millis(ms);
    cx.wait_until(due.max(heard + LINK_NEWS_WITHIN))?;
    Some(format!("the control cluster has been away for {ms} ms"))
}

/// Reads a device that is on, to notice a trip, and one that is stopped, to keep it so (P12).
pub enum SafeValueGuard {
    Idle,
    Waiting { until: Instant },
    Reading(SafeValuesRead),
}

impl SafeValueGuard {
    pub fn poll(&mut self, device: &mut Device, cx: &mut Context) -> Option<()> {
        if device.description().fabric.safe_values.is_empty() {
            return None;
        }
        loop {
            let output = &device.ledger().output;
            let must_stay_safe = trips::must_stay_safe(device, cx);
            let is_watched =
                must_stay_safe || output.on_since.is_some() || output.live_owner().is_some();
            *self = match self {
                Self::Idle if !is_watched => return None,
                Self::Idle => Self::Waiting {
                    until: cx.after(CHECK_ON_EVERY),
                },
                Self::Waiting { until } => {
                    if must_stay_safe {
                        *until = cx.after(CHECK_STOPPED_EVERY).min(*until);
                    }
                    cx.wait_until(*until)?;
                    match is_watched && trips::is_at_rest(device) {
                        true => Self::Reading(SafeValuesRead::begin(device, None, cx)),
                        false => Self::Idle,
                    }
                }
                Self::Reading(read) => {
                    read.poll(device, cx)?;
                    if must_stay_safe
                        && trips::is_at_rest(device)
                        && let Some(finding) = trips::showing(device).finding()
                    {
                        stop_again(device, &finding, cx);
                    }
                    Self::Idle
                }
            };
        }
    }
}

fn stop_again(device: &mut Device, finding: &str, cx: &mut Context) {
    let reason = format!("the instrument left its safe state after a stop: {finding}");
    secure_unasked(device, &reason, cx);
    if let Some(latch) = &mut device.record.ledger_mut().latch {
        latch.escapes += 1;
    }
    let alert = device.alert_receipt("stop_escaped", &reason, cx);
    device.save_note(alert, cx);
    device.announce_safety("stop_escaped", &reason, cx);
    cx.report(Report::StopEscaped(device.id().clone(), reason));
}

/// After a change of the description, an output that is beyond the new limits goes off.
pub enum LimitCheck {
    Due { at: Instant },
    Reading(PendingScan),
    Cutting(RunWait),
    Done { was_cut: bool },
}

impl LimitCheck {
    pub fn was_cut(&self) -> Option<bool> {
        match self {
            Self::Due { .. } | Self::Reading(_) => None,
            Self::Cutting(_) => Some(true),
            Self::Done { was_cut } => Some(*was_cut),
        }
    }

    pub fn poll(&mut self, device: &mut Device, cx: &mut Context) -> Option<()> {
        loop {
            *self = match self {
                Self::Due { .. } if !device.ledger().limits_unchecked => {
                    Self::Done { was_cut: false }
                }
                Self::Due { at } => {
                    cx.wait_until(*at)?;
                    Self::Reading(device.instrument.scan(cx))
                }
                Self::Reading(scan) => {
                    let scan = scan.poll(&mut device.instrument, cx)?;
                    if let Some(finding) = live_excess(device, &scan) {
                        let reason = format!("a limit was tightened: {finding}");
                        Self::Cutting(secure_unasked(device, &reason, cx))
                    } else if scan.is_whole() && !may_hide_excess(device, &scan) {
                        Self::finish(false, device, cx)
                    } else {
                        let at = cx.after(CHECK_ON_EVERY);
                        Self::Due { at }
                    }
                }
                Self::Cutting(run) => {
                    let _in_its_own_receipt = device.stop_path.result(*run, cx)?;
                    Self::finish(true, device, cx)
                }
                Self::Done { .. } => return None,
            };
        }
    }

    fn finish(was_cut: bool, device: &mut Device, cx: &mut Context) -> Self {
        device.record.ledger_mut().limits_unchecked = false;
        device.save_ledger(cx);
        Self::Done { was_cut }
    }
}

fn may_hide_excess(device: &Device, scan: &Scan) -> bool {
    scan.lacks_a_setting(device.contract()) && may_be_on(device, scan)
}

fn may_be_on(device: &Device, scan: &Scan) -> bool {
    let showing = trips::showing_in(device, scan);
    showing.is_on() || !showing.is_safe() && device.ledger().output.may_be_on()
}

/// A value beyond its limit, on a device that may be on.
fn live_excess(device: &Device, scan: &Scan) -> Option<String> {
    excess(device.contract(), &scan.readings, |_, _| true).filter(|_| may_be_on(device, scan))
}
