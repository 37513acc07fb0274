//! What a bench must remember about one device across a restart.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fabric_access::permit::Permit;
use fabric_envelope::contract::BindingContract;
use fabric_envelope::instrument::Place;
use fabric_schemas::alarm::{AlarmAction, AlarmStatus};
use fabric_schemas::manifest::Mode;
use fabric_schemas::owner::Cut;
use fabric_schemas::purpose::Purpose;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::status::ActiveStop;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{CapabilityId, CommandId, DeviceId, Digest, InstanceId};
use fabric_schemas::{ResourceId, StopId, Timestamp};
use serde::{Deserialize, Serialize};

use super::Request;
use super::guards::Swing;
use super::meter::{Draw, Meters};
use super::output::Output;
use super::permit::{SpentPermits, Stub};
use super::standing::Standing;

/// An older stop that is offered again latches again, which errs on the safe side.
const MAX_RECORDED_STOPS: usize = 64;
/// Of the unknown outcomes that hold nothing. Older ones can still be resolved by id.
const MAX_UNSETTLED: usize = 64;
const MAX_SWINGS: usize = 256;
/// Beside a latch's first stop. Past this the oldest makes way; the record has every one.
const MAX_LATER_STOPS: usize = 63;
const MAX_FORMER_IDS: usize = 8;

/// It is saved whole, in the same transaction as the intent or receipt that changed it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// The digest of the description that is served under this instance id.
    pub instance: Option<(Digest, InstanceId)>,
    /// The configuration that the record last got, and its mode. None once it is removed.
    pub configuration: Option<(Digest, Mode)>,
    /// What leads to its instrument. Another name that turns up there takes this ledger over.
    pub place: Option<Place>,
    /// The names under which its instrument's earlier commands are filed, newest first.
    pub former_ids: Vec<DeviceId>,
    /// Its description has changed, and its present values have yet to be held to the new limits.
    pub limits_unchecked: bool,
    pub latch: Option<Latch>,
    pub output: Output,
    /// Those that somebody has yet to be told of. While the device is in service they are in the
    /// bench's [`super::UntoldCuts`], and only the saved copy has them here.
    pub cuts: Vec<Cut>,
    pub last_cut: Option<Cut>,
    /// The stop path must succeed before the device takes another command.
    pub owes_safe_state: bool,
    /// Present if a command has acted since the last safe state, with the interlocks that
    /// gated the short ones: what those switched on may still be on.
    pub driven: Option<BTreeSet<String>>,
    pub unsettled: Vec<Unsettled>,
    /// By id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub alarms: BTreeMap<String, AlarmStatus>,
    /// How often the device has been stopped. A permit holds for one epoch.
    pub stop_epoch: u64,
    pub standing: Standing,
    /// The highest version of the cluster's grants that the bench has been told.
    pub rights_version: u64,
    /// Those that people approved.
    pub(super) permits: SpentPermits,
    /// Anyone can have any number of these, so they must not crowd out the others.
    pub(super) rule_permits: SpentPermits,
    recorded_stops: VecDeque<StopId>,
    /// Stops of the cluster's that have latched the device, and have no receipt yet.
    #[serde(skip_serializing_if = "VecDeque::is_empty")]
    unrecorded_stops: VecDeque<StopOrder>,
    pub(super) meters: Meters,
    /// By resource and state field.
    pub(super) swings: BTreeMap<String, Vec<Swing>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latch {
    #[serde(flatten)]
    pub first: ActiveStop,
    /// The stops that found the device latched.
    #[serde(default)]
    pub later: Vec<ActiveStop>,
    /// How often the instrument has been found out of its safe state since.
    #[serde(default)]
    pub escapes: u64,
    /// A facility stop that the cluster is not known to have committed. It is offered on
    /// every new link, so that it reaches the other benches even if its member is lost.
    pub uncommitted: Option<StopOrder>,
}

/// A command whose outcome is unknown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unsettled {
    pub command_id: CommandId,
    pub capability_id: CapabilityId,
    pub resource: Option<ResourceId>,
    /// Its binding takes no further command until this one is settled.
    pub holds: bool,
    pub disturbance: Disturbance,
}

/// What has touched a resource since a command, and so what a reading can still prove.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Disturbance {
    /// A reading shows whether the command took effect.
    None,
    /// The stop path may have undone it, so a mismatch proves nothing.
    Stopped,
    /// A later command acted on the resource, so no reading proves anything.
    Overwritten,
}

/// What an admitted command entered in the ledger.
#[derive(Debug, Default)]
pub struct Spent {
    draws: Vec<(Draw, u64)>,
    has_swings: bool,
    permit: Option<Stub>,
    /// The ledger differs from before.
    pub changed: bool,
}

