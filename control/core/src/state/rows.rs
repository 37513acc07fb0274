//! The state as rows, so that a change rewrites only its own part.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use fabric_access::permit::Permit;
use fabric_access::session::Session;
use fabric_config::topology::Topology;
use fabric_extension::Pins;
use fabric_plan::PlanId;
use fabric_schemas::alarm::AlarmStatus;
use fabric_schemas::manifest::Manifest;
use fabric_schemas::owner::Cut;
use fabric_schemas::{ApprovalId, Name, SessionId, Timestamp};
use serde::{Deserialize, Serialize};

use super::Versions;
use super::{
    Access, Approval, Bench, Facility, Leases, RememberedRequest, RequestId, Roster, StateMachine,
};
use super::{AlarmKey, ReceiverEntry, key_of};
use super::{PlanEntry, PlanProgress, PlanSpec};

/// Its JSON is the name under which the store keeps the row.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RowKey {
    Facility,
    Time,
    Era,
    Roster,
    Access,
    Bench(Name),
    Retired(Name),
    Devices(Name),
    Session(SessionId),
    Approval(ApprovalId),
    Permits,
    Leases,
    Topology,
    Request(RequestId),
    Plan(PlanId),
    #[serde(rename = "course")]
    Progress(PlanId),
    Extensions,
    Report,
    Cuts,
    Alarm(AlarmKey),
    Receiver(Name),
    Versions,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Row {
    Facility(Arc<Facility>),
    Time(Timestamp),
    Era(u64),
    Roster(Arc<Roster>),
    Access(Arc<Access>),
    Bench(Name, Arc<Bench>),
    Retired(Name, Vec<Arc<Bench>>),
    Devices(Name, Vec<Arc<Manifest>>),
    Session(Arc<Session>),
    Approval(Arc<Approval>),
    Permits(Arc<Vec<Permit>>),
    Leases(Arc<Leases>),
    Topology(Arc<Topology>),
    Request(RequestId, RememberedRequest),
    Plan(Arc<PlanSpec>),
    #[serde(rename = "course")]
    Progress(
        PlanId,
        #[serde(deserialize_with = "super::migrated::read_progress")] Arc<PlanProgress>,
    ),
    Extensions(Arc<Pins>),
    Report(Arc<serde_json::Value>),
    Cuts(Arc<VecDeque<Cut>>),
    Alarm(Arc<AlarmStatus>),
    Receiver(Arc<ReceiverEntry>),
    Versions(Arc<Versions>),
}

impl StateMachine {
    /// The row as it stands now, or None if it is gone.
    pub fn row(&self, key: &RowKey) -> Option<Row> {
        let state = &self.state;
        Some(match key {
            RowKey::Facility => Row::Facility(state.facility.clone()?),
            RowKey::Time => Row::Time(state.time),
            RowKey::Era => Row::Era(state.era),
            RowKey::Roster => Row::Roster(state.roster.clone()),
            RowKey::Access => Row::Access(state.access.clone()),
            RowKey::Bench(name) => Row::Bench(name.clone(), state.benches.get(name)?.clone()),
            RowKey::Retired(name) => Row::Retired(name.clone(), state.retired.get(name)?.clone()),
            RowKey::Devices(name) => {
                Row::Devices(name.clone(), state.devices_of(name).cloned().collect())
            }
            RowKey::Session(id) => Row::Session(state.sessions.get(id)?.clone()),
            RowKey::Approval(id) => Row::Approval(state.approvals.get(id)?.clone()),
            RowKey::Permits => Row::Permits(state.permits.clone()),
            RowKey::Leases => Row::Leases(state.leases.clone()),
            RowKey::Versions => Row::Versions(state.versions.clone()),
            RowKey::Alarm(key) => Row::Alarm(state.alarms.get(key)?.clone()),
            RowKey::Receiver(name) => Row::Receiver(state.receivers.get(name)?.clone()),
            RowKey::Cuts => Row::Cuts(state.cuts.clone()),
            RowKey::Topology => Row::Topology(state.topology.clone()),
            RowKey::Extensions => Row::Extensions(state.extensions.clone()),
            RowKey::Report => Row::Report(state.report.clone()?),
            RowKey::Request(id) => Row::Request(*id, self.requests.get(id)?.clone()),
            RowKey::Plan(id) => Row::Plan(state.plans.get(id)?.spec.clone()),
            RowKey::Progress(id) => Row::Progress(*id, state.plans.get(id)?.progress.clone()),
        })
    }
}

impl FromIterator<Row> for StateMachine {
    fn from_iter<I: IntoIterator<Item = Row>>(rows: I) -> Self {
        let mut machine = Self::default();
        let state = &mut machine.state;
        let mut sessions = Vec::new();
        let (mut specs, mut progresses) = (Vec::new(), BTreeMap::new());
        for row in rows {
            match row {
                Row::Facility(facility) => state.facility = Some(facility),
                Row::Time(time) => state.time = time,
                Row::Era(era) => state.era = era,
                Row::Roster(roster) => state.roster = roster,
                Row::Access(access) => state.access = access,
                Row::Bench(name, bench) => {
                    Arc::make_mut(&mut state.benches).insert(name, bench);
                }
                Row::Retired(name, holders) => {
                    Arc::make_mut(&mut state.retired).insert(name, holders);
                }
                Row::Devices(name, manifests) => state.set_devices(&name, manifests),
                Row::Session(session) => sessions.push(Arc::unwrap_or_clone(session)),
                Row::Approval(it) => {
                    Arc::make_mut(&mut state.approvals).insert(it.approval_id.clone(), it);
                }
                Row::Permits(permits) => state.permits = permits,
                Row::Leases(leases) => state.leases = leases,
                Row::Versions(versions) => state.versions = versions,
                Row::Alarm(it) => drop(Arc::make_mut(&mut state.alarms).insert(key_of(&it), it)),
                Row::Receiver(it) => {
                    Arc::make_mut(&mut state.receivers).insert(it.receiver.name.clone(), it);
                }
                Row::Cuts(cuts) => state.cuts = cuts,
                Row::Topology(topology) => state.topology = topology,
                Row::Extensions(pins) => state.extensions = pins,
                Row::Report(report) => state.report = Some(report),
                Row::Plan(spec) => specs.push(spec),
                Row::Progress(id, progress) => drop(progresses.insert(id, progress)),
                Row::Request(id, answered) => {
                    machine.requests_by_age.insert((answered.at, id));
                    machine.requests.insert(id, answered);
                }
            }
        }
        state.sessions = Arc::new(sessions.into_iter().collect());
        let plans = specs.into_iter().filter_map(|spec| {
            let mut progress: Arc<PlanProgress> = progresses.remove(&spec.id)?;
            // The first release kept a cursor behind the last step of a plan that had done them all.
            (Arc::make_mut(&mut progress).cursors).retain(|at| at.step < spec.plan.steps.len());
            Some((spec.id, PlanEntry { spec, progress }))
        });
        state.plans = Arc::new(plans.collect());
        machine
    }
}
