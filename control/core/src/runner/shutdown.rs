//! What is left to do once a plan has its verdict and has lost its session.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fabric_proto::bench::{BenchCall, CommandRef};
use fabric_schemas::owner::{Cause, End, OutputState};
use fabric_schemas::status::SafetyStatus;
use fabric_schemas::{Code, DeviceId, MhsError, SessionId};

use super::io::{Exchange, Io};
use super::protocol::Reply;
use super::retries::{RetryBudget, outcome_unknown};
use crate::state::{AttemptResult, PlanSpec, State, is_still_running};

const SWITCH_OFF_WITHIN: Duration = Duration::from_secs(10);
const ASK_EVERY: Duration = Duration::from_millis(50);

fn session_closed(session_id: &SessionId, state: &State) -> BenchCall {
    let closed = state
        .sessions
        .get(session_id)
        .filter(|it| it.closed_at.is_some());
    let expired = || End::Abandoned(Cause::new("its plan's session expired"));
    BenchCall::SessionClosed {
        session_id: session_id.clone(),
        end: closed.map_or_else(expired, |session| session.end()),
    }
}

/// Finds out what became of the command that was running.
pub(super) struct Abort {
    command: CommandRef,
    /// Once the bench has heard that the session is closed, no copy of the command that has yet
    /// to act will. Only then does it mean something that the bench does not know the command.
    has_heard: bool,
    exchange: Exchange,
    budget: RetryBudget,
}

impl Abort {
    pub fn new(command: CommandRef, io: &mut Io) -> Self {
        Self {
            command,
            has_heard: false,
            exchange: Exchange::default(),
            budget: RetryBudget::new(io),
        }
    }

    pub fn poll(&mut self, session: &SessionId, io: &mut Io) -> Option<AttemptResult> {
        let state = io.cx.state;
        loop {
            let cause = if self.has_heard {
                match self.exchange.find_command(io, &self.command)? {
                    Ok(None) => return Some(AttemptResult::never_ran()),
                    Ok(Some(it)) if !is_still_running(&it) => return Some(AttemptResult::of(&it)),
                    Ok(Some(_)) => MhsError::new(Code::DeviceBusy, "it has not stopped"),
                    Err(error) => error,
                }
            } else {
                let closed = || session_closed(session, state);
                match self
                    .exchange
                    .call_bench(io, &self.command.device_id, closed)?
                {
                    Ok(_) => {
                        self.has_heard = true;
                        continue;
                    }
                    Err(error) => error,
                }
            };
            let Some(pause) = self.budget.next_pause() else {
                return Some(outcome_unknown(&cause));
            };
            self.has_heard = false;
            self.exchange.pause(pause, io);
        }
    }
}

/// Waits until the outputs of a plan that did not complete are off, so that whoever reads that
/// the plan has ended can count on that.
pub(super) struct SwitchOff {
    benches: Vec<AtBench>,
    deadline: Instant,
}

struct AtBench {
    devices: Vec<DeviceId>,
    has_heard: bool,
    exchange: Exchange,
    is_off: Option<bool>,
}

impl SwitchOff {
    pub fn new(spec: &PlanSpec, io: &Io) -> Self {
        let mut by_bench = BTreeMap::<_, Vec<_>>::new();
        for device in spec.devices_with_outputs(io.cx.state) {
            by_bench
                .entry(device.bench())
                .or_default()
                .push(device.clone());
        }
        let benches = by_bench.into_values().map(|devices| AtBench {
            devices,
            has_heard: false,
            exchange: Exchange::default(),
            is_off: None,
        });
        Self {
            benches: benches.collect(),
            deadline: io.cx.now + SWITCH_OFF_WITHIN,
        }
    }

    /// Whether every bench has confirmed it. One that is away is not waited for: it switches its
    /// outputs off by itself once it hears of the end, or the session runs out.
    pub fn poll(&mut self, session: &SessionId, io: &mut Io) -> Option<bool> {
        for bench in self.benches.iter_mut().filter(|it| it.is_off.is_none()) {
            bench.is_off = bench.poll(session, io);
        }
        if self.benches.iter().any(|bench| bench.is_off.is_none()) {
            io.wait_until(self.deadline)?;
        }
        Some(self.benches.iter().all(|bench| bench.is_off == Some(true)))
    }
}

impl AtBench {
    fn poll(&mut self, session: &SessionId, io: &mut Io) -> Option<bool> {
        let (any, state) = (&self.devices[0], io.cx.state);
        if !self.has_heard {
            let closed = || session_closed(session, state);
            if self.exchange.call_bench(io, any, closed)?.is_err() {
                return Some(false);
            }
            self.has_heard = true;
        }
        // The bench may have begun to switch off earlier, when it heard that the lease had ended.
        // Its answer to the close then does not wait for that.
        let is_going_off = |status: &SafetyStatus| {
            status.output.as_ref().is_some_and(|output| {
                output.state == OutputState::SwitchingOff
                    || output.state == OutputState::Owned
                        && output.session_id.as_ref() == Some(session)
            })
        };
        loop {
            let reply = self
                .exchange
                .call_bench(io, any, || BenchCall::SafetyStatus {
                    device_ids: self.devices.clone(),
                    permits: Vec::new(),
                })?;
            match reply.and_then(Reply::of_bench::<Vec<SafetyStatus>>) {
                Ok(statuses) if statuses.iter().any(is_going_off) => {
                    self.exchange.pause(ASK_EVERY, io)
                }
                reply => return Some(reply.is_ok()),
            }
        }
    }
}
