//! Lists the receipts of a bench's unknown outcomes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fabric_schemas::{Code, CommandId, MhsError, RawJson};

use super::devices::Devices;
use crate::context::Context;
use crate::journal::RequestId;

/// The list ends with the last receipt that fits.
const MAX_BYTES: usize = 4 * 1024 * 1024;
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(50);

pub struct UnknownList {
    /// Each with its device's slot. The first is the one that `phase` is about.
    remaining: VecDeque<(usize, CommandId)>,
    phase: Phase,
    deadline: Instant,
    receipts: Vec<RawJson>,
    bytes: usize,
}

enum Phase {
    Next,
    LookingUp(RequestId),
    /// The instrument has just been renamed. Nobody could resolve the outcome by a receipt with the
    /// former name, and the device's monitor is about to give it one with the new name.
    AwaitingNewName(Instant),
}

impl UnknownList {
    pub fn of(devices: &Devices, deadline: Instant) -> Self {
        let listed = devices.serving().flat_map(|device| {
            let unknown = device.ledger().unsettled.iter();
            unknown.map(|it| (device.instrument.slot, it.command_id))
        });
        Self {
            remaining: listed.collect(),
            phase: Phase::Next,
            deadline,
            receipts: Vec::new(),
            bytes: 0,
        }
    }

    pub fn poll(
        &mut self,
        devices: &Devices,
        cx: &mut Context,
    ) -> Option<Result<Vec<RawJson>, MhsError>> {
        while let Some(&(slot, command)) = self.remaining.front() {
            let device = &devices[slot].device;
            self.phase = match self.phase {
                Phase::Next if device.ledger().disturbance_of(command).is_none() => self.skip(),
                Phase::Next => Phase::LookingUp(device.look_up(command, cx)),
                Phase::LookingUp(request) => match cx.found(request)? {
                    Err(error) => return Some(Err(error)),
                    Ok(None) => self.skip(),
                    Ok(Some(found)) if found.receipt.device_id != *device.id() => {
                        Phase::AwaitingNewName(cx.after(LOOK_AGAIN_AFTER))
                    }
                    Ok(Some(found)) => self.add(found.raw),
                },
                Phase::AwaitingNewName(at) if at >= self.deadline => {
                    let message = format!("{} is still taking its new name", device.id());
                    return Some(Err(MhsError::new(Code::DeviceNotReady, message)));
                }
                Phase::AwaitingNewName(at) => {
                    cx.wait_until(at)?;
                    Phase::Next
                }
            };
        }
        Some(Ok(std::mem::take(&mut self.receipts)))
    }

    fn add(&mut self, receipt: RawJson) -> Phase {
        self.bytes += receipt.get().len();
        match self.bytes > MAX_BYTES {
            true => self.remaining.clear(),
            false => self.receipts.push(receipt),
        }
        self.skip()
    }

    fn skip(&mut self) -> Phase {
        self.remaining.pop_front();
        Phase::Next
    }
}
