//! The queue of plans, the session and lease that each runs under, and what ends one from outside.

mod progress;
mod result;
mod steps;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fabric_access::Caller;
use fabric_access::session::{Session, SessionChange};
use fabric_plan::{Plan, PlanId};
use fabric_schemas::custody::OperatorNote;
use fabric_schemas::owner::Cause;
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, DeviceId, Digest, LeaseId, MhsError, ReceiptId, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::progress::derive_id;
pub use self::progress::{
    Attempt, AttemptResult, Choice, Decision, Pause, PlanProgress, QuestionKind, Verdict,
};
pub use self::result::is_still_running;
pub use self::steps::{approvers_needed, find_binding};
use super::limits::{MAX_ENDED_PLANS, MAX_LIVE_PLANS, MAX_LIVE_PLANS_OF_PRINCIPAL, MAX_PLAN_LIFE};
use super::{Effects, Lease, OrderChange, Outcome, RowKey, State, Token};

/// What was submitted. It never changes.
#[derive(Clone, Serialize, Deserialize)]
pub struct PlanSpec {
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
pub struct PlanEntry {
    pub spec: Arc<PlanSpec>,
    pub progress: Arc<PlanProgress>,
}

pub type Plans = BTreeMap<PlanId, PlanEntry>;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PlanChange {
    Submit(Box<PlanSpec>),
    Pause(PlanId, Pause),
    Resume {
        plan: PlanId,
        by_operator: bool,
    },
    Cancel(PlanId, OperatorNote),
    Decide(PlanId, Box<Decision>),
    /// A transition of the leader of `term`. It changes nothing once a later leader has made one.
    #[serde(rename = "conduct")]
    Advance {
        plan: PlanId,
        term: u64,
        next: Transition,
    },
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transition {
    /// Changes only the term, so that transitions of earlier leaders are declined from now on.
    Adopt,
    Start,
    /// Begins the attempt with this number.
    Begin(usize),
    End(usize, Box<AttemptResult>),
    Halt(MhsError),
    /// Ends a plan that has its verdict. Its receipt comes with this.
    Finish(Timestamp),
}

impl PlanEntry {
    pub fn is_live(&self) -> bool {
        self.progress.ended_at.is_none()
    }

    pub fn is_queued(&self) -> bool {
        self.progress.started_at.is_none() && self.progress.verdict.is_none()
    }

    fn rank(&self) -> (Reverse<u8>, u64) {
        (Reverse(self.spec.priority), self.spec.serial)
    }
}

/// The id of a plan's own receipt.
///
/// It follows from the plan's id, so the record can be asked about a plan that the state has
/// forgotten.
pub fn final_receipt_id(plan: PlanId) -> ReceiptId {
    ReceiptId::from_u128(derive_id(plan, "receipt"))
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
    pub fn plan(&self, id: PlanId) -> Result<&PlanEntry, MhsError> {
        self.plans.get(&id).ok_or_else(|| unknown_plan(id))
    }

    /// The token that a plan acts with, while that holds.
    fn token_of(&self, spec: &PlanSpec, now: Timestamp) -> Result<&Token, MhsError> {
        let id = spec.session.opened_with.token_id.as_ref();
        let token = id.and_then(|id| self.access.token(id).ok());
        let token = token.filter(|token| token.check(now).is_ok());
        token.ok_or_else(|| halted("token_ended", "the plan's token has expired or was revoked"))
    }

    /// The plan's principal, with the grants that it has now.
    pub fn plan_caller(&self, spec: &PlanSpec, now: Timestamp) -> Result<Caller, MhsError> {
        let token = self.token_of(spec, now)?;
        self.access.caller(token, self.directory.clone(), now)
    }

    /// Whether the plan still has all that it needs to go on.
    pub fn check_may_continue(&self, entry: &PlanEntry, now: Timestamp) -> Result<(), MhsError> {
        let spec = &entry.spec;
        self.token_of(spec, now)?;
        if now.since(spec.submitted_at) >= MAX_PLAN_LIFE {
            return Err(halted("too_long", "a plan may last 7 days"));
        }
        if entry.progress.started_at.is_none() {
            return Ok(());
        }
        if self.session_end(&spec.session.id) <= now {
            let message = "the plan's session was closed, or expired for want of a leader";
            return Err(halted("session_ended", message));
        }
        (self.lease(&spec.lease, now).map(drop))
            .map_err(|_| halted("lease_ended", "the plan's lease was broken"))
    }

    /// The devices to lease, if it is the plan's turn to have them.
    pub fn devices_to_lease(
        &self,
        entry: &PlanEntry,
        now: Timestamp,
    ) -> Option<BTreeSet<DeviceId>> {
        if !entry.is_queued() || entry.progress.paused.is_some() {
            return None;
        }
        let cover = (self.topology).cover(&entry.spec.acted_on, &self.directory);
        self.obstacle(entry, &cover, now).is_none().then_some(cover)
    }

    /// What keeps a queued plan from the devices that its lease would `cover`.
    pub fn obstacle(
        &self,
        entry: &PlanEntry,
        cover: &BTreeSet<DeviceId>,
        now: Timestamp,
    ) -> Option<String> {
        let is_in_the_way = |other: &&PlanEntry| {
            let goes_first = match other.is_queued() {
                true => other.progress.paused.is_none() && other.rank() < entry.rank(),
                // One that is ending has no lease, but its last step may still be stopping.
                false => other.is_live() && other.progress.started_at.is_some(),
            };
            goes_first && !other.spec.acted_on.is_disjoint(cover)
        };
        if let Some(other) = self.plans.values().find(is_in_the_way) {
            let owner = &other.spec.session.principal.id;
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
            PlanChange::Submit(spec) => return self.submit(*spec, effects),
            PlanChange::Advance { plan, term, next } => {
                (plan, self.advance(plan, term, next, effects)?)
            }
            PlanChange::Pause(id, pause) => (id, self.plan(id)?.progress.pause(pause)?),
            PlanChange::Resume { plan, by_operator } => {
                (plan, self.plan(plan)?.progress.resume(by_operator)?)
            }
            PlanChange::Cancel(id, tag) => (
                id,
                self.plan(id)?
                    .progress
                    .with_verdict(Verdict::Cancelled(tag)),
            ),
            PlanChange::Decide(id, decision) => {
                let PlanEntry { spec, progress } = self.plan(id)?;
                let progress = progress.decide(&spec.plan, *decision, self.time)?;
                (id, Some(progress))
            }
        };
        Ok(changed.map_or(Outcome::Unchanged, |progress| {
            self.set_progress(id, progress, effects);
            Outcome::Done
        }))
    }

    fn submit(&mut self, mut spec: PlanSpec, effects: &mut Effects) -> Result<Outcome, MhsError> {
        if self.plans.contains_key(&spec.id) {
            return Ok(Outcome::Unchanged);
        }
        let live = || self.plans.values().filter(|entry| entry.is_live());
        let principal = &spec.session.principal.id;
        let own = live().filter(|entry| entry.spec.session.principal.id == *principal);
        if live().count() >= MAX_LIVE_PLANS || own.count() >= MAX_LIVE_PLANS_OF_PRINCIPAL {
            let message = format!(
                "a facility holds {MAX_LIVE_PLANS} plans that have not ended, and \
                 {MAX_LIVE_PLANS_OF_PRINCIPAL} of one principal"
            );
            let error = MhsError::new(Code::OperationLimit, message).reason("plan_limit");
            return Err(error.remedy("Wait until one ends, or cancel one."));
        }
        spec.serial = self.next_epoch()?;
        let (id, spec, progress) = (spec.id, Arc::new(spec), Arc::default());
        Arc::make_mut(&mut self.plans).insert(id, PlanEntry { spec, progress });
        effects
            .changed
            .extend([RowKey::Plan(id), RowKey::Progress(id)]);
        Ok(Outcome::Done)
    }

    /// The plan's progress after the transition, unless the transition has been overtaken.
    fn advance(
        &mut self,
        id: PlanId,
        term: u64,
        next: Transition,
        effects: &mut Effects,
    ) -> Result<Option<PlanProgress>, MhsError> {
        let (entry, now) = (self.plan(id)?.clone(), self.time);
        let (plan, progress) = (&entry.spec.plan, &entry.progress);
        if term < progress.term || !entry.is_live() {
            return Ok(None);
        }
        let changed = match next {
            Transition::Start | Transition::Begin(_)
                if let Err(cause) = self.check_may_continue(&entry, now) =>
            {
                return Err(cause);
            }
            Transition::Adopt => Some(PlanProgress::clone(progress)),
            Transition::Start => self.start(&entry, effects)?,
            Transition::Begin(attempt) => progress.begin_attempt(id, plan, attempt, now),
            Transition::End(attempt, result) => progress.end_attempt(plan, attempt, *result, now),
            Transition::Halt(cause) => progress.with_verdict(Verdict::Failed(cause)),
            Transition::Finish(at) => progress.finish(at),
        };
        Ok(changed.map(|progress| PlanProgress { term, ..progress }))
    }

    fn start(
        &mut self,
        entry: &PlanEntry,
        effects: &mut Effects,
    ) -> Result<Option<PlanProgress>, MhsError> {
        if self.devices_to_lease(entry, self.time).is_none() {
            return Ok(None);
        }
        let (spec, session) = (&entry.spec, &entry.spec.session);
        self.change_session(SessionChange::Open(Box::new(session.clone())), effects)?;
        let (id, devices) = (spec.lease.clone(), spec.acted_on.clone());
        let mut lease = Lease::new(id, session, devices, MAX_PLAN_LIFE.as_secs(), self);
        lease.holder.is_plan = true;
        self.change_orders(OrderChange::Acquire(lease), effects)?;
        let mut progress = PlanProgress::clone(&entry.progress);
        progress.started_at = Some(self.time);
        Ok(Some(progress))
    }

    /// With its verdict a plan loses its session, and so its lease and its running work.
    fn set_progress(&mut self, id: PlanId, progress: PlanProgress, effects: &mut Effects) {
        let plans = Arc::make_mut(&mut self.plans);
        let Some(entry) = plans.get_mut(&id) else {
            return;
        };
        let session = (progress.verdict.as_ref()).map(|_| entry.spec.session.id.clone());
        entry.progress = Arc::new(progress);
        effects.changed.insert(RowKey::Progress(id));

        let ended = plans.iter().filter(|(other, _)| **other != id);
        let ended = ended.filter_map(|(id, entry)| Some((entry.progress.ended_at?, *id)));
        let ended: BTreeSet<_> = ended.collect();
        if !plans[&id].is_live()
            && ended.len() >= MAX_ENDED_PLANS
            && let Some(&(_, oldest)) = ended.first()
        {
            plans.remove(&oldest);
            (effects.changed).extend([RowKey::Plan(oldest), RowKey::Progress(oldest)]);
        }
        if let Some(session) = session {
            // It is refused only if the session is not open.
            drop(self.change_session(SessionChange::Close(session), effects));
        }
    }

    /// Only a plan that completed leaves its outputs on, whoever closes its session.
    pub(super) fn close_as_plan_ended(&self, change: SessionChange) -> SessionChange {
        let SessionChange::Close(id) = &change else {
            return change;
        };
        let Some(entry) = self.plans.values().find(|it| it.spec.session.id == *id) else {
            return change;
        };
        let cause = match &entry.progress.verdict {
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
        for (id, PlanEntry { spec, progress }) in self.plans.clone().iter() {
            if at.is_none_or(|at| spec.submitted_at <= at)
                && spec.session.devices.keys().any(&is_hit)
                && let Some(progress) = progress.with_verdict(Verdict::Failed(cause.clone()))
            {
                self.set_progress(*id, progress, effects);
            }
        }
    }

    /// The command of a running step is unknown once its bench is retired. A successor that has never
    /// heard of the command cannot show that it did not act.
    pub(super) fn end_steps_of_retired_benches(&mut self, effects: &mut Effects) {
        let message = "its bench was retired while the command was under way";
        let error = MhsError::new(Code::OutcomeUnknown, message).reason("bench_lost");
        for (id, PlanEntry { spec, progress }) in self.plans.clone().iter() {
            let command = progress.running().and_then(|it| spec.command_of(it));
            let bench = command.and_then(|it| it.device_id.bench());
            if bench.is_none_or(|bench| self.benches.contains_key(&bench)) {
                continue;
            }
            let result = AttemptResult::by_error(Status::Unknown, error.clone());
            let attempt = progress.attempts.len() - 1;
            if let Some(ended) = progress.end_attempt(&spec.plan, attempt, result, self.time) {
                self.set_progress(*id, ended, effects);
            }
        }
    }

    /// Raft's terms start again after a restore, so each plan's term does too.
    pub(super) fn halt_restored_plans(&mut self, effects: &mut Effects) {
        let message = "the cluster was restored from a backup; later steps may have run since \
                       that was taken";
        let verdict = Verdict::Failed(halted("restored", message));
        for (id, entry) in self.plans.clone().iter().filter(|(_, it)| it.is_live()) {
            let progress = entry.progress.with_verdict(verdict.clone());
            let progress = progress.unwrap_or_else(|| PlanProgress::clone(&entry.progress));
            self.set_progress(
                *id,
                PlanProgress {
                    term: 0,
                    ..progress
                },
                effects,
            );
        }
    }
}

pub fn stopped(what: &str) -> MhsError {
    MhsError::new(Code::EstopEngaged, format!("{what} was stopped"))
        .reason("stopped_during_plan")
        .remedy("After the reset, read the devices, and submit a plan for what is still wanted.")
}
