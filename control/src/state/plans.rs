//! Plans among each other and in the facility: the queue, their sessions and leases, their ends.

mod course;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fabric_access::session::{Session, SessionChange};
use fabric_plan::{Plan, PlanId};
use fabric_proto::orders::Tenant;
use fabric_schemas::custody::Tag;
use fabric_schemas::owner::Cause;
use fabric_schemas::{Code, DeviceId, Digest, LeaseId, MhsError, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::course::{Course, Decided, Doubt, Ending, Pause, Ruling, Turn, Verdict, derive};
use super::{Effects, Key, Lease, OrderChange, Outcome, State, Token};

const MAX_LIVE: usize = 64;
const MAX_LIVE_OF_PRINCIPAL: usize = 16;
const MAX_ENDED: usize = 64;
const MAX_LIFE: Duration = Duration::from_secs(7 * 86_400);

/// What was submitted. It never changes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Charter {
    pub id: PlanId,
    pub document: Value,
    pub digest: Digest,
    pub plan: Plan,
    pub priority: u8,
    /// It is opened when the plan starts, and holds only what the steps need.
    pub session: Session,
    pub lease: LeaseId,
    /// The devices to lease.
    pub acted_on: BTreeSet<DeviceId>,
    pub submitted_at: Timestamp,
    /// The order of submission. It is set when that is applied.
    pub serial: u64,
}

#[derive(Clone)]
pub struct HeldPlan {
    pub charter: Arc<Charter>,
    pub course: Arc<Course>,
}

