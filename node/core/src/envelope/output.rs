//! Whether a device's output is on, and who owns it.

use std::collections::{BTreeMap, BTreeSet};

use fabric_schemas::owner::{Cut, Recipient};
use fabric_schemas::{DeviceId, Labels, LeaseId, SessionId, Timestamp};
use serde::{Deserialize, Serialize};

use super::Ledger;
use super::showing::{Field, Showing};

/// Past this, the oldest makes way.
const MAX_EARLIER_OWNERS: usize = 8;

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
    /// It is a cut if one of these goes back to its safe value by itself.
    #[serde(flatten)]
    watched: Watched,
}

/// Why a field is watched.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    /// A command set it away from its safe value, and it has yet to be seen there.
    Rising,
    /// A command set it away from its safe value.
    Switch,
    /// It was only seen to be away after a command, as a status is.
    Indicator,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredWatched", into = "StoredWatched")]
struct Watched(BTreeMap<Field, Role>);

/// As the journal's format has it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredWatched {
    switches: Vec<Field>,
    rising: Vec<Field>,
    indicators: Vec<Field>,
}

impl From<StoredWatched> for Watched {
    fn from(stored: StoredWatched) -> Self {
        let with = |fields: Vec<Field>, role| fields.into_iter().map(move |it| (it, role));
        let roles = with(stored.indicators, Role::Indicator)
            .chain(with(stored.rising, Role::Rising))
            .chain(with(stored.switches, Role::Switch));
        Self(roles.collect())
    }
}

impl From<Watched> for StoredWatched {
    fn from(watched: Watched) -> Self {
        let mut stored = Self::default();
        for (field, role) in watched.0 {
            match role {
                Role::Rising => stored.rising.push(field),
                Role::Switch => stored.switches.push(field),
                Role::Indicator => stored.indicators.push(field),
            }
        }
        stored
    }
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
        let is_cut = (aim.is_action || !aim.made_safe.is_empty()) && self.switch_off(aim, showing);
        for field in &aim.switched_on {
            if self.role(field) != Some(Role::Switch) {
                self.watched.0.insert(field.clone(), Role::Rising);
            }
        }
        self.note_risen(showing);
        let may_switch_on = aim.is_action || was_unowned || !aim.switched_on.is_empty();
        if may_switch_on && aim.made_safe.is_empty() {
            self.watch(showing);
        }
        self.is_set |= self.owner.is_some() && !showing.is_safe();
        is_cut
    }

    /// Stops watching what the command accounts for having gone off. True if that is a cut.
    fn switch_off(&mut self, aim: &Aim, showing: &Showing) -> bool {
        let is_aimed = aim.made_safe.iter().any(|field| self.is_on(field));
        let has_gone_off = showing.safe().any(|field| self.is_on(field));
        self.watched.0.retain(|field, role| {
            let is_off = showing.safe().any(|it| it == field);
            match role {
                _ if aim.made_safe.contains(field) => false,
                Role::Rising => true,
                // After long work it stays, to be recorded as a trip.
                Role::Switch => !is_off || aim.is_long_running,
                // It may take its time to follow its switch.
                Role::Indicator => !is_off && !is_aimed,
            }
        });
        let has_tripped = showing.safe().any(|field| self.is_on(field));
        let is_all_off = showing.is_safe() && aim.switched_on.is_empty();
        is_aimed || (has_gone_off || is_all_off) && !has_tripped
    }

    fn role(&self, field: &Field) -> Option<Role> {
        self.watched.0.get(field).copied()
    }

    /// A command set it away from its safe value, and it has been seen there.
    pub fn is_switched_on(&self, field: &Field) -> bool {
        self.role(field) == Some(Role::Switch)
    }

    /// It is watched, and has been seen away from its safe value.
    fn is_on(&self, field: &Field) -> bool {
        self.role(field).is_some_and(|role| role != Role::Rising)
    }

    /// True if a field that a command switched on has come on since the last look.
    pub fn note_risen(&mut self, showing: &Showing) -> bool {
        let mut has_risen = false;
        for field in showing.steady() {
            if let Some(role @ Role::Rising) = self.watched.0.get_mut(field) {
                *role = Role::Switch;
                has_risen = true;
            }
        }
        has_risen
    }

    fn watch(&mut self, showing: &Showing) {
        for field in showing.steady() {
            (self.watched.0.entry(field.clone())).or_insert(Role::Indicator);
        }
    }

    /// The first watched field that is back at its safe value. None that is stays watched.
    pub fn take_tripped(&mut self, showing: &Showing) -> Option<Field> {
        let mut first = None;
        for field in showing.safe() {
            if self.is_on(field) {
                self.watched.0.remove(field);
                first.get_or_insert_with(|| field.clone());
            }
        }
        first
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
        // Work that was only running says in its own receipt that it was cut short.
        if !output.is_set {
            untold.clear();
        }
        let cut = self.last_cut.insert(Cut {
            device_id: device.clone(),
            at: now,
            cause: cause.to_owned(),
            principal: owner.recipient.principal.clone(),
            by_stop,
            unconfirmed: self.owes_safe_state,
            untold: Vec::new(),
        });
        Some(Cut {
            untold,
            ..cut.clone()
        })
    }
}

#[cfg(test)]
mod tests {
    use fabric_schemas::ResourceId;
    use serde_json::json;

    use super::*;

    #[test]
    fn watched_fields_are_stored_as_three_lists() {
        let stored = json!({
            "on_since": null,
            "owner": null,
            "earlier": [],
            "is_set": true,
            "switches": [["main", "on"]],
            "rising": [["main", "stirring"]],
            "indicators": [["main", "hot"]],
        });
        let output: Output = serde_json::from_value(stored.clone()).unwrap();
        let role = |field: &str| output.role(&(ResourceId::literal("main"), field.to_owned()));
        assert_eq!(
            ["on", "stirring", "hot"].map(role),
            [Role::Switch, Role::Rising, Role::Indicator].map(Some)
        );
        assert_eq!(json!(output), stored);
    }
}
