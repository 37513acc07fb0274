//! The stop path (CORE-074): the native stop and then the safe-state actions, whoever asks.
//! Unless the device is latched, the instrument's own latch is released afterwards.
//!
//! A release undoes any stop that reaches the instrument before it. So a run that overlaps a
//! release sends its stop twice: at once, and again when the release has ended.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fabric_envelope::contract::Checked;
use fabric_schemas::purpose::Purpose;
use fabric_schemas::{CapabilityId, Code, MhsError, Object};
use serde_json::Value;

use super::instrument::Instrument;
use crate::action::DriverCall;
use crate::config::Installed;
use crate::context::{Context, Stamp};
use crate::event::DriverReply;
use crate::journal::RequestId;

/// One pass is given up after the device's budget and this.
const PATIENCE: Duration = Duration::from_secs(10);
const RELEASE_LIMIT: Duration = Duration::from_secs(2);
/// Whoever waits for a run takes its result in the same event, so a few are enough.
const MAX_KEPT_RESULTS: usize = 16;
pub const NO_STOP_PATH: &str = "no_stop_path";

/// Somebody's wait for one run. The run goes on after the deadline.
#[derive(Clone, Copy)]
pub struct RunWait {
    run: Stamp,
    pub deadline: Instant,
}

/// What the device has to act on.
pub enum Notice {
    RunEnded {
        result: Result<(), MhsError>,
        /// A stop came during this run's release, and the run that it started has the last word.
        is_superseded: bool,
    },
    ReleaseFailed(String),
}

#[derive(Default)]
pub struct StopPath {
    runs: Vec<Run>,
    latest: Option<Stamp>,
    results: VecDeque<(Stamp, Result<(), MhsError>)>,
    /// The calls of the driver's `release` that are under way.
    releases: Vec<RequestId>,
}

struct Run {
    began: Stamp,
    /// A release has overlapped its present pass.
    must_repeat: bool,
    phase: Phase,
}

enum Phase {
    Stopping(Pass),
    AwaitingReleases,
    Releasing(RequestId),
}

impl StopPath {
    pub fn is_running(&self) -> bool {
        !self.runs.is_empty()
    }

    /// Since the bench started.
    pub fn has_run(&self) -> bool {
        self.latest.is_some()
    }

    /// Joins the run in progress, since nothing can have acted since it began, or starts one.
    pub fn start(&mut self, instrument: &Instrument, cx: &mut Context) -> RunWait {
        let meets_release = !self.releases.is_empty();
        let budget = budget(&instrument.installed);
        let deadline = cx.after(budget);
        let latest = self.runs.last().filter(|it| Some(it.began) == self.latest);
        if let Some(run) = latest.filter(|it| cx.since(it.began.at) < budget && !meets_release) {
            let run = run.began;
            return RunWait { run, deadline };
        }
        let run = cx.stamp();
        self.latest = Some(run);
        self.runs.push(Run {
            began: run,
            must_repeat: meets_release,
            phase: Phase::Stopping(Pass::begin(instrument, cx)),
        });
        RunWait { run, deadline }
    }

    /// For a cancelled command, whose receipt reports on the latest run.
    pub fn wait_for_latest(&self, device: &Installed, cx: &Context) -> Option<RunWait> {
        let deadline = cx.after(budget(device));
        self.latest.map(|run| RunWait { run, deadline })
    }

    pub fn result(&self, wait: RunWait, cx: &mut Context) -> Option<Result<(), MhsError>> {
        match self.results.iter().find(|(run, _)| *run == wait.run) {
            Some((_, result)) => Some(result.clone()),
            None => cx.is_due(wait.deadline).then(|| Err(timed_out())),
        }
    }

    /// Lifts the instrument's own latch.
    pub fn release(&mut self, instrument: &Instrument, cx: &mut Context) -> RequestId {
        let request = instrument.call(DriverCall::Release, Some(cx.after(RELEASE_LIMIT)), cx);
        self.releases.push(request);
        for run in &mut self.runs {
            run.must_repeat = true;
        }
        request
    }

    pub fn is_releasing(&self, request: RequestId) -> bool {
        self.releases.contains(&request)
    }

    /// Call it until it returns None.
    pub fn poll(
        &mut self,
        instrument: &Instrument,
        is_latched: bool,
        cx: &mut Context,
    ) -> Option<Notice> {
        for at in 0..self.releases.len() {
            if let Some(reply) = cx.driver_reply(self.releases[at]) {
                self.releases.remove(at);
                if let DriverReply::Done(Err(error)) = reply {
                    return Some(Notice::ReleaseFailed(error.to_string()));
                }
                break;
            }
        }
        for at in 0..self.runs.len() {
            if let Some(result) = self.poll_run(at, instrument, is_latched, cx) {
                let run = self.runs.remove(at);
                if self.results.len() == MAX_KEPT_RESULTS {
                    self.results.pop_front();
                }
                self.results.push_back((run.began, result.clone()));
                return Some(Notice::RunEnded {
                    result,
                    is_superseded: is_latched && matches!(run.phase, Phase::Releasing(_)),
                });
            }
        }
        None
    }

