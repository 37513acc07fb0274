//! One plan under one leader. The next task follows from the plan's committed progress, so any
//! leader resumes where another died.
//!
//! A step is committed as begun before it is sent, and as ended before the next of its branch
//! begins. The branches' steps run side by side, and the leader commits one thing at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fabric_schemas::backoff::Backoff;
use fabric_schemas::owner::Cut;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, DeviceId, MhsError};

use super::announcements;
use super::attempt::{AttemptEnd, AttemptRun};
use super::guards::Guards;
use super::io::{Exchange, Io};
use super::keep_alive::KeepAlive;
use super::protocol::{Reply, Request};
use super::retries::{APPROVAL_LAPSED, called_off};
use super::shutdown::{Abort, SwitchOff};
use crate::state::{
    Approval, Attempt, AttemptResult, Change, Consent, DECIDE_WITHIN, Outcome, Phase, PlanChange,
    PlanEntry, Proposal, Transition, Verdict,
};

const RETRY_AFTER: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
/// What `finally` gets, beyond its waits, before the plan's token or its life ends.
const TIME_FOR_FINALLY: Duration = Duration::from_secs(60);

#[allow(clippy::large_enum_variant, reason = "a plan has only one")]
enum Task {
    /// The plan's turn has come, if all of its benches are linked.
    CheckLinks(Exchange),
    SwitchOff(SwitchOff),
    /// The proposal is sent until the cluster has taken or declined it, so no result is lost.
    Propose {
        proposal: Proposal,
        exchange: Exchange,
        backoff: Backoff,
        /// The cuts that the result in it tells of.
        cuts: Vec<Cut>,
    },
    MarkCutsTold(Exchange, Vec<Cut>),
    Pause(Instant),
}

/// What this leader is doing about an attempt that the state shows as running.
#[allow(clippy::large_enum_variant, reason = "a branch has only one")]
enum Running {
    Working(AttemptRun),
    /// The plan has its verdict.
    Aborting(Abort),
    /// The cluster has yet to be told.
    Ended(AttemptEnd),
    Reported {
        after_verdict: bool,
    },
}

pub(super) struct PlanRun {
    term: u64,
    task: Option<Task>,
    running: BTreeMap<usize, Running>,
    keep_alive: KeepAlive,
    guards: Guards,
    /// The attempt that this leader has begun and not yet sent. Any other that is running may
    /// have been sent by an earlier leader.
    begun_here: Option<usize>,
}

impl PlanRun {
    pub fn new(term: u64) -> Self {
        Self {
            term,
            task: None,
            running: BTreeMap::new(),
            keep_alive: KeepAlive::default(),
            guards: Guards::default(),
            begun_here: None,
        }
    }

    pub fn poll(&mut self, entry: &PlanEntry, io: &mut Io) {
        let (progress, cx) = (&entry.progress, io.cx);
        let is_own = progress.started_at.is_some() && progress.term >= self.term;
        let may_continue = progress.verdict.is_none()
            && cx.state.check_may_continue(entry, cx.leader_time).is_ok();
        // An attempt that this leader has yet to take up needs to know which guards are in force.
        let is_new = |attempt: &Attempt| !self.running.contains_key(&attempt.number);
        if is_own && may_continue && progress.running().any(is_new) {
            self.guards.poll(entry, &[], io);
        }
        let mut former = std::mem::take(&mut self.running);
        let mut just_ended = Vec::new();
        for attempt in progress.running().filter(|_| is_own) {
            let held = former.remove(&attempt.number);
            let had_ended = matches!(held, Some(Running::Ended(_)));
            let held = match &progress.verdict {
                Some(_) => Some(abort(entry, attempt, held, io)),
                None if held.is_none() && self.awaits_guards(entry, attempt) => None,
                None if may_continue => Some(self.work(entry, attempt, held, io)),
                None => held.filter(|it| !matches!(it, Running::Working(_))),
            };
            if !had_ended && matches!(held, Some(Running::Ended(_))) {
                just_ended.push(attempt.at.step);
            }
            self.running.extend(held.map(|it| (attempt.number, it)));
        }
        if is_own && may_continue {
            self.keep_alive.poll(&entry.spec, io);
            self.guards.poll(entry, &just_ended, io);
        } else {
            (self.keep_alive, self.guards) = Default::default();
        }
        while let Some(mut task) = self.task.take().or_else(|| self.next_task(entry, io)) {
            match self.poll_task(&mut task, entry, io) {
                Some(next) => self.task = next,
                None => {
                    self.task = Some(task);
                    return;
                }
            }
        }
    }

