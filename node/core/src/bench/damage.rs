//! A bench whose journal is damaged may have forgotten a stop, a command id or a budget's use. So
//! it is latched, and takes no command and no reset, until it has recovered.

use std::collections::BTreeMap;
use std::sync::Arc;

use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{CapabilityId, CommandId, DeviceId, Timestamp};
use serde_json::{Value, json};

use super::devices::Devices;
use super::recovery::{REVISION_STRIDE, age_ms, close_intent};
use super::stopping::Stopping;
use crate::context::Context;
use crate::envelope::Ledger;
use crate::event::{Mending, Recovery};
use crate::journal::{Entry, Filing};
use crate::query::reissue;
use crate::safety::estop::own_order;

const WHY_STOPPED: &str = "the bench's journal is damaged; `labfabric status` says what to do";
const WHY_ABSENT_STOPPED: &str = "the bench's journal was damaged while this device was out of its \
    file; check the instrument, since a stop, an unknown outcome or a budget's use may be forgotten";
/// More stops than a lost ledger can have counted since the last time that it was damaged.
const EPOCH_STRIDE: u64 = 1000;

/// What the receipts say of each device, worked out beside its ledger. The ledger that was saved may
/// be an old one or the newest, so adding the receipts to it would count some twice.
#[derive(Default)]
pub struct Recount(BTreeMap<DeviceId, (Ledger, u64)>);

impl Recount {
    pub fn take(&mut self, step: Recovery, devices: &mut Devices, cx: &mut Context) {
        match step {
            Recovery::Damaged => latch(devices, cx),
            Recovery::Begun => self.0.clear(),
            Recovery::Receipts { receipts, ended_at } => self.add(&receipts, ended_at, devices, cx),
            Recovery::Recounted => self.merge(devices, cx),
            Recovery::Mended(mending) => mend(*mending, devices, cx),
            Recovery::Adopted(receipts) => adopt(receipts, devices, cx),
        }
    }

    fn add(&mut self, receipts: &[Receipt], ended_at: Timestamp, devices: &Devices, cx: &Context) {
        for receipt in receipts {
            // One that is out of service gets a record too, in case its ledger is lost.
            let device = devices.known_as(&receipt.device_id);
            let id = device.map_or(&receipt.device_id, |it| it.id());
            let (ledger, revision) = self.0.entry(id.clone()).or_default();
            if let Some(device) = device {
                let age_ms = age_ms(receipt, ended_at, cx);
                ledger.inherit(device.contract(), receipt, age_ms, cx.now.running_ms);
            }
            *revision = receipt.state_revision_after.unwrap_or(0).max(*revision);
        }
    }

    fn merge(&mut self, devices: &mut Devices, cx: &mut Context) {
        for (id, (recounted, revision)) in std::mem::take(&mut self.0) {
            let record = devices.record_mut(&id);
            (record.ledger_mut()).take_recount(&recounted, cx.now.running_ms);
            if revision > record.revision {
                record.revision = revision + REVISION_STRIDE;
            }
        }
    }
}

pub fn latch(devices: &mut Devices, cx: &mut Context) {
    cx.is_damaged = true;
    let mut is_latched = true;
    for slot in devices.serving_slots() {
        let ledger = devices.touch(slot).device.record.ledger_mut();
        void_permits(ledger, cx);
        is_latched &= is_stopped_for(ledger, WHY_STOPPED);
    }
    if !is_latched {
        Stopping::unasked(devices, WHY_STOPPED, cx);
    }
}

/// It may have forgotten that a permit is spent. A permit holds for one epoch, so the new epoch
/// must be one that the device has never had, whatever the ledger remembers.
fn void_permits(ledger: &mut Ledger, cx: &Context) {
    ledger.stop_epoch = (ledger.stop_epoch + EPOCH_STRIDE).max(cx.now.wall.as_ms() / 1000);
}

fn is_stopped_for(ledger: &Ledger, reason: &str) -> bool {
    let mut stops = ledger.latch.iter().flat_map(|latch| latch.stops());
    stops.any(|stop| stop.reason == reason)
}

/// A device that is out of service has no driver to stop it, and no contract to recount it by.
/// So it returns latched, and the latch tells the operator what may be missing.
fn latch_absent(devices: &mut Devices, cx: &mut Context) {
    let ids = devices.records().map(|it| it.id().clone());
    let absent = Vec::from_iter(ids.filter(|id| devices.slot(id, cx).is_err()));
    for id in absent {
        let record = devices.record_mut(&id);
        let ledger = record.ledger_mut();
        void_permits(ledger, cx);
        if !is_stopped_for(ledger, WHY_ABSENT_STOPPED) {
            let order = own_order(WHY_ABSENT_STOPPED, cx);
            ledger.engage(&order, cx.now.wall);
            ledger.demand_safe_state();
        }
        record.save(Entry::Checkpoint, cx);
    }
}

/// The latches stay, until an operator has looked at each instrument and reset it.
fn mend(mending: Mending, devices: &mut Devices, cx: &mut Context) {
    cx.is_damaged = false;
    for (device, command) in mending.settled {
        (devices.record_mut(&device).ledger_mut()).remove_unknown(command);
    }
    for mut intent in mending.intents {
        // Its caller may hold a final receipt that is now lost. No other may have that one's id.
        Arc::make_mut(&mut intent.receipt).receipt_id = cx.new_id();
        let (device, command) = (&intent.receipt.device_id, intent.receipt.command_id);
        if !is_open(devices, device, command, cx) {
            close_intent(devices.record_mut(device), intent, cx);
        }
    }
    latch_absent(devices, cx);
    for slot in devices.serving_slots() {
        record_recovery(devices, slot, &mending.by, mending.report.clone(), cx);
    }
}

/// The ledgers count these already, since the bench inherited them.
fn adopt(receipts: Vec<Receipt>, devices: &mut Devices, cx: &mut Context) {
    for mut receipt in receipts {
        let former =
            json!({"receipt_id": receipt.receipt_id, "chain": receipt.vendor.fabric.chain});
        receipt.vendor.other.insert("formerly".to_owned(), former);
        reissue(&mut receipt, cx);
        let record = devices.record_mut(&receipt.device_id);
        record.save(Entry::receipt(receipt, Filing::Outcome), cx);
    }
}

fn is_open(devices: &Devices, id: &DeviceId, command: CommandId, cx: &Context) -> bool {
    (devices.slot(id, cx)).is_ok_and(|slot| devices[slot].device.open.get(command).is_some())
}

fn record_recovery(
    devices: &mut Devices,
    slot: usize,
    by: &Principal,
    report: Value,
    cx: &mut Context,
) {
    let device = &mut devices.touch(slot).device;
    let mut receipt = device.own_receipt(CapabilityId::RECOVERED, report, cx);
    receipt.principal = Some(by.into());
    device.advance_revision(&mut receipt, false);
    (device.record).save(Entry::receipt(receipt, Filing::Note), cx);
}
