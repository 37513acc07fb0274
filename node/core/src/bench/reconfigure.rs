//! Putting a configuration into service: at the start, and at each reload.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_schemas::{CapabilityId, Code, DeviceId, MhsError};
use serde_json::json;

use super::devices::Devices;
use crate::action::{Action, Changes, Report};
use crate::config::{DeviceConfig, Installed};
use crate::context::{Context, Ticket};
use crate::device::{Record, Service};
use crate::envelope::Ledger;
use crate::journal::{Entry, Filing};
use crate::machine::Machine;
use crate::monitor::{Departure, Monitor, introduce};
use crate::safety::owner;

/// The old drivers let go of their ports before the new ones open them.
const HANDOVER: Duration = Duration::from_millis(10);
/// How long a reload's answer waits for the new limits to be checked. That is done all the same.
const LIMITS_PATIENCE: Duration = Duration::from_secs(5);

type Configs = BTreeMap<DeviceId, DeviceConfig>;

fn by_id(configs: Vec<DeviceConfig>, cx: &Context) -> Configs {
    let identity = &cx.identity;
    let id = |it: &DeviceConfig| identity.endpoint_id.device(&identity.name, &it.name);
    configs.into_iter().map(|it| (id(&it), it)).collect()
}

/// The bench's first configuration of this run.
pub fn configure(devices: &mut Devices, configs: Vec<DeviceConfig>, cx: &mut Context) {
    let configs = by_id(configs, cx);
    let known = Vec::from_iter(devices.records().map(|it| it.id().clone()));
    for id in known.iter().filter(|id| !configs.contains_key(*id)) {
        record_removal(devices.record_mut(id), cx);
    }
    follow_instruments(devices, &configs, cx);
    for (id, config) in configs {
        install(devices, &id, config, cx.now.instant, cx);
    }
}

/// It touches only the devices whose configuration differs.
pub struct Reload {
    configs: Configs,
    /// The devices that are changed or removed.
    leaving: Vec<usize>,
    /// The devices that are changed or added, once they are in service.
    fresh: Vec<usize>,
    changes: Changes,
    phase: Phase,
}

enum Phase {
    Departing,
    Starting,
    CheckingLimits { give_up: Instant },
    Recording(Ticket),
}

impl Reload {
    /// If a device that would change is at work, nothing changes.
    pub fn begin(
        devices: &mut Devices,
        configs: Vec<DeviceConfig>,
        cx: &mut Context,
    ) -> Result<Self, MhsError> {
        cx.check_journal()?;
        let configs = by_id(configs, cx);
        let mut leaving = Vec::new();
        for device in devices.serving() {
            let (id, old) = (device.id(), &device.installed().config);
            if (configs.get(id))
                .is_some_and(|it| (it.digest, it.driver) == (old.digest, old.driver))
            {
                continue;
            }
            if !device.open.is_empty() {
                let message = format!("{id} would change, and is carrying out a command");
                return Err(MhsError::new(Code::DeviceBusy, message)
                    .remedy("Reload when it has finished, or cancel its work first."));
            }
            leaving.push(device.instrument.slot);
        }
        for slot in &leaving {
            let machine = devices.touch(*slot);
            let device = &mut machine.device;
            device.service = Service::Reloading;
            let old = &device.installed().config;
            // With the same driver, or at the same address if it holds, its successor guards it.
            let stays_guarded = configs.get(device.id()).is_some_and(|new| {
                let is_held_over = new.holds_when_abandoned() && new.is_at(old.place.as_ref());
                new.driver == old.driver || is_held_over
            });
            if !stays_guarded {
                machine.departure = Some(Departure::for_reload(device, cx));
            }
        }
        Ok(Self {
            configs,
            leaving,
            fresh: Vec::new(),
            changes: Changes::default(),
            phase: Phase::Departing,
        })
    }