    /// An earlier leader may have begun a command and died before it sent it. What that leader read
    /// of the guards is out of date by now.
    fn awaits_guards(&self, entry: &PlanEntry, attempt: &Attempt) -> bool {
        attempt.command_id.is_some()
            && !attempt.is_called_off
            && !self.guards.hold_for(entry, attempt.at.step)
    }

    fn work(
        &mut self,
        entry: &PlanEntry,
        attempt: &Attempt,
        held: Option<Running>,
        io: &mut Io,
    ) -> Running {
        let mut run = match held {
            Some(Running::Working(run)) => run,
            Some(other) => return other,
            None => {
                let is_resumed = self
                    .begun_here
                    .take_if(|it| *it == attempt.number)
                    .is_none();
                AttemptRun::new(entry, attempt, is_resumed, io)
            }
        };
        match run.poll(entry, attempt, io) {
            Some(end) => Running::Ended(end),
            None => Running::Working(run),
        }
    }

    /// None if the plan must wait for its turn, a step, a person, or this member's copy to catch up.
    fn next_task(&mut self, entry: &PlanEntry, io: &mut Io) -> Option<Task> {
        let PlanEntry { spec, progress } = entry;
        let cx = io.cx;
        if progress.started_at.is_some() && progress.term < self.term {
            return Some(self.propose(Transition::Adopt, None, io));
        }
        if progress.verdict.is_some() {
            return self.report(entry, io).or_else(|| self.conclude(entry, io));
        }
        if let Err(cause) = cx.state.check_may_continue(entry, cx.leader_time) {
            return Some(self.propose(Transition::Halt(cause), None, io));
        }
        if entry.awaits_approval() {
            return self.seek_approval(entry, io);
        }
        if entry.is_queued() {
            cx.state.devices_to_lease(entry, cx.leader_time)?;
            return Some(Task::CheckLinks(Exchange::default()));
        }
        if let Some(cause) = self
            .guards
            .broken()
            .cloned()
            .or_else(|| runs_out(entry, io))
        {
            let in_finally = progress.phase == Phase::Finally;
            return Some(self.propose(Transition::BreakOff { cause, in_finally }, None, io));
        }
        if let Some(report) = self.report(entry, io) {
            return Some(report);
        }
        let is_at_work = |it: &&Attempt| {
            matches!(
                self.running.get(&it.number),
                None | Some(Running::Working(_))
            )
        };
        if let Some(attempt) = progress.unannounced(&spec.plan).filter(is_at_work) {
            let receipt = announcements::waiting(entry, attempt, io);
            return Some(self.propose(Transition::Announce(attempt.number), Some(receipt), io));
        }
        // Which branch's step begins is settled when this is applied, so all guards must hold.
        progress.due(&spec.plan)?;
        let mut cursors = progress.cursors.iter();
        if !cursors.all(|at| self.guards.hold_for(entry, at.step)) {
            return None;
        }
        self.begun_here = Some(progress.begun);
        Some(self.propose(Transition::Begin(progress.begun), None, io))
    }

