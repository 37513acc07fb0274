//! The state as rows, so that a change rewrites only its own part.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use fabric_access::permit::Permit;
use fabric_access::session::Session;
use fabric_config::topology::Topology;
use fabric_extension::Pins;
use fabric_plan::PlanId;
use fabric_schemas::manifest::Manifest;
use fabric_schemas::owner::Cut;
use fabric_schemas::{ApprovalId, Name, SessionId, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Access, Answered, Approval, Bench, Facility, Leases, Machine, RequestId, Roster};
use super::{Charter, Course, HeldPlan};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Key {
    Facility,
    Time,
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
    Course(PlanId),
    Extensions,
    Report,
    Cuts,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Row {
    Facility(Arc<Facility>),
    Time(Timestamp),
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
    Request(RequestId, Answered),
    Plan(Arc<Charter>),
    Course(PlanId, Arc<Course>),
    Extensions(Arc<Pins>),
    Report(Arc<serde_json::Value>),
    Cuts(Arc<VecDeque<Cut>>),
}

impl Machine {
    /// The row as it stands now, or None if it is gone.
    pub fn row(&self, key: &Key) -> Option<Row> {
        let state = &self.state;
        Some(match key {
            Key::Facility => Row::Facility(state.facility.clone()?),
            Key::Time => Row::Time(state.time),
            Key::Roster => Row::Roster(state.roster.clone()),
            Key::Access => Row::Access(state.access.clone()),
            Key::Bench(name) => Row::Bench(name.clone(), state.benches.get(name)?.clone()),
            Key::Retired(name) => Row::Retired(name.clone(), state.retired.get(name)?.clone()),
            Key::Devices(name) => {
                Row::Devices(name.clone(), state.devices_of(name).cloned().collect())
            }
            Key::Session(id) => Row::Session(state.sessions.get(id)?.clone()),
            Key::Approval(id) => Row::Approval(state.approvals.get(id)?.clone()),
            Key::Permits => Row::Permits(state.permits.clone()),
            Key::Leases => Row::Leases(state.leases.clone()),
            Key::Cuts => Row::Cuts(state.cuts.clone()),
            Key::Topology => Row::Topology(state.topology.clone()),
            Key::Extensions => Row::Extensions(state.extensions.clone()),
            Key::Report => Row::Report(state.report.clone()?),
            Key::Request(id) => Row::Request(*id, self.answered.get(id)?.clone()),
            Key::Plan(id) => Row::Plan(state.plans.get(id)?.charter.clone()),
            Key::Course(id) => Row::Course(*id, state.plans.get(id)?.course.clone()),
        })
    }
}

impl FromIterator<Row> for Machine {
    fn from_iter<I: IntoIterator<Item = Row>>(rows: I) -> Self {
        let mut machine = Self::default();
        let state = &mut machine.state;
        let mut sessions = Vec::new();
        let (mut charters, mut courses) = (Vec::new(), BTreeMap::new());
        for row in rows {
            match row {
                Row::Facility(facility) => state.facility = Some(facility),
                Row::Time(time) => state.time = time,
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
                Row::Cuts(cuts) => state.cuts = cuts,
                Row::Topology(topology) => state.topology = topology,
                Row::Extensions(pins) => state.extensions = pins,
                Row::Report(report) => state.report = Some(report),
                Row::Plan(charter) => charters.push(charter),
                Row::Course(id, course) => drop(courses.insert(id, course)),
                Row::Request(id, answered) => {
                    machine.answered_by_age.insert((answered.at, id));
                    machine.answered.insert(id, answered);
                }
            }
        }
        state.sessions = Arc::new(sessions.into_iter().collect());
        let plans = charters.into_iter().filter_map(|charter| {
            let course = courses.remove(&charter.id)?;
            Some((charter.id, HeldPlan { charter, course }))
        });
        state.plans = Arc::new(plans.collect());
        machine
    }
}