impl Latch {
    pub fn stops(&self) -> Vec<ActiveStop> {
        [&self.first]
            .into_iter()
            .chain(&self.later)
            .cloned()
            .collect()
    }
}

impl Ledger {
    pub fn engage(&mut self, order: &StopOrder, now: Timestamp) -> &mut Latch {
        self.stop_epoch += 1;
        self.standing.bar_plan();
        self.add_stop(ActiveStop {
            reason: order.reason.clone(),
            engaged_by: order.principal.id.clone(),
            engaged_at: now,
        })
    }

    fn add_stop(&mut self, stop: ActiveStop) -> &mut Latch {
        if let Some(latch) = &mut self.latch {
            if latch.later.len() == MAX_LATER_STOPS {
                latch.later.remove(0);
            }
            latch.later.push(stop.clone());
        }
        self.latch.get_or_insert_with(|| Latch {
            first: stop,
            later: Vec::new(),
            escapes: 0,
            uncommitted: None,
        })
    }

    /// Takes on all that held the same instrument back under the name `former_id`. What holds
    /// this name back stays too: its own instrument may only have moved to another port.
    pub fn succeed(&mut self, former_id: &DeviceId, former: &Self, handover: InstanceId) {
        let own_stops = self.latch.as_ref().map(Latch::stops).unwrap_or_default();
        let stops = former.latch.iter().flat_map(Latch::stops);
        for stop in stops.filter(|stop| !own_stops.contains(stop)) {
            self.add_stop(stop);
        }
        self.stop_epoch = self.stop_epoch.max(former.stop_epoch) + 1;
        self.owes_safe_state |= former.owes_safe_state;
        if let Some(gates) = &former.driven {
            self.driven.get_or_insert_default().extend(gates.clone());
        }
        if !self.output.may_be_on() {
            self.output = former.output.clone();
        }
        former
            .unsettled
            .iter()
            .for_each(|it| self.add_unknown(it.clone()));
        for (id, alarm) in &former.alarms {
            self.alarms
                .entry(id.clone())
                .or_insert_with(|| alarm.clone());
        }
        self.meters.keep_fuller(&former.meters);
        for (field, swings) in &former.swings {
            self.swings
                .entry(field.clone())
                .or_insert_with(|| swings.clone());
        }
        let custody = &mut self.standing.custody;
        custody.merge(&former.standing.custody);
        custody.handover = Some(handover);
        // A new instance id has the cluster hear of the device afresh, and so of those locks.
        self.instance = None;
        let ids = [former_id].into_iter().chain(&former.former_ids).cloned();
        self.former_ids.splice(0..0, ids);
        self.former_ids.truncate(MAX_FORMER_IDS);
    }

    /// For a name that is out of service, once another has taken its instrument over.
    pub fn vacate(&mut self) {
        *self = Self {
            stop_epoch: self.stop_epoch,
            standing: std::mem::take(&mut self.standing),
            permits: std::mem::take(&mut self.permits),
            rule_permits: std::mem::take(&mut self.rule_permits),
            ..Self::default()
        };
    }

    /// Keeps the order until [`Self::record_stop`].
    pub fn begin_stop(&mut self, order: &StopOrder) {
        self.unrecorded_stops.retain(|it| it.id != order.id);
        if self.unrecorded_stops.len() == MAX_RECORDED_STOPS {
            self.unrecorded_stops.pop_front();
        }
        self.unrecorded_stops.push_back(order.clone());
    }

    pub fn unrecorded_stops(&self) -> Vec<StopOrder> {
        self.unrecorded_stops.iter().cloned().collect()
    }

    /// Call it with the stop's receipt: until that is durable, the stop may be offered again.
    pub fn record_stop(&mut self, id: StopId) {
        if self.recorded_stops.len() == MAX_RECORDED_STOPS {
            self.recorded_stops.pop_front();
        }
        self.recorded_stops.push_back(id);
        self.unrecorded_stops.retain(|order| order.id != id);
    }

    pub fn has_recorded(&self, id: StopId) -> bool {
        self.recorded_stops.contains(&id)
    }

    pub fn demand_safe_state(&mut self) {
        self.owes_safe_state = true;
        for unsettled in &mut self.unsettled {
            unsettled.disturbance = unsettled.disturbance.max(Disturbance::Stopped);
        }
    }

    pub fn reached_safe_state(&mut self) {
        self.owes_safe_state = false;
        self.driven = None;
        self.output = Output::default();
    }