    fn seek_approval(&self, entry: &PlanEntry, io: &mut Io) -> Option<Task> {
        let (spec, now) = (&entry.spec, io.cx.leader_time);
        let asked = spec.approval.as_ref()?;
        let next = match (
            io.cx.state.approval_for(asked, now),
            &entry.progress.consent,
        ) {
            (Some(approval), _) if approval.is_granted() => Transition::TakeApproval,
            (Some(approval), _) => Transition::Halt(approval.denial()?),
            (None, Consent::NotAsked) => {
                let approval = Approval {
                    approval_id: io.out.ids.next(io.cx.wall),
                    permit_request: asked.clone(),
                    requested_at: now,
                    expires_at: now.plus(DECIDE_WITHIN),
                    approved_by: Vec::new(),
                    denied: None,
                };
                let receipt = announcements::approval_requested(spec, &approval, io);
                let ask = Transition::AskApproval(Box::new(approval));
                return Some(self.propose(ask, Some(receipt), io));
            }
            (None, _) => {
                let message = "nobody approved the plan before its request lapsed";
                let error = MhsError::new(Code::ApprovalRequired, message);
                Transition::Halt(error.reason(APPROVAL_LAPSED))
            }
        };
        Some(self.propose(next, None, io))
    }

    /// Commits the end of an attempt. One that completed waits until its guards have been read.
    fn report(&mut self, entry: &PlanEntry, io: &mut Io) -> Option<Task> {
        let is_ready = |attempt: &&Attempt| match self.running.get(&attempt.number) {
            Some(Running::Ended(end)) => {
                end.result.status != Status::Completed
                    || self.guards.hold_for(entry, attempt.at.step)
            }
            _ => false,
        };
        let attempt = entry.progress.running().find(is_ready)?;
        let (number, after_verdict) = (attempt.number, entry.progress.verdict.is_some());
        let (step, reported) = (attempt.at.step, Running::Reported { after_verdict });
        let Running::Ended(end) = self.running.insert(number, reported)? else {
            return None;
        };
        let reached = end.receipt.map(|it| *it);
        let receipt = announcements::ended(entry, attempt, &end.result, reached, io);
        let next = Transition::End(number, Box::new(end.result.bounded(&entry.spec.plan, step)));
        Some(self.propose_telling(next, receipt, end.cuts, io))
    }

    /// For a plan that has its verdict.
    fn conclude(&self, entry: &PlanEntry, io: &mut Io) -> Option<Task> {
        let PlanEntry { spec, progress } = entry;
        if progress.running().next().is_some() {
            return None;
        }
        let is_completed = matches!(progress.verdict, Some(Verdict::Completed));
        let has_sent = progress.attempts.iter().any(|it| it.command_id.is_some());
        Some(match has_sent && !is_completed {
            true => Task::SwitchOff(SwitchOff::new(spec, io)),
            false => self.finish(entry, true, io),
        })
    }

    /// Once the task is done, the one that must follow it, if any.
    fn poll_task(
        &mut self,
        task: &mut Task,
        entry: &PlanEntry,
        io: &mut Io,
    ) -> Option<Option<Task>> {
        let spec = &entry.spec;
        Some(match task {
            Task::CheckLinks(exchange) => {
                let ready = exchange.poll(io, || Request::ReadyBenches)?;
                let start = ready.ok().and_then(|ready| self.start(entry, ready, io));
                start.or(Some(Task::Pause(io.cx.now + RETRY_AFTER)))
            }
            Task::SwitchOff(switch_off) => {
                let outputs_are_off = switch_off.poll(&spec.session.id, io)?;
                Some(self.finish(entry, outputs_are_off, io))
            }
            Task::Propose {
                proposal,
                exchange,
                backoff,
                cuts,
            } => loop {
                match exchange.poll(io, || Request::Propose(proposal.clone()))? {
                    Ok(Reply::Outcome(Outcome::Done)) if cuts.is_empty() => break None,
                    Ok(Reply::Outcome(Outcome::Done)) => {
                        break Some(Task::MarkCutsTold(
                            Exchange::default(),
                            std::mem::take(cuts),
                        ));
                    }
                    Err(error) if matches!(error.code.area(), "TRANSPORT" | "INTERNAL") => {
                        exchange.pause(backoff.next_delay(), io);
                    }
                    // Another change came first, and this member's copy will soon show it.
                    Ok(_) => break Some(Task::Pause(io.cx.now + RETRY_AFTER)),
                    Err(_) => break Some(Task::Pause(io.cx.now + LONGEST_RETRY)),
                }
            },
            Task::MarkCutsTold(exchange, cuts) => {
                let _told_or_told_again = exchange.poll(io, || Request::MarkCutsTold {
                    owner: spec.as_owner(),
                    cuts: cuts.clone(),
                })?;
                None
            }
            Task::Pause(until) => {
                io.wait_until(*until)?;
                None
            }
        })
    }

