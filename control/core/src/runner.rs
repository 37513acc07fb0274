//! The leader's work on plans: it starts each in its turn, carries out its steps, and ends it.
//!
//! What a step's result means for its plan is decided in [`state`](crate::state), where every
//! member applies it. The runner only finds that result.

mod announcements;
mod attempt;
mod command;
mod cuts;
mod guards;
mod io;
mod keep_alive;
mod protocol;
mod readings;
mod retries;
mod run;
mod shutdown;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fabric_plan::PlanId;
use fabric_schemas::ids::IdSource;
use fabric_schemas::{EndpointId, MhsError};

pub(crate) use self::announcements::PLAN_WAITING;
use self::io::Io;
pub use self::io::found_command;
pub use self::protocol::{Action, ApiCall, Event, FoundCuts, Reply, Request, StepCommand, Ticket};
pub use self::retries::COMMAND_DEADLINE;
use self::run::PlanRun;
use crate::Context;
use crate::context::Outbox;

/// How often each plan looks for what no event announces, such as an approval or an expiry.
const CHECK_EVERY: Duration = Duration::from_millis(100);

/// Runs the plans for one raft term. The member must have caught up with its own log before the
/// first event, and drops the runner when it no longer leads.
pub struct PlanRunner {
    term: u64,
    runs: BTreeMap<PlanId, Scheduled>,
    last_ticket: u64,
    out: Outbox<Action>,
}

struct Scheduled {
    run: PlanRun,
    /// The timers that have been set and are not yet due. The last is the earliest.
    timers: Vec<Instant>,
}

impl PlanRunner {
    pub fn new(term: u64, endpoint: EndpointId, ids: IdSource) -> Self {
        Self {
            term,
            runs: BTreeMap::new(),
            last_ticket: 0,
            out: Outbox::new(endpoint, ids),
        }
    }

    pub fn handle(&mut self, event: Event, cx: Context) -> Vec<Action> {
        match event {
            Event::PlansChanged => {
                self.runs.retain(|id, _| cx.state.plans.contains_key(id));
                for &plan in cx.state.plans.keys() {
                    self.poll(plan, None, cx);
                }
            }
            Event::Timer(plan) => self.poll(plan, None, cx),
            Event::Reply(ticket, reply) => self.poll(ticket.plan, Some((ticket, reply)), cx),
        }
        self.out.take()
    }

    fn poll(
        &mut self,
        plan: PlanId,
        reply: Option<(Ticket, Result<Reply, MhsError>)>,
        cx: Context,
    ) {
        let Some(entry) = cx.state.plans.get(&plan).filter(|entry| entry.is_live()) else {
            self.runs.remove(&plan);
            return;
        };
        let Scheduled { run, timers } = self.runs.entry(plan).or_insert_with(|| Scheduled {
            run: PlanRun::new(self.term),
            timers: Vec::new(),
        });
        let mut io = Io {
            cx,
            out: &mut self.out,
            plan,
            last_ticket: &mut self.last_ticket,
            reply,
            wake_at: cx.now + CHECK_EVERY,
        };
        run.poll(entry, &mut io);
        let wake_at = io.wake_at;
        timers.retain(|at| *at > cx.now);
        if timers.last().is_none_or(|earliest| wake_at < *earliest) {
            timers.push(wake_at);
            self.out.push(Action::SetTimer(wake_at, plan));
        }
    }
}
