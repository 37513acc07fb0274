//! Putting a configuration into service: at the start, and at each reload.

use std::collections::BTreeMap;
use std::sync::Arc;

use fabric_schemas::manifest::WhenAbandoned;
use fabric_schemas::{Code, DeviceId, MhsError};
use futures::future::join_all;
use serde::Serialize;

use super::renaming::{Places, follow_instruments, is_same_place};
use super::{Bench, Fitted};
use crate::device::{Device, Live, Seat, record_removal};
use crate::fitting::Fitting;

/// What a reload did.
#[derive(Debug, Default, Serialize)]
pub struct Changes {
    pub added: Vec<DeviceId>,
    pub changed: Vec<DeviceId>,
    pub removed: Vec<DeviceId>,
    /// Of the changed and the removed. The record says whether each reached it.
    pub sent_to_safe_state: Vec<DeviceId>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.added.is_empty() && self.changed.is_empty() && self.removed.is_empty()
    }
}

type Devices = BTreeMap<DeviceId, Arc<Device>>;

impl Bench {
    fn id_of(&self, fitting: &Fitting) -> DeviceId {
        self.context
            .endpoint_id
            .device(&self.context.name, &fitting.name)
    }

    fn places(&self, fittings: &[Fitting]) -> Places {
        let place = |it: &Fitting| it.configuration.place.clone();
        fittings
            .iter()
            .map(|it| (self.id_of(it), place(it)))
            .collect()
    }

    fn alter(&self, change: impl FnOnce(&mut Devices)) {
        let mut fitted = self.fitted.write();
        let mut devices = fitted.devices.clone();
        change(&mut devices);
        let manifests = devices
            .iter()
            .map(|(id, device)| (id.clone(), device.manifest.clone()));
        let directory = Arc::new(manifests.collect());
        *fitted = Arc::new(Fitted { devices, directory });
    }

    pub(super) async fn fit_first(&self, fittings: Vec<Fitting>) {
        let (mut seats, mut devices) = (self.seats.lock().await, Devices::new());
        let places = self.places(&fittings);
        for (id, seat) in seats.iter().filter(|(id, _)| !places.contains_key(*id)) {
            seat.update(|live| record_removal(&self.context, id, live));
        }
        follow_instruments(&self.context, &mut seats, &places);
        for fitting in fittings {
            let id = self.id_of(&fitting);
            let seat = seats.entry(id.clone()).or_default();
            devices.insert(
                id,
                seat.update(|live| Device::seated(&self.context, fitting, seat, live)),
            );
        }
        join_all(devices.values().map(|device| device.wake())).await;
        self.alter(|fitted| *fitted = devices);
    }

    /// Touches only the devices whose configuration differs. If one of those is at work,
    /// nothing changes.
    pub async fn refit(&self, fittings: Vec<Fitting>) -> Result<Changes, MhsError> {
        let mut seats = self.seats.lock().await;
        self.context.continuity.borrow().check()?;
        let mut leaving = self.fitted.read().devices.clone();
        let (mut coming, places) = (BTreeMap::new(), self.places(&fittings));
        for mut fitting in fittings {
            let id = self.id_of(&fitting);
            let former = leaving
                .get(&id)
                .filter(|former| !former.driver.is_quarantined());
            match former.map(|former| (&former.configuration, &former.driver)) {
                Some((same, _)) if same.digest == fitting.configuration.digest => {
                    leaving.remove(&id);
                    continue;
                }
                // Its connection stays open, and a simulated device keeps its state.
                Some((former, driver)) if former.wiring == fitting.configuration.wiring => {
                    fitting.driver = driver.clone();
                }
                _ => {}
            }
            coming.insert(id, fitting);
        }

        let held = Held::all(&leaving)?;
        let keeps_driver = |device: &Device| {
            (coming.get(device.id())).is_some_and(|it| Arc::ptr_eq(&it.driver, &device.driver))
        };
        // Its successor at the same address guards it from here on.
        let is_held_over = |device: &Device| {
            coming.get(device.id()).is_some_and(|it| {
                it.rules.contract.description().fabric.when_abandoned == WhenAbandoned::Hold
                    && is_same_place(&it.configuration.place, &device.configuration.place)
            })
        };
        let abandoned = (leaving.values()).filter(|it| !keeps_driver(it) && !is_held_over(it));
        let secured = join_all(abandoned.map(make_safe)).await;

        let mut changes = Changes {
            sent_to_safe_state: secured.into_iter().flatten().collect(),
            ..Changes::default()
        };
        let (mut fresh, mut tickets) = (Vec::new(), Vec::new());
        for (id, former) in leaving.iter().filter(|(id, _)| !coming.contains_key(*id)) {
            former.update(|live| {
                former.retired.cancel();
                tickets.extend(record_removal(&self.context, id, live));
                self.alter(|devices| drop(devices.remove(id)));
            });
            changes.removed.push(id.clone());
        }
        follow_instruments(&self.context, &mut seats, &places);
        for (id, fitting) in coming {
            let (seat, former) = (seats.entry(id.clone()).or_default(), leaving.get(&id));
            fresh.push(seat.update(|live| {
                former.iter().for_each(|former| former.retired.cancel());
                let device = Device::seated(&self.context, fitting, seat, live);
                // No revision that was read under the old configuration is current.
                live.revision += u64::from(device.driver.recording().is_none());
                tickets.push(device.introduce(live, None));
                self.alter(|devices| drop(devices.insert(id.clone(), device.clone())));
                device
            }));
            match former {
                Some(_) => changes.changed.push(id),
                None => changes.added.push(id),
            }
        }
        // The old drivers let go of their ports before the new ones open them.
        drop((held, leaving));
        tokio::task::yield_now().await;
        self.context.untold.send_if_modified(|untold| {
            *untold |= !changes.is_empty();
            *untold
        });
        join_all(fresh.iter().map(|device| device.wake())).await;
        let cut = join_all(fresh.iter().map(|device| device.was_beyond_limits())).await;
        for (device, _) in fresh.iter().zip(cut).filter(|(_, is_cut)| *is_cut) {
            if !changes.sent_to_safe_state.contains(device.id()) {
                changes.sent_to_safe_state.push(device.id().clone());
            }
        }
        for mut ticket in tickets {
            ticket.written().await?;
        }
        Ok(changes)
    }
}

/// Nobody would guard what its driver has switched on. If this fails, the safe state stays owed.
/// It returns the device's id if there was cause.
async fn make_safe(device: &Arc<Device>) -> Option<DeviceId> {
    let is_driven = device.live().ledger.driven.is_some() && !device.holds_when_abandoned();
    (is_driven || device.needs_its_bench().await).then_some(())?;
    let reason = "the device is being removed, or given another profile or address";
    device.secure(device.unasked(reason)).await;
    Some(device.id().clone())
}

/// Keeps new commands away from some devices, while it lives.
struct Held(Vec<Arc<Seat>>);

impl Held {
    fn all(devices: &Devices) -> Result<Self, MhsError> {
        let mut held = Self(Vec::new());
        for (id, device) in devices {
            held.0.push(device.seat.clone());
            let is_idle = device.update(|live: &mut Live| {
                live.is_refitting = true;
                live.open.is_empty()
            });
            if !is_idle {
                let message = format!("{id} would change, and is carrying out a command");
                return Err(MhsError::new(Code::DeviceBusy, message)
                    .remedy("Reload when it has finished, or cancel its work first."));
            }
        }
        Ok(held)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        (self.0.iter()).for_each(|seat| seat.update(|live| live.is_refitting = false));
    }
}