    fn start(&self, entry: &PlanEntry, ready: Reply, io: &mut Io) -> Option<Task> {
        let (spec, cx) = (&entry.spec, io.cx);
        let leased = cx.state.devices_to_lease(entry, cx.leader_time)?;
        let devices = leased.iter().chain(spec.session.devices.keys());
        let benches: BTreeSet<_> = devices.filter_map(DeviceId::bench).collect();
        if !matches!(ready, Reply::Benches(ready) if benches.is_subset(&ready)) {
            return None;
        }
        let receipt = announcements::started(spec, &leased, io);
        Some(self.propose(Transition::Start, Some(receipt), io))
    }

    fn finish(&self, entry: &PlanEntry, outputs_are_off: bool, io: &mut Io) -> Task {
        let (spec, at) = (&entry.spec, io.cx.leader_time);
        let by = spec.session.principal.clone();
        let blank = io.out.receipt(&spec.own_act(), by, io.cx);
        let receipt = entry.final_receipt(blank, at, outputs_are_off);
        self.propose(Transition::Finish(at), Some(receipt), io)
    }

    fn propose(&self, next: Transition, receipt: Option<Receipt>, io: &mut Io) -> Task {
        self.propose_telling(next, receipt, Vec::new(), io)
    }

    fn propose_telling(
        &self,
        next: Transition,
        receipt: Option<Receipt>,
        cuts: Vec<Cut>,
        io: &mut Io,
    ) -> Task {
        let change = Change::Plan(PlanChange::Advance {
            plan: io.plan,
            term: self.term,
            next,
        });
        // The request id is not the receipt's, because a transition that was declined may be
        // proposed again with the same receipt.
        let id = io.out.ids.next(io.cx.wall);
        let proposal = match receipt {
            Some(receipt) => Proposal {
                id,
                ..Proposal::recorded(change, &receipt)
            },
            None => Proposal::new(id, change),
        };
        Task::Propose {
            proposal,
            exchange: Exchange::default(),
            backoff: io.backoff(RETRY_AFTER, LONGEST_RETRY),
            cuts,
        }
    }
}

/// Finds out what became of an attempt whose plan has its verdict.
fn abort(entry: &PlanEntry, attempt: &Attempt, held: Option<Running>, io: &mut Io) -> Running {
    let mut abort = match (held, entry.spec.command_of(attempt)) {
        (Some(Running::Aborting(abort)), _) => abort,
        (
            Some(
                held @ (Running::Ended(..)
                | Running::Reported {
                    after_verdict: true,
                }),
            ),
            _,
        ) => return held,
        (_, Some(command)) => Abort::new(command, io),
        (_, None) => {
            let result = AttemptResult::by_error(Status::Cancelled, called_off());
            return Running::Ended(result.into());
        }
    };
    match abort.poll(&entry.spec.session.id, io) {
        Some(result) => Running::Ended(result.into()),
        None => Running::Aborting(abort),
    }
}

/// Why the plan must turn to `finally` now, if that is to run before its token or its life ends.
fn runs_out(entry: &PlanEntry, io: &Io) -> Option<MhsError> {
    let (plan, now) = (&entry.spec.plan, io.cx.leader_time);
    let start = plan
        .finally()
        .filter(|_| entry.progress.phase != Phase::Finally)?;
    let needed = TIME_FOR_FINALLY + Duration::from_millis(plan.least_ms(start..plan.steps.len()));
    let (deadline, cause) = io.cx.state.plan_deadline(&entry.spec, now);
    (now.plus(needed) >= deadline).then_some(cause)
}
