//! Whether a device's output is on, who owns it, and who has yet to hear that it was cut.

use std::collections::BTreeSet;

use fabric_schemas::owner::{Cut, Recipient};
use fabric_schemas::{DeviceId, Labels, LeaseId, SessionId, Timestamp};
use serde::{Deserialize, Serialize};

use super::Ledger;
use super::showing::{Field, Showing};

/// Past these, the oldest makes way.
const MAX_EARLIER_OWNERS: usize = 8;
const MAX_UNTOLD_CUTS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Output {
    /// Present while the device is away from its safe state, as far as the bench knows.
    pub on_since: Option<Timestamp>,
    pub owner: Option<Owner>,
    /// Owners whose output another session took over. They still count on it.
    earlier: Vec<Recipient>,
    /// A command has left something set. A device that shows its safe values may just be slow, or
    /// have an output that no value shows, so only its stop path clears this.
    is_set: bool,
    /// Fields that a command set away from their safe value. It is a cut if one goes back by itself.
    switches: BTreeSet<Field>,
    /// Those that it set, and that have yet to be seen away.
    rising: BTreeSet<Field>,
    /// Like `switches`, for those that were only seen to be away after a command, such as a status.
    indicators: BTreeSet<Field>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub recipient: Recipient,
    pub session_id: SessionId,
    pub labels: Labels,
    pub lease: Option<LeaseId>,
    /// One that its session took after the command. Releasing it does not end the ownership.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub later_lease: Option<LeaseId>,
    pub is_plan: bool,
    /// Its session is one of the bench's own endpoint, and does not survive a restart.
    pub is_local: bool,
    /// When its session ends, on the bench's running-time clock. It is read after a restart.
    pub session_ends_ms: u64,
    /// Present once it has ended, and the output was left as it was.
    pub left: Option<Left>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Left {
    pub at: Timestamp,
    pub in_order: bool,
}

/// What a command set, of the fields that have a safe value.
pub struct Aim {
    pub switched_on: BTreeSet<Field>,
    pub made_safe: BTreeSet<Field>,
    /// An action can switch anything on or off, whatever its input.
    pub is_action: bool,
    /// It ran for so long that a switch which went off meanwhile more likely tripped.
    pub is_long_running: bool,
}

impl Output {
    /// Whether the stop path has anything to undo.
    pub fn may_be_on(&self) -> bool {
        self.is_set || self.on_since.is_some()
    }

    /// The owner, unless it has ended.
    pub fn live_owner(&self) -> Option<&Owner> {
        self.owner.as_ref().filter(|owner| owner.left.is_none())
    }

    /// For a command that is being dispatched. It counts as on until a reading says otherwise.
    pub fn take_over(&mut self, owner: Owner, is_long_running: bool, now: Timestamp) {
        if self.on_since.is_none() {
            self.earlier.clear();
        } else if let Some(former) = self.owner.as_ref().map(|it| it.recipient.clone()) {
            if self.earlier.len() == MAX_EARLIER_OWNERS {
                self.earlier.remove(0);
            }
            self.earlier.push(former);
        }
        self.earlier.retain(|it| !it.includes(&owner.recipient));
        self.on_since.get_or_insert(now);
        self.is_set |= !is_long_running;
        self.owner = Some(owner);
    }

    /// Takes what the device shows after a command. True if the command switched off something
    /// that others may count on: the caller then tells them.
    pub fn after_command(&mut self, aim: &Aim, was_unowned: bool, showing: &Showing) -> bool {
        let mut is_cut = aim.made_safe.iter().any(|field| self.watches(field));
        if aim.is_action || !aim.made_safe.is_empty() {
            let switches = aim.is_long_running.then(|| self.switches.clone());
            let has_gone_off = !self.take_tripped(showing).is_empty();
            self.switches.extend(switches.into_iter().flatten());
            if is_cut {
                // An indicator may take its time to follow its switch.
                self.indicators.clear();
                self.switches.retain(|it| !aim.made_safe.contains(it));
            }
            let has_tripped = !self.switches.is_disjoint(&showing.safe);
            let is_all_off = showing.is_safe() && aim.switched_on.is_empty();
            is_cut |= (has_gone_off || is_all_off) && !has_tripped;
        }
        self.rising.retain(|it| !aim.made_safe.contains(it));
        self.rising.extend(aim.switched_on.iter().cloned());
        self.note_risen(showing);
        let may_switch_on = aim.is_action || was_unowned || !aim.switched_on.is_empty();
        if may_switch_on && aim.made_safe.is_empty() {
            self.watch(showing);
        }
        self.is_set |= self.owner.is_some() && !showing.is_safe();
        is_cut
    }

    /// True if a field that a command switched on has come on since the last look.
    pub fn note_risen(&mut self, showing: &Showing) -> bool {
        let risen = Vec::from_iter(self.rising.intersection(&showing.steady).cloned());
        self.rising.retain(|it| !risen.contains(it));
        self.switches.extend(risen.iter().cloned());
        !risen.is_empty()
    }

    fn watches(&self, field: &Field) -> bool {
        self.switches.contains(field) || self.indicators.contains(field)
    }

    fn watch(&mut self, showing: &Showing) {
        let others = showing.steady.difference(&self.switches);
        self.indicators.extend(others.cloned());
    }

    /// The watched fields that are back at their safe values. They are watched no longer.
    pub fn take_tripped(&mut self, showing: &Showing) -> Vec<Field> {
        let tripped = showing.safe.iter().filter(|field| self.watches(field));
        let tripped = Vec::from_iter(tripped.cloned());
        self.switches.retain(|it| !tripped.contains(it));
        self.indicators.retain(|it| !tripped.contains(it));
        tripped
    }

    /// It was found on. Soon after a command, that is a slow instrument following it. Later it is
    /// somebody at the panel, and not whoever once left the device.
    pub fn note_on(&mut self, showing: &Showing, follows_command: bool, now: Timestamp) {
        if follows_command && self.is_set {
            self.watch(showing);
        } else if self.live_owner().is_none() {
            self.owner = None;
        }
        self.on_since = Some(now);
    }

    pub fn note_off(&mut self) {
        self.on_since = None;
        if !self.is_set {
            *self = Self::default();
        }
    }

    /// The owner has ended, and the device stays as it is.
    pub fn leave(&mut self, left: Left) {
        if let Some(owner) = &mut self.owner {
            (owner.left, owner.recipient.client) = (Some(left), None);
        }
    }
}

impl Ledger {
    /// Notes that the output is going off. `asker` wanted that, so need not be told.
    /// None if it was off, or nobody else counted on it.
    pub fn cut(
        &mut self,
        device: &DeviceId,
        cause: &str,
        asker: Option<&Recipient>,
        by_stop: bool,
        now: Timestamp,
    ) -> Option<Cut> {
        let output = &self.output;
        let owner = output.on_since.and(output.owner.as_ref())?;
        let mut untold = Vec::from_iter(output.earlier.iter().chain([&owner.recipient]).cloned());
        untold.retain(|it| asker.is_none_or(|asker| !it.includes(asker)));
        if untold.is_empty() {
            return None;
        }
        // Work that was only running says in its own receipt that it was cut short. And a cut
        // that is repeated until the instrument confirms it is one cut.
        untold.retain(|it| output.is_set && !self.cuts.iter().any(|cut| cut.untold.contains(it)));
        let cut = Cut {
            device_id: device.clone(),
            at: now,
            cause: cause.to_owned(),
            principal: owner.recipient.principal.clone(),
            by_stop,
            unconfirmed: self.owes_safe_state,
            untold,
        };
        if !cut.untold.is_empty() {
            if self.cuts.len() == MAX_UNTOLD_CUTS {
                self.cuts.remove(0);
            }
            self.cuts.push(cut.clone());
        }
        self.last_cut = Some(Cut {
            untold: Vec::new(),
            ..cut.clone()
        });
        Some(cut)
    }

    /// The instrument has confirmed the safe state that its cuts were waiting for.
    pub fn confirm_cuts(&mut self) {
        let cuts = self.cuts.iter_mut().chain(&mut self.last_cut);
        cuts.for_each(|cut| cut.unconfirmed = false);
    }

    /// `caller` has heard of the cuts that `is_meant`. True if that is a change.
    pub fn mark_told(&mut self, caller: &Recipient, is_meant: impl Fn(&Cut) -> bool) -> bool {
        let mut changed = false;
        for cut in self.cuts.iter_mut().filter(|cut| is_meant(cut)) {
            changed |= cut.untold.iter().any(|it| it.includes(caller));
            cut.untold.retain(|it| !it.includes(caller));
        }
        self.cuts.retain(|cut| !cut.untold.is_empty());
        changed
    }
}
