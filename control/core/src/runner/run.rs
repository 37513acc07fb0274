//! One plan under one leader. The next task follows from the plan's committed progress, so any
//! leader resumes where another died.
//!
//! A step is committed as begun before it is sent, and as ended before the next begins.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fabric_schemas::backoff::Backoff;
use fabric_schemas::owner::Cut;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, DeviceId, MhsError};
use serde_json::json;

use super::attempt::AttemptRun;
use super::io::{Exchange, Io};
use super::keep_alive::KeepAlive;
use super::protocol::{Reply, Request};
use super::shutdown::{Abort, SwitchOff};
use crate::state::{
    AttemptResult, Change, Outcome, PlanChange, PlanEntry, Proposal, Transition, Verdict,
};

const STARTED: &str = "x-cap.labfabric.plan_started.v1";

const RETRY_AFTER: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

#[allow(clippy::large_enum_variant, reason = "a plan has only one")]
enum Task {
    /// The plan's turn has come, if all of its benches are linked.
    CheckLinks(Exchange),
    Attempt(usize, AttemptRun),
    Abort(usize, Abort),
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

/// The attempt whose result this leader has proposed.
#[derive(Clone, Copy, PartialEq)]
struct Reported {
    attempt: usize,
    by_abort: bool,
}

pub(super) struct PlanRun {
    term: u64,
    task: Option<Task>,
    keep_alive: KeepAlive,
    /// The attempt that this leader has begun and not yet sent. Any other that is running may
    /// have been sent by an earlier leader.
    begun_here: Option<usize>,
    reported: Option<Reported>,
}

impl PlanRun {
    pub fn new(term: u64) -> Self {
        Self {
            term,
            task: None,
            keep_alive: KeepAlive::default(),
            begun_here: None,
            reported: None,
        }
    }

    pub fn poll(&mut self, entry: &PlanEntry, io: &mut Io) {
        let progress = &entry.progress;
        let is_running = progress.started_at.is_some()
            && progress.term >= self.term
            && progress.verdict.is_none()
            && io
                .cx
                .state
                .check_may_continue(entry, io.cx.leader_time)
                .is_ok();
        if is_running {
            self.keep_alive.poll(&entry.spec, io);
        } else {
            self.keep_alive = KeepAlive::default();
            self.task.take_if(|task| matches!(task, Task::Attempt(..)));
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

    /// None if the plan must wait for its turn, an operator, or this member's copy to catch up.
    fn next_task(&mut self, entry: &PlanEntry, io: &mut Io) -> Option<Task> {
        let PlanEntry { spec, progress } = entry;
        let cx = io.cx;
        if progress.started_at.is_some() && progress.term < self.term {
            return Some(self.propose(Transition::Adopt, None, io));
        }
        if progress.verdict.is_some() {
            return self.next_task_of_ending(entry, io);
        }
        if let Err(cause) = cx.state.check_may_continue(entry, cx.leader_time) {
            return Some(self.propose(Transition::Halt(cause), None, io));
        }
        if entry.is_queued() {
            cx.state.devices_to_lease(entry, cx.leader_time)?;
            return Some(Task::CheckLinks(Exchange::default()));
        }
        let count = progress.attempts.len();
        let Some(attempt) = progress.running() else {
            progress.due(&spec.plan)?;
            self.begun_here = Some(count);
            return Some(self.propose(Transition::Begin(count), None, io));
        };
        let number = count - 1;
        if self.reported.is_some_and(|it| it.attempt == number) {
            return None;
        }
        let is_resumed = self.begun_here.take() != Some(number);
        let run = AttemptRun::new(entry, attempt, is_resumed, io);
        Some(Task::Attempt(number, run))
    }

    fn next_task_of_ending(&mut self, entry: &PlanEntry, io: &mut Io) -> Option<Task> {
        let PlanEntry { spec, progress } = entry;
        let Some(attempt) = progress.running() else {
            let is_completed = matches!(progress.verdict, Some(Verdict::Completed));
            let has_sent = progress.attempts.iter().any(|it| it.command_id.is_some());
            return Some(match has_sent && !is_completed {
                true => Task::SwitchOff(SwitchOff::new(spec, io)),
                false => self.finish(entry, true, io),
            });
        };
        let reported = Reported {
            attempt: progress.attempts.len() - 1,
            by_abort: true,
        };
        if self.reported == Some(reported) {
            return None;
        }
        Some(match spec.command_of(attempt) {
            Some(command) => Task::Abort(reported.attempt, Abort::new(command, io)),
            None => {
                let error = MhsError::new(Code::OutcomeAborted, "the plan ended during this step");
                let result = AttemptResult::by_error(Status::Cancelled, error);
                self.report(reported, result, Vec::new(), io)
            }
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
            Task::Attempt(attempt, run) => {
                let (result, cuts) = run.poll(io)?;
                let reported = Reported {
                    attempt: *attempt,
                    by_abort: false,
                };
                Some(self.report(reported, result, cuts, io))
            }
            Task::Abort(attempt, abort) => {
                let result = abort.poll(&spec.session.id, io)?;
                let reported = Reported {
                    attempt: *attempt,
                    by_abort: true,
                };
                Some(self.report(reported, result, Vec::new(), io))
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
        let input = json!({
            "lease": spec.lease,
            "device_ids": leased,
            "responsible": spec.session.responsible,
        });
        let by = spec.session.principal.clone();
        let receipt = io.out.receipt(&spec.act_on(STARTED, input), by, cx);
        Some(self.propose(Transition::Start, Some(spec.session.claim(receipt)), io))
    }

    fn finish(&self, entry: &PlanEntry, outputs_are_off: bool, io: &mut Io) -> Task {
        let (spec, at) = (&entry.spec, io.cx.leader_time);
        let by = spec.session.principal.clone();
        let blank = io.out.receipt(&spec.own_act(), by, io.cx);
        let receipt = entry.final_receipt(blank, at, outputs_are_off);
        self.propose(Transition::Finish(at), Some(receipt), io)
    }

    fn report(
        &mut self,
        reported: Reported,
        result: AttemptResult,
        cuts: Vec<Cut>,
        io: &mut Io,
    ) -> Task {
        self.reported = Some(reported);
        let end = Transition::End(reported.attempt, Box::new(result));
        self.propose_telling(end, None, cuts, io)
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