    fn poll_run(
        &mut self,
        at: usize,
        instrument: &Instrument,
        is_latched: bool,
        cx: &mut Context,
    ) -> Option<Result<(), MhsError>> {
        loop {
            let run = &mut self.runs[at];
            self.runs[at].phase = match &mut run.phase {
                Phase::Stopping(pass) => match pass.poll(instrument, cx)? {
                    _ if run.must_repeat => Phase::AwaitingReleases,
                    Ok(()) if !is_latched => Phase::Releasing(self.release(instrument, cx)),
                    result => return Some(result),
                },
                Phase::AwaitingReleases if self.releases.is_empty() => {
                    run.must_repeat = false;
                    Phase::Stopping(Pass::begin(instrument, cx))
                }
                Phase::Releasing(request) if !self.releases.contains(request) => {
                    return Some(Ok(()));
                }
                Phase::AwaitingReleases | Phase::Releasing(_) => return None,
            };
        }
    }
}

/// The native stop and the safe-state actions, sent once.
struct Pass {
    native: Native,
    /// The actions start then, even if the native stop has not answered.
    actions_from: Instant,
    give_up: Instant,
    /// Those that have yet to be sent, or why one cannot be.
    actions: VecDeque<Result<Checked, MhsError>>,
    running: Option<(RequestId, CapabilityId)>,
    /// The first action that failed.
    failure: Option<MhsError>,
}

enum Native {
    Sent(RequestId),
    Answered(Result<(), MhsError>),
}

impl Pass {
    fn begin(instrument: &Instrument, cx: &mut Context) -> Self {
        let actions_from = cx.after(budget(&instrument.installed));
        let give_up = actions_from + PATIENCE;
        Self {
            native: Native::Sent(instrument.call(DriverCall::Stop, Some(give_up), cx)),
            actions_from,
            give_up,
            actions: safe_state_actions(&instrument.installed),
            running: None,
            failure: None,
        }
    }

    fn poll(&mut self, instrument: &Instrument, cx: &mut Context) -> Option<Result<(), MhsError>> {
        if let Native::Sent(request) = self.native {
            match cx.driver_reply(request) {
                Some(DriverReply::Done(result)) => {
                    let result = result.map_err(|error| unreached("native_failed", error));
                    self.native = Native::Answered(result);
                }
                Some(_) => self.native = Native::Answered(Err(timed_out())),
                None => cx.wait_until(self.actions_from)?,
            }
        }
        self.poll_actions(instrument, cx)?;
        let Native::Answered(native) = &self.native else {
            return None;
        };
        let actions = self.failure.clone().map_or(Ok(()), Err);
        let result = native.clone().and(actions);
        Some(result.and_then(|()| check_has_stop_path(&instrument.installed)))
    }

    /// Sends them one after the other, and goes on after one that fails.
    fn poll_actions(&mut self, instrument: &Instrument, cx: &mut Context) -> Option<()> {
        loop {
            if let Some((request, class)) = &self.running {
                let failure = match cx.driver_reply(*request)? {
                    DriverReply::Done(result) => result.err().map(|it| action_failed(class, it)),
                    _ => {
                        self.actions.clear();
                        Some(timed_out())
                    }
                };
                self.failure = self.failure.take().or(failure);
                self.running = None;
            }
            match self.actions.pop_front() {
                Some(Ok(action)) => {
                    let class = action.capability_id().clone();
                    let call = DriverCall::SafeStateAction(action);
                    self.running = Some((instrument.call(call, Some(self.give_up), cx), class));
                }
                Some(Err(unsendable)) => drop(self.failure.get_or_insert(unsendable)),
                None => return Some(()),
            }
        }
    }
}

fn budget(device: &Installed) -> Duration {
    Duration::from_millis(device.description().safety.estop.latency_ms)
}

fn safe_state_actions(device: &Installed) -> VecDeque<Result<Checked, MhsError>> {
    let mut actions = VecDeque::new();
    for class in &device.description().safety.safe_state.achieved_by {
        let before = actions.len();
        let bindings = device.config.rules.contract.bindings();
        for binding in bindings.filter(|it| it.capability_id == *class) {
            let checked = binding.check(Value::Object(Object::new()));
            actions.push_back(checked.map_err(|error| action_failed(class, &error.message)));
        }
        if actions.len() == before {
            let why = format!("{class} is not bound");
            actions.push_back(Err(unreached("safe_state_unbound", why)));
        }
    }
    actions
}

fn check_has_stop_path(device: &Installed) -> Result<(), MhsError> {
    let description = device.description();
    let mut bindings = device.config.rules.contract.bindings();
    let can_act =
        !description.fabric.only_measures && bindings.any(|it| it.purpose == Purpose::Effect);
    if description.mode.is_physical() && can_act && !description.has_stop_path() {
        let why = "the device declares no way to stop";
        return Err(unreached(NO_STOP_PATH, why));
    }
    Ok(())
}

fn unreached(reason: &str, why: impl std::fmt::Display) -> MhsError {
    let message = format!("the safe state is not confirmed: {why}");
    MhsError::new(Code::SafeStateUnreached, message).reason(reason)
}

fn action_failed(class: &CapabilityId, why: impl std::fmt::Display) -> MhsError {
    unreached("action_failed", format!("{class}: {why}"))
}

fn timed_out() -> MhsError {
    unreached("timeout", "the instrument did not answer the stop in time")
}
