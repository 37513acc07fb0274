//! A bench lets go of a device, at a shutdown or a reload. No stop could reach it afterwards, so
//! whatever needs its bench goes to its safe state first.

use std::time::Duration;

use super::guards::{gates, minds_silence};
use crate::context::Context;
use crate::device::{Device, RunWait};
use crate::safety::safe_state::secure_unasked;
use crate::safety::trips::SafeValuesRead;

/// How long it waits to see whether the device is on.
const LAST_READ: Duration = Duration::from_secs(3);

pub struct Departure {
    reason: &'static str,
    phase: Phase,
}

enum Phase {
    Reading(Option<SafeValuesRead>),
    AwaitingStopPath(RunWait),
    Done { was_secured: bool },
}

impl Departure {
    pub fn for_shutdown(device: &mut Device, cx: &mut Context) -> Self {
        let reason = "the bench is shutting down, so no stop could reach the device";
        Self::begin(reason, device, cx)
    }

    /// Nobody would guard what its driver has switched on, even if no reading shows that.
    pub fn for_reload(device: &mut Device, cx: &mut Context) -> Self {
        let reason = "the device is being removed, or given another profile or address";
        if device.ledger().driven.is_none() || holds(device) {
            return Self::begin(reason, device, cx);
        }
        let phase = Phase::AwaitingStopPath(secure_unasked(device, reason, cx));
        Self { reason, phase }
    }

    fn begin(reason: &'static str, device: &mut Device, cx: &mut Context) -> Self {
        let phase = Phase::Reading(match holds(device) {
            true => None,
            false => SafeValuesRead::if_off(device, cx.after(LAST_READ), cx),
        });
        Self { reason, phase }
    }

    /// Whether there was cause for the safe state. If it was not reached, it stays owed.
    pub fn was_secured(&self) -> Option<bool> {
        match self.phase {
            Phase::Done { was_secured } => Some(was_secured),
            _ => None,
        }
    }

    pub fn poll(&mut self, device: &mut Device, cx: &mut Context) -> Option<()> {
        loop {
            self.phase = match self.phase {
                Phase::Reading(read) => {
                    if let Some(read) = read {
                        read.poll(device, cx)?;
                    }
                    match needs_its_bench(device) {
                        true => Phase::AwaitingStopPath(secure_unasked(device, self.reason, cx)),
                        false => Phase::Done { was_secured: false },
                    }
                }
                Phase::AwaitingStopPath(run) => {
                    let _in_its_own_receipt = device.stop_path.result(run, cx)?;
                    Phase::Done { was_secured: true }
                }
                Phase::Done { .. } => return Some(()),
            };
        }
    }
}

fn holds(device: &Device) -> bool {
    device.installed().config.holds_when_abandoned()
}

/// One that holds when abandoned may stay on, unless an interlock or a watchdog has to be watched.
fn needs_its_bench(device: &Device) -> bool {
    let ledger = device.ledger();
    let is_guarded = minds_silence(device) || gates(device).next().is_some();
    ledger.output.may_be_on() && !holds(device) || ledger.driven.is_some() && is_guarded
}