    pub fn poll(
        &mut self,
        devices: &mut Devices,
        cx: &mut Context,
    ) -> Option<Result<Changes, MhsError>> {
        loop {
            let mut fresh = self.fresh.iter().map(|slot| &devices[*slot]);
            self.phase = match &mut self.phase {
                Phase::Departing => {
                    let mut leaving = self.leaving.iter().map(|slot| &devices[*slot]);
                    if !leaving.all(|it| can_swap(it, &self.configs)) {
                        return None;
                    }
                    self.swap(devices, cx);
                    if self.changes.is_empty() {
                        return Some(Ok(Changes::default()));
                    }
                    Phase::Starting
                }
                Phase::Starting => {
                    let mut monitors = fresh.flat_map(|it| &it.monitor);
                    monitors.all(Monitor::is_ready).then_some(())?;
                    let give_up = cx.after(LIMITS_PATIENCE);
                    Phase::CheckingLimits { give_up }
                }
                Phase::CheckingLimits { give_up } => {
                    let was_cut = |it: &Machine| it.monitor.as_ref()?.was_beyond_limits();
                    let may_be_cut = |it: &Machine| it.device.ledger().output.may_be_on();
                    if fresh
                        .clone()
                        .any(|it| was_cut(it).is_none() && may_be_cut(it))
                    {
                        cx.wait_until(*give_up)?;
                    }
                    let secured = &mut self.changes.sent_to_safe_state;
                    while let Some(cut) = fresh.find(|it| was_cut(it) == Some(true)) {
                        if !secured.contains(cut.device.id()) {
                            secured.push(cut.device.id().clone());
                        }
                    }
                    Phase::Recording(cx.commit(Entry::Checkpoint))
                }
                Phase::Recording(ticket) => {
                    let written = ticket.poll(cx)?;
                    return Some(written.map(|()| std::mem::take(&mut self.changes)));
                }
            };
        }
    }

    /// Takes the old configurations out of service, and puts the new ones in.
    fn swap(&mut self, devices: &mut Devices, cx: &mut Context) {
        for slot in &self.leaving {
            let machine = devices.touch(*slot);
            let departure = machine.departure.take();
            let (id, driver) = (
                machine.device.id().clone(),
                machine.device.installed().config.driver,
            );
            if departure.and_then(|it| it.was_secured()) == Some(true) {
                self.changes.sent_to_safe_state.push(id.clone());
            }
            let successor = self.configs.get(&id);
            if successor.is_none_or(|it| it.driver != driver) {
                cx.emit(Action::DropDriver(driver));
            }
            if successor.is_none() {
                machine.monitor = None;
                machine.device.service = Service::Removed;
                machine.device.record.ledger_mut().cuts = cx.cuts.unload(&id);
                record_removal(&mut machine.device.record, cx);
                self.changes.removed.push(id);
            }
        }
        follow_instruments(devices, &self.configs, cx);
        for (id, config) in std::mem::take(&mut self.configs) {
            match devices.slot(&id, cx) {
                Ok(slot) if self.leaving.contains(&slot) => self.changes.changed.push(id.clone()),
                Ok(_) => continue,
                Err(_) => self.changes.added.push(id.clone()),
            }
            // No revision that was read under the old configuration is current.
            let skips_revision = config.recorded_revision.is_none();
            let slot = install(devices, &id, config, cx.after(HANDOVER), cx);
            let device = &mut devices.touch(slot).device;
            device.record.revision += u64::from(skips_revision);
            let introduction = introduce(device, None, cx);
            device.record.save(introduction, cx);
            self.fresh.push(slot);
        }
        if !self.changes.is_empty() {
            cx.emit(Action::DevicesChanged);
        }
    }
}

/// Whatever makes a device safer ends under the configuration, and on the driver, that it began
/// with. A run of the stop path goes on after its departure has stopped waiting for it.
fn can_swap(machine: &Machine, configs: &Configs) -> bool {
    let device = &machine.device;
    let driver = device.installed().config.driver;
    let keeps_driver = (configs.get(device.id())).is_some_and(|it| it.driver == driver);
    let has_urgent_work = (device.open.iter()).any(|it| it.class.urgent && !it.has_ended());
    machine.has_departed() && !has_urgent_work && (keeps_driver || !device.stop_path.is_running())
}

