//! Every device that the bench has, or has had.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;
use std::sync::Arc;
use std::time::Instant;

use fabric_schemas::alarm::AlarmStatus;
use fabric_schemas::{Code, DeviceId, MhsError, SessionId};

use crate::config::Installed;
use crate::context::Context;
use crate::device::{Device, Record, Service};
use crate::envelope::Ledger;
use crate::machine::Machine;
use crate::monitor::alarms::AlarmWatch;

/// A device keeps its slot for as long as the bench runs. It can be changed only through
/// [`Self::touch`], so every change is followed by a step.
#[derive(Default)]
pub struct Devices {
    machines: Vec<Machine>,
    slots: BTreeMap<DeviceId, usize>,
    /// Of those that have not been in service in this run.
    dormant: BTreeMap<DeviceId, Record>,
    touched: BTreeSet<usize>,
}

impl Devices {
    /// The slot of a device that is in service.
    pub fn slot(&self, id: &DeviceId, cx: &Context) -> Result<usize, MhsError> {
        let slot = self.slots.get(id).copied();
        slot.filter(|slot| self.is_serving(*slot)).ok_or_else(|| {
            let message = format!("the bench {} has no device {id}", cx.identity.name);
            MhsError::new(Code::DeviceUnknown, message)
        })
    }

    pub fn get_mut(&mut self, id: &DeviceId, cx: &Context) -> Result<&mut Machine, MhsError> {
        let slot = self.slot(id, cx)?;
        Ok(self.touch(slot))
    }

    fn is_serving(&self, slot: usize) -> bool {
        self.machines[slot].device.service != Service::Removed
    }

    /// Those that are in service, in the order of their ids.
    pub fn serving(&self) -> impl Iterator<Item = &Device> {
        let slots = self.slots.values().filter(|slot| self.is_serving(**slot));
        slots.map(|slot| &self.machines[*slot].device)
    }

    pub fn serving_slots(&self) -> Vec<usize> {
        self.serving().map(|it| it.instrument.slot).collect()
    }

    /// Of those that are in service.
    pub fn alarms(&self, cx: &Context) -> Vec<AlarmStatus> {
        let of_device = |device: &Device| {
            let monitor = self.machines[device.instrument.slot].monitor.as_ref();
            AlarmWatch::list(monitor.map(|it| &it.alarms), device, cx)
        };
        self.serving().flat_map(of_device).collect()
    }

    /// The device in service that has this name, or else whose instrument once had it.
    pub fn known_as(&self, id: &DeviceId) -> Option<&Device> {
        let named = self.serving().find(|it| it.id() == id);
        named.or_else(|| (self.serving()).find(|it| it.ledger().former_ids.contains(id)))
    }

    /// Those that have been removed too.
    pub fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.machines.iter()
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        let running = self.machines().map(|it| &it.device.record);
        running.chain(self.dormant.values())
    }

    pub fn add_dormant(&mut self, record: Record) {
        self.dormant.insert(record.id().clone(), record);
    }

    /// A name that is new gets an empty record.
    pub fn record_mut(&mut self, id: &DeviceId) -> &mut Record {
        match self.slots.get(id).copied() {
            Some(slot) => &mut self.touch(slot).device.record,
            None => (self.dormant.entry(id.clone())).or_insert_with(|| empty_record(id)),
        }
    }

    /// Puts a configuration into service. True if the device has had none in this run.
    pub fn install(&mut self, installed: Arc<Installed>, now: Instant) -> (usize, bool) {
        let id = installed.id().clone();
        if let Some(&slot) = self.slots.get(&id) {
            let device = &mut self.touch(slot).device;
            device.instrument.install(installed);
            device.service = Service::Serving;
            return (slot, false);
        }
        let slot = self.machines.len();
        let record = self.dormant.remove(&id);
        let device = Device::new(
            record.unwrap_or_else(|| empty_record(&id)),
            installed,
            slot,
            now,
        );
        self.machines.push(Machine::new(device));
        self.slots.insert(id, slot);
        self.touched.insert(slot);
        (slot, true)
    }

    /// Has the device stepped, and lends it to be changed first.
    pub fn touch(&mut self, slot: usize) -> &mut Machine {
        self.touched.insert(slot);
        &mut self.machines[slot]
    }

    /// Those that depend on this session.
    pub fn touch_dependents(&mut self, session: &SessionId) {
        let devices = self.machines.iter().map(|it| &it.device);
        let dependents = devices.filter(|device| device.sessions().any(|it| it == session));
        self.touched.extend(dependents.map(|it| it.instrument.slot));
    }

    /// For a change that any device may be waiting for.
    pub fn touch_all(&mut self) {
        self.touched.extend(0..self.machines.len());
    }

    pub fn touch_due(&mut self, now: Instant) {
        let is_due = |slot: &usize| self.machines[*slot].wake_at().is_some_and(|at| at <= now);
        self.touched.extend((0..self.machines.len()).filter(is_due));
    }

    pub fn is_any_touched(&self) -> bool {
        !self.touched.is_empty()
    }

    pub fn advance_touched(&mut self, cx: &mut Context) {
        while let Some(slot) = self.touched.pop_first() {
            self.machines[slot].advance(cx);
        }
    }
}

fn empty_record(id: &DeviceId) -> Record {
    Record::new(id.clone(), Ledger::default(), 0)
}

impl Index<usize> for Devices {
    type Output = Machine;

    fn index(&self, slot: usize) -> &Machine {
        &self.machines[slot]
    }
}
