//! The cuts at a bench that somebody has yet to hear of (P11).

use std::collections::BTreeSet;

use fabric_schemas::DeviceId;
use fabric_schemas::owner::{Cut, Recipient};

/// Past this, a device's oldest cut makes way.
const MAX_PER_DEVICE: usize = 16;

/// One list for all devices, because an owner is told at its next command to any of them.
/// Each cut is saved with its own device's ledger.
#[derive(Debug, Default)]
pub struct UntoldCuts {
    cuts: Vec<Cut>,
    /// The devices whose cuts have changed since their ledgers were saved.
    unsaved: BTreeSet<DeviceId>,
}

impl UntoldCuts {
    pub fn is_empty(&self) -> bool {
        self.cuts.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Cut> {
        self.cuts.iter()
    }

    pub fn of<'a>(&'a self, device: &'a DeviceId) -> impl Iterator<Item = &'a Cut> {
        self.iter().filter(move |cut| cut.device_id == *device)
    }

    /// A cut that is repeated until the instrument confirms it is one cut. So whoever has yet to
    /// hear of an earlier one on this device is taken off `cut`.
    pub fn add(&mut self, cut: &mut Cut) {
        let device = &cut.device_id;
        let is_listed = |it: &Recipient| self.of(device).any(|cut| cut.untold.contains(it));
        cut.untold.retain(|it| !is_listed(it));
        if cut.untold.is_empty() {
            return;
        }
        if self.of(device).count() >= MAX_PER_DEVICE
            && let Some(oldest) = self.cuts.iter().position(|it| it.device_id == *device)
        {
            self.cuts.remove(oldest);
        }
        self.cuts.push(cut.clone());
        self.unsaved.insert(device.clone());
    }

    /// The instrument has confirmed the safe state that its cuts were waiting for.
    pub fn confirm(&mut self, device: &DeviceId) {
        for cut in &mut self.cuts {
            if cut.device_id == *device && std::mem::take(&mut cut.unconfirmed) {
                self.unsaved.insert(device.clone());
            }
        }
    }

    /// `caller` has heard of the cuts that `is_meant`.
    pub fn mark_told(&mut self, caller: &Recipient, is_meant: impl Fn(&Cut) -> bool) {
        for cut in &mut self.cuts {
            if is_meant(cut) && cut.untold.iter().any(|it| it.includes(caller)) {
                cut.untold.retain(|it| !it.includes(caller));
                self.unsaved.insert(cut.device_id.clone());
            }
        }
        self.cuts.retain(|cut| !cut.untold.is_empty());
    }

    /// Takes the saved cuts of a device that enters service.
    pub fn load(&mut self, saved: Vec<Cut>) {
        self.cuts.extend(saved);
    }

    /// Gives up the cuts of a device that leaves service.
    pub fn unload(&mut self, device: &DeviceId) -> Vec<Cut> {
        let own = self.cuts.extract_if(.., |cut| cut.device_id == *device);
        own.collect()
    }

    pub fn unsaved(&self) -> Option<&DeviceId> {
        self.unsaved.first()
    }

    /// True if the device's cuts have changed since the last call.
    pub fn take_unsaved(&mut self, device: &DeviceId) -> bool {
        self.unsaved.remove(device)
    }
}