fn install(
    devices: &mut Devices,
    id: &DeviceId,
    config: DeviceConfig,
    start_at: Instant,
    cx: &mut Context,
) -> usize {
    let contract = &config.rules.contract;
    let record = devices.record_mut(id);
    record.revision = config.recorded_revision.unwrap_or(record.revision);
    let ledger = record.ledger_mut();
    let known = (ledger.instance).filter(|(served, _)| *served == contract.digest());
    let was_in_use = ledger.instance.is_some() || ledger.driven.is_some();
    ledger.limits_unchecked |= known.is_none() && was_in_use;
    cx.cuts.load(std::mem::take(&mut ledger.cuts));

    let instance_id = known.map_or_else(|| cx.new_id(), |(_, instance_id)| instance_id);
    let manifest = Arc::new(contract.manifest(id.clone(), instance_id));
    let installed = Arc::new(Installed { config, manifest });
    let (slot, is_first) = devices.install(installed, cx.now.instant);
    let machine = devices.touch(slot);
    owner::resume(&mut machine.device, is_first, cx);
    machine.monitor = Some(Monitor::new(&machine.device, start_at, cx));
    slot
}

/// Does nothing if the record has been told already.
fn record_removal(record: &mut Record, cx: &mut Context) {
    let Some(configuration) = record.ledger_mut().configuration.take() else {
        return;
    };
    let mut receipt = record.own_receipt(configuration, CapabilityId::REMOVED, json!({}), cx);
    receipt.output = Some(json!({
        "may_be_on": record.ledger().output.may_be_on(),
        "safe_state_owed": record.ledger().owes_safe_state,
    }));
    receipt.state_revision_before = Some(record.revision);
    receipt.state_revision_after = Some(record.revision);
    record.save(Entry::receipt(receipt, Filing::Note), cx);
}

/// A stop, a lockout, a budget and an unknown outcome belong to the instrument, not to its name.
/// So a device that is new at its place takes over what held back the names that have left it.
fn follow_instruments(devices: &mut Devices, configs: &Configs, cx: &mut Context) {
    let is_at = |config: &DeviceConfig, ledger: &Ledger| config.is_at(ledger.place.as_ref());
    let departed = devices.records().filter(|record| {
        let stays = (configs.get(record.id())).is_some_and(|it| is_at(it, record.ledger()));
        record.ledger().place.is_some() && !stays
    });
    let mut departed = Vec::from_iter(departed.map(|it| (it.id().clone(), it.ledger().clone())));
    // An alarm has one device. So a name that stays in service, as when two swap ports, keeps its own.
    for (_, ledger) in departed.iter_mut().filter(|it| configs.contains_key(&it.0)) {
        ledger.alarms.clear();
    }

    let mut succeeded = BTreeSet::new();
    for (id, config) in configs {
        let record = devices.record_mut(id);
        let is_new_here = !is_at(config, record.ledger());
        for (former_id, former) in &departed {
            if is_new_here && is_at(config, former) {
                let warning = format!("it takes over the instrument of {former_id}");
                cx.report(Report::Warning(id.clone(), warning));
                record.ledger_mut().succeed(former_id, former, cx.new_id());
                succeeded.insert(former_id);
            }
        }
        if record.ledger().place != config.place {
            record.ledger_mut().place.clone_from(&config.place);
            record.save(Entry::Checkpoint, cx);
        }
    }
    // Last, so that a crash in between leaves a latch with both names and not with neither.
    for id in succeeded
        .into_iter()
        .filter(|id| !configs.contains_key(*id))
    {
        let record = devices.record_mut(id);
        record.ledger_mut().vacate();
        record.save(Entry::Checkpoint, cx);
    }
}
