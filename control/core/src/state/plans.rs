//! The queue of plans, the session and lease that each runs under, and what ends one from outside.

mod attempts;
mod consent;
mod progress;
mod result;
mod steps;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fabric_access::Caller;
use fabric_access::permit::PermitRequest;
use fabric_access::session::{Session, SessionChange};
use fabric_plan::{Plan, PlanId};
use fabric_schemas::custody::OperatorNote;
use fabric_schemas::owner::Cause;
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, DeviceId, Digest, LeaseId, MhsError, ReceiptId, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::attempts::{Attempt, step_list};
use self::progress::derive_id;
pub use self::progress::{
    AttemptResult, Choice, Consent, Decision, Pause, Phase, PlanProgress, QuestionKind, Verdict,
    not_awaited,
};
pub use self::result::is_still_running;
pub use self::steps::{approvers_needed, find_binding};
use super::limits::{MAX_ENDED_PLANS, MAX_LIVE_PLANS, MAX_LIVE_PLANS_OF_PRINCIPAL};
use super::{Approval, Effects, Lease, OrderChange, Outcome, RowKey, State, Token};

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
    /// What operators must approve before it starts, if it has gated steps.
    #[serde(default)]
    pub approval: Option<PermitRequest>,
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
    /// Ends it at once, without `finally`.
    Cancel(PlanId, OperatorNote),
    /// Ends it by way of `finally`.
    CancelInOrder {
        plan: PlanId,
        tag: OperatorNote,
        by_operator: bool,
    },
    /// A person has done the step of the attempt with this number.
    Confirm {
        plan: PlanId,
        attempt: usize,
        output: Value,
    },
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
    AskApproval(Box<Approval>),
    /// Moves the approval, once it is granted, into the plan.
    TakeApproval,
    Start,
    /// Begins the attempt with this number.
    Begin(usize),
    End(usize, Box<AttemptResult>),
    /// Comes with the receipt which says that this attempt waits for a person.
    Announce(usize),
    /// Ends the plan at once: it has lost what it needs to run a step.
    Halt(MhsError),
    /// Ends the plan by way of `finally`, as when a guard is broken.
    BreakOff {
        cause: MhsError,
        in_finally: bool,
    },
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

    /// To decide about a step, or to do one.
    pub fn waits_for_person(&self) -> bool {
        let mut awaiting = self.progress.awaiting_person(&self.spec.plan);
        !self.progress.questions.is_empty() || awaiting.next().is_some()
    }

    /// A queued plan that is paused, or awaits its approval, keeps no other waiting.
    fn is_in_line(&self) -> bool {
        self.is_queued() && self.progress.paused.is_none() && !self.awaits_approval()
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

fn too_long(spec: &PlanSpec) -> MhsError {
    let days = spec.plan.life_s / 86_400;
    halted("too_long", format!("the plan may last {days} days"))
}

impl PlanSpec {
    fn end_of_life(&self) -> Timestamp {
        (self.submitted_at).plus(Duration::from_secs(self.plan.life_s))
    }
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
        let token = self.token_of(spec, now)?.as_in(&spec.session);
        self.access.caller(&token, self.directory.clone(), now)
    }

    /// Whether the plan still has all that it needs to go on.
    pub fn check_may_continue(&self, entry: &PlanEntry, now: Timestamp) -> Result<(), MhsError> {
        let spec = &entry.spec;
        self.token_of(spec, now)?;
        if now >= spec.end_of_life() {
            return Err(too_long(spec));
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

    /// When the plan's token or its life ends, and why it must then end too.
    pub fn plan_deadline(&self, spec: &PlanSpec, now: Timestamp) -> (Timestamp, MhsError) {
        let token_ends = self.token_of(spec, now).ok().and_then(|it| it.expires_at);
        match token_ends.filter(|at| *at < spec.end_of_life()) {
            Some(at) => (
                at,
                halted("token_ended", format!("the plan's token expires at {at}")),
            ),
            None => (spec.end_of_life(), too_long(spec)),
        }
    }

    /// The devices to lease, if it is the plan's turn to have them.
    pub fn devices_to_lease(
        &self,
        entry: &PlanEntry,
        now: Timestamp,
    ) -> Option<BTreeSet<DeviceId>> {
        if !entry.is_in_line() {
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
                true => other.is_in_line() && other.rank() < entry.rank(),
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
            PlanChange::CancelInOrder {
                plan,
                tag,
                by_operator,
            } => {
                let PlanEntry { spec, progress } = self.plan(plan)?;
                (plan, progress.cancel(&spec.plan, tag, by_operator))
            }
            PlanChange::Confirm {
                plan,
                attempt,
                output,
            } => {
                let PlanEntry { spec, progress } = self.plan(plan)?;
                (plan, Some(progress.confirm(&spec.plan, attempt, output)?))
            }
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
            Transition::AskApproval(approval) => self.ask_for_plan(&entry, *approval, effects)?,
            Transition::TakeApproval => self.take_approval(&entry, effects),
            Transition::Start => self.start(&entry, effects)?,
            Transition::Begin(attempt) => progress.begin_attempt(id, plan, attempt, now),
            Transition::End(attempt, result) => progress.end_attempt(plan, attempt, *result, now),
            Transition::Halt(cause) => progress.with_verdict(Verdict::Failed(cause)),
            Transition::Announce(attempt) => progress.announce(plan, attempt),
            Transition::BreakOff { cause, in_finally } => {
                progress.break_off(plan, cause, in_finally)
            }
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
        let mut lease = Lease::new(id, session, devices, spec.plan.life_s, self);
        lease.holder.is_plan = true;
        self.change_orders(OrderChange::Acquire(lease), effects)?;
        let mut progress = PlanProgress::clone(&entry.progress);
        progress.started_at = Some(self.time);
        progress.cursors = spec.plan.first_cursors();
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
        let Some(entry) = self.plan_in_session(id) else {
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
            let mut latest = progress.clone();
            for attempt in progress.running() {
                let bench = spec.command_of(attempt).and_then(|it| it.device_id.bench());
                if bench.is_none_or(|bench| self.benches.contains_key(&bench)) {
                    continue;
                }
                let result = AttemptResult::by_error(Status::Unknown, error.clone());
                if let Some(ended) =
                    latest.end_attempt(&spec.plan, attempt.number, result, self.time)
                {
                    latest = Arc::new(ended.clone());
                    self.set_progress(*id, ended, effects);
                }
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