    /// An alarm that keeps the device off. One that stops it goes first.
    pub fn acting_alarm(&self) -> Option<&AlarmStatus> {
        let find = |action| (self.alarms.values()).find(|it| it.present_action() == action);
        find(AlarmAction::Stop).or_else(|| find(AlarmAction::Safe))
    }

    pub fn hold_on(&self, binding: &BindingContract) -> Option<&Unsettled> {
        self.unsettled.iter().find(|unsettled| {
            unsettled.holds
                && unsettled.capability_id == binding.capability_id
                && unsettled.resource.as_ref() == Some(&binding.resource)
        })
    }

    /// What has touched the resource of a command whose outcome is unknown. None if it is not listed.
    pub fn disturbance_of(&self, command_id: CommandId) -> Option<Disturbance> {
        let mut unknown = self.unsettled.iter();
        let found = unknown.find(|it| it.command_id == command_id);
        found.map(|it| it.disturbance)
    }

    pub fn add_unknown(&mut self, command: Unsettled) {
        self.remove_unknown(command.command_id);
        self.unsettled.push(command);
        if self.unsettled.len() > MAX_UNSETTLED
            && let Some(oldest) = self.unsettled.iter().position(|other| !other.holds)
        {
            self.unsettled.remove(oldest);
        }
    }

    pub fn remove_unknown(&mut self, command_id: CommandId) {
        self.unsettled
            .retain(|unsettled| unsettled.command_id != command_id);
    }

    /// Notes that something acted on `resource`, or on all of them. True if that is news.
    pub fn overwrite(&mut self, resource: Option<&ResourceId>) -> bool {
        let mut changed = false;
        for unsettled in &mut self.unsettled {
            if resource.is_none() || unsettled.resource.as_ref() == resource {
                changed |= unsettled.disturbance != Disturbance::Overwritten;
                unsettled.disturbance = Disturbance::Overwritten;
            }
        }
        changed
    }

    pub(super) fn spend(
        &mut self,
        request: Request,
        permit: Option<&Permit>,
        swings: Vec<(String, Swing)>,
        draws: Vec<Draw>,
        now_ms: u64,
    ) -> Spent {
        let mut spent = Spent {
            has_swings: !swings.is_empty(),
            changed: !swings.is_empty() || !draws.is_empty() || permit.is_some(),
            draws: Vec::new(),
            permit: permit.map(Stub::of),
        };
        if let Some(stub) = spent.permit {
            self.spend_permit(stub);
        }
        for draw in draws {
            let expires_ms = self.meters.draw(&draw, now_ms);
            spent.draws.push((draw, expires_ms));
        }
        for (field, mut swing) in swings {
            let history = self.swings.entry(field).or_default();
            history.retain(|earlier| earlier.counts_at(now_ms));
            swing.command_id = Some(request.command.command_id);
            history.push(swing);
            Swing::merge_oldest(history, MAX_SWINGS);
        }
        if request.binding.purpose == Purpose::Effect {
            let before = self.driven.clone();
            let gates = self.driven.get_or_insert_default();
            if !request.binding.long_running {
                gates.extend(request.binding.interlocks.iter().cloned());
            }
            spent.changed |= self.driven != before;
        }
        spent
    }

    /// Gives back what a command drew, because nothing was actuated. True if that is a change.
    pub fn refund(&mut self, command_id: CommandId, spent: &Spent) -> bool {
        for (draw, expires_ms) in &spent.draws {
            self.meters.refund(draw, *expires_ms);
        }
        for history in self.swings.values_mut() {
            history.retain(|swing| swing.command_id != Some(command_id));
        }
        if let Some(stub) = spent.permit {
            self.give_permit_back(stub);
        }
        spent.has_swings || !spent.draws.is_empty() || spent.permit.is_some()
    }

    /// Starts the slew window of a command that has ended, or of all. True if that is a change.
    pub fn end_swings(&mut self, command_id: Option<CommandId>, now_ms: u64) -> bool {
        let mut changed = false;
        for swing in self.swings.values_mut().flatten() {
            if swing.command_id.is_some()
                && (command_id.is_none() || swing.command_id == command_id)
            {
                swing.command_id = None;
                swing.ended_ms = now_ms;
                changed = true;
            }
        }
        changed
    }
}

impl Unsettled {
    pub fn of(unknown: &Receipt, idempotent: bool, disturbance: Disturbance) -> Self {
        Self {
            command_id: unknown.command_id,
            capability_id: unknown.capability_id.clone(),
            resource: unknown.resource_ids.first().cloned(),
            holds: !idempotent,
            disturbance,
        }
    }
}