pub type Plans = BTreeMap<PlanId, HeldPlan>;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PlanChange {
    Submit(Box<Charter>),
    Pause(PlanId, Pause),
    Resume {
        plan: PlanId,
        by_operator: bool,
    },
    Cancel(PlanId, Tag),
    Decide(PlanId, Box<Decided>),
    /// A move of the leader of `term`. It changes nothing once a later leader has made one.
    Conduct {
        plan: PlanId,
        term: u64,
        next: Move,
    },
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Move {
    /// Only shuts out earlier leaders.
    Adopt,
    Start,
    /// Begins the turn with this number.
    Begin(usize),
    End(usize, Box<Ending>),
    Halt(MhsError),
    /// Ends a plan that has its verdict. Its receipt comes with this.
    Finish(Timestamp),
}

impl HeldPlan {
    pub fn is_live(&self) -> bool {
        self.course.ended_at.is_none()
    }

    pub fn is_queued(&self) -> bool {
        self.course.started_at.is_none() && self.course.verdict.is_none()
    }

    fn rank(&self) -> (Reverse<u8>, u64) {
        (Reverse(self.charter.priority), self.charter.serial)
    }
}

pub fn unknown_plan(id: PlanId) -> MhsError {
    let message = format!("this principal has no plan {id}, or it ended long ago");
    MhsError::new(Code::OperationUnknown, message)
        .reason("plan_unknown")
        .remedy("`labfabric plan list` shows the plans. The record has the receipts of older ones.")
}

/// Why a plan was ended from outside.
pub(super) fn halted(reason: &str, message: impl Into<String>) -> MhsError {
    MhsError::new(Code::OutcomeAborted, message)
        .reason(reason)
        .remedy("Read the devices, and submit a plan for what is still wanted.")
}

impl State {
    pub fn plan(&self, id: PlanId) -> Result<&HeldPlan, MhsError> {
        self.plans.get(&id).ok_or_else(|| unknown_plan(id))
    }

    /// The token that a plan acts with, while that holds.
    pub fn token_of(&self, charter: &Charter, now: Timestamp) -> Result<&Token, MhsError> {
        let id = charter.session.opened_with.token_id.as_ref();
        let token = id.and_then(|id| self.access.token(id).ok());
        let token = token.filter(|token| token.check(now).is_ok());
        token.ok_or_else(|| halted("token_ended", "the plan's token has expired or was revoked"))
    }

    /// Whether the plan still has all that it needs to go on.
    pub fn check_standing(&self, held: &HeldPlan, now: Timestamp) -> Result<(), MhsError> {
        let charter = &held.charter;
        self.token_of(charter, now)?;
        if now.since(charter.submitted_at) >= MAX_LIFE {
            return Err(halted("too_long", "a plan may last 7 days"));
        }
        if held.course.started_at.is_none() {
            return Ok(());
        }
        if self.session_end(&charter.session.id) <= now {
            let message = "the plan's session was closed, or expired for want of a leader";
            return Err(halted("session_ended", message));
        }
        (self.lease(&charter.lease, now).map(drop))
            .map_err(|_| halted("lease_ended", "the plan's lease was broken"))
    }

    /// The devices to lease, if it is the plan's turn to have them.
    pub fn opening_for(&self, held: &HeldPlan, now: Timestamp) -> Option<BTreeSet<DeviceId>> {
        if !held.is_queued() || held.course.paused.is_some() {
            return None;
        }
        let cover = (self.topology).cover(&held.charter.acted_on, &self.directory);
        self.obstacle(held, &cover, now).is_none().then_some(cover)
    }

    /// What keeps a queued plan from the devices that its lease would `cover`.
    pub fn obstacle(
        &self,
        held: &HeldPlan,
        cover: &BTreeSet<DeviceId>,
        now: Timestamp,
    ) -> Option<String> {
        let is_in_the_way = |other: &&HeldPlan| {
            let goes_first = match other.is_queued() {
                true => other.course.paused.is_none() && other.rank() < held.rank(),
                // One that is ending has no lease, but its last step may still be stopping.
                false => other.is_live() && other.course.started_at.is_some(),
            };
            goes_first && !other.charter.acted_on.is_disjoint(cover)
        };
        if let Some(other) = self.plans.values().find(is_in_the_way) {
            let owner = &other.charter.session.principal.id;
            return Some(format!("a plan of {owner} has one of its devices first"));
        }
        let leased = self.check_unleased(cover, now).err();
        leased.map(|error| error.message.clone())
    }

    pub(super) fn change_plan(
        &mut self,
        change: PlanChange,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        let (id, changed) = match change {
            PlanChange::Submit(charter) => return self.submit(*charter, effects),
            PlanChange::Conduct { plan, term, next } => {
                (plan, self.conduct(plan, term, next, effects)?)
            }
            PlanChange::Pause(id, pause) => (id, self.plan(id)?.course.pausing(pause)?),
            PlanChange::Resume { plan, by_operator } => {
                (plan, self.plan(plan)?.course.resuming(by_operator)?)
            }
            PlanChange::Cancel(id, tag) => {
                (id, self.plan(id)?.course.judged(Verdict::Cancelled(tag)))
            }
            PlanChange::Decide(id, decided) => {
                let HeldPlan { charter, course } = self.plan(id)?;
                let course = course.deciding(&charter.plan, *decided, self.time)?;
                (id, Some(course))
            }
        };
        Ok(changed.map_or(Outcome::Unchanged, |course| {
            self.set_course(id, course, effects);
            Outcome::Done
        }))
    }

    fn submit(&mut self, mut charter: Charter, effects: &mut Effects) -> Result<Outcome, MhsError> {
        if self.plans.contains_key(&charter.id) {
            return Ok(Outcome::Unchanged);
        }
        let live = || self.plans.values().filter(|held| held.is_live());
        let principal = &charter.session.principal.id;
        let own = live().filter(|held| held.charter.session.principal.id == *principal);
        if live().count() >= MAX_LIVE || own.count() >= MAX_LIVE_OF_PRINCIPAL {
            let message = format!(
                "a facility holds {MAX_LIVE} plans that have not ended, and \
                 {MAX_LIVE_OF_PRINCIPAL} of one principal"
            );
            let error = MhsError::new(Code::OperationLimit, message).reason("plan_limit");
            return Err(error.remedy("Wait until one ends, or cancel one."));
        }
        charter.serial = self.next_epoch()?;
        let (id, charter, course) = (charter.id, Arc::new(charter), Arc::default());
        Arc::make_mut(&mut self.plans).insert(id, HeldPlan { charter, course });
        effects.changed.extend([Key::Plan(id), Key::Course(id)]);
        Ok(Outcome::Done)
    }

    /// The plan's course after the move, unless the move has been overtaken.
    fn conduct(
        &mut self,
        id: PlanId,
        term: u64,
        next: Move,
        effects: &mut Effects,
    ) -> Result<Option<Course>, MhsError> {
        let (held, now) = (self.plan(id)?.clone(), self.time);
        let (plan, course) = (&held.charter.plan, &held.course);
        if term < course.term || !held.is_live() {
            return Ok(None);
        }
        let changed = match next {
            Move::Start | Move::Begin(_) if let Err(cause) = self.check_standing(&held, now) => {
                return Err(cause);
            }
            Move::Adopt => Some(Course::clone(course)),
            Move::Start => self.start(&held, effects)?,
            Move::Begin(turn) => course.beginning(id, plan, turn, now),
            Move::End(turn, ending) => course.ending(plan, turn, *ending, now),
            Move::Halt(cause) => course.judged(Verdict::Failed(cause)),
            Move::Finish(at) => course.finishing(at),
        };
        Ok(changed.map(|course| Course { term, ..course }))
    }

    fn start(
        &mut self,
        held: &HeldPlan,
        effects: &mut Effects,
    ) -> Result<Option<Course>, MhsError> {
        let Some(device_ids) = self.opening_for(held, self.time) else {
            return Ok(None);
        };
        let (charter, session) = (&held.charter, &held.charter.session);
        self.change_session(SessionChange::Open(Box::new(session.clone())), effects)?;
        let lease = Lease {
            tenant: Tenant {
                lease: charter.lease.clone(),
                epoch: 0,
                principal: session.principal.id.clone(),
                session_id: session.id.clone(),
                is_plan: true,
            },
            device_ids,
            asked: charter.acted_on.clone(),
            ttl_s: MAX_LIFE.as_secs(),
            expires_at: Timestamp::default(),
            renewed_at: None,
        };
        self.change_orders(OrderChange::Acquire(lease), effects)?;
        let mut course = Course::clone(&held.course);
        course.started_at = Some(self.time);
        Ok(Some(course))
    }

    /// With its verdict a plan loses its session, and so its lease and its running work.
    fn set_course(&mut self, id: PlanId, course: Course, effects: &mut Effects) {
        let plans = Arc::make_mut(&mut self.plans);
        let Some(held) = plans.get_mut(&id) else {
            return;
        };
        let session = (course.verdict.as_ref()).map(|_| held.charter.session.id.clone());
        held.course = Arc::new(course);
        effects.changed.insert(Key::Course(id));

        let ended = plans.iter().filter(|(other, _)| **other != id);
        let ended = ended.filter_map(|(id, held)| Some((held.course.ended_at?, *id)));
        let ended: BTreeSet<_> = ended.collect();
        if !plans[&id].is_live()
            && ended.len() >= MAX_ENDED
            && let Some(&(_, oldest)) = ended.first()
        {
            plans.remove(&oldest);
            (effects.changed).extend([Key::Plan(oldest), Key::Course(oldest)]);
        }
        if let Some(session) = session {
            // It is refused only if the session is not open.
            drop(self.change_session(SessionChange::Close(session), effects));
        }
    }

    /// Only a plan that completed leaves its outputs on, whoever closes its session.
    pub(super) fn as_its_plan_ends(&self, change: SessionChange) -> SessionChange {
        let SessionChange::Close(id) = &change else {
            return change;
        };
        let Some(held) = self.plans.values().find(|it| it.charter.session.id == *id) else {
            return change;
        };
        let cause = match &held.course.verdict {
            Some(Verdict::Completed) => return change,
            Some(Verdict::Cancelled(tag)) => {
                Cause::new(format!("its plan was cancelled: {}", tag.reason)).by(&tag.by)
            }
            Some(Verdict::Failed(error)) => {
                Cause::new(format!("its plan failed: {}", error.message))
            }
            None => Cause::new("its plan's session was closed"),
        };
        SessionChange::Abandon(id.clone(), cause)
    }

    /// Ends the plans that use a device which `is_hit`, and were submitted by `at`.
    pub(super) fn halt_plans(
        &mut self,
        is_hit: impl Fn(&DeviceId) -> bool,
        at: Option<Timestamp>,
        cause: &MhsError,
        effects: &mut Effects,
    ) {
        for (id, HeldPlan { charter, course }) in self.plans.clone().iter() {
            if at.is_none_or(|at| charter.submitted_at <= at)
                && charter.session.devices.keys().any(&is_hit)
                && let Some(course) = course.judged(Verdict::Failed(cause.clone()))
            {
                self.set_course(*id, course, effects);
            }
        }
    }

    /// A new generation counts its terms afresh.
    pub(super) fn halt_restored_plans(&mut self, effects: &mut Effects) {
        let message = "the cluster was restored from a backup; later steps may have run since \
                       that was taken";
        let verdict = Verdict::Failed(halted("restored", message));
        for (id, held) in self.plans.clone().iter().filter(|(_, it)| it.is_live()) {
            let course = held.course.judged(verdict.clone());
            let course = course.unwrap_or_else(|| Course::clone(&held.course));
            self.set_course(*id, Course { term: 0, ..course }, effects);
        }
    }
}

pub fn stopped(what: &str) -> MhsError {
    MhsError::new(Code::EstopEngaged, format!("{what} was stopped"))
        .reason("stopped_during_plan")
        .remedy("After the reset, read the devices, and submit a plan for what is still wanted.")
}
