//! Whether a device's output is on, who owns it, and who has yet to hear that it was cut.

use fabric_schemas::manifest::{Description, same_value};
use fabric_schemas::owner::{Cut, Recipient};
use fabric_schemas::{DeviceId, Labels, LeaseId, Object, ResourceId, SessionId, Timestamp};
use serde::{Deserialize, Serialize};

use super::Ledger;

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
    /// A command switched it on, it was seen on, and it is not meant to go off by itself.
    must_stay_on: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub recipient: Recipient,
    pub session_id: SessionId,
    pub labels: Labels,
    pub lease: Option<LeaseId>,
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

/// What a device's readings say of its safe values.
#[derive(Clone, Debug, PartialEq)]
pub enum Showing {
    Safe,
    /// One field that differs, in words, and whether it is one that changes by itself.
    Away {
        finding: String,
        drifts: bool,
    },
    /// It declares none, or one of them could not be read.
    Unknown,
}

impl Showing {
    pub fn of<'a>(device: &Description, read: impl Fn(&ResourceId) -> Option<&'a Object>) -> Self {
        let declared = &device.fabric.safe_values;
        let mut is_whole = !declared.is_empty();
        for (resource, fields) in declared {
            for (field, safe) in fields {
                match read(resource).and_then(|state| state.get(field)) {
                    Some(value) if same_value(value, safe) => {}
                    Some(value) if !value.is_null() => {
                        let drifting = device.resource(resource).into_iter();
                        let mut drifting = drifting.flat_map(|it| &it.hash_exclusions);
                        return Self::Away {
                            finding: format!("{field} reads {value}, not {safe}"),
                            drifts: drifting
                                .any(|pointer| pointer.trim_start_matches('/') == field),
                        };
                    }
                    _ => is_whole = false,
                }
            }
        }
        if is_whole { Self::Safe } else { Self::Unknown }
    }
}

/// What a command that has ended was meant to do to the output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Aim {
    /// It set a field that has a safe value to another.
    On,
    /// It wrote other fields, or safe values.
    Setting,
    /// An action, of which the bench cannot tell.
    Action,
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
        } else if let Some(former) = self.live_owner().map(|it| it.recipient.clone()) {
            if self.earlier.len() == MAX_EARLIER_OWNERS {
                self.earlier.remove(0);
            }
            self.earlier.push(former);
        }
        self.earlier.retain(|earlier| *earlier != owner.recipient);
        self.on_since.get_or_insert(now);
        self.is_set |= !is_long_running;
        self.owner = Some(owner);
    }

    /// Takes what the device shows after a command. True if the command switched it off: the
    /// caller then tells those who counted on it, and calls [`Self::note_off`].
    pub fn after_command(&mut self, aim: Aim, showing: &Showing) -> bool {
        match (aim, showing) {
            (Aim::On, Showing::Away { drifts, .. }) => self.must_stay_on = !drifts,
            (Aim::Setting | Aim::Action, Showing::Safe) => return true,
            (Aim::Action, _) => self.must_stay_on = false,
            _ => {}
        }
        self.is_set |= self.owner.is_some();
        false
    }

    /// Whether it is a cut if the device shows its safe values with no command at work.
    pub fn must_stay_on(&self) -> bool {
        self.must_stay_on
    }

    pub fn note_off(&mut self) {
        (self.on_since, self.must_stay_on) = (None, false);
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
