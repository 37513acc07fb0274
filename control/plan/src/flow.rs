//! How a run moves through a plan.
//!
//! [`Plan::advance`] is part of what every member applies, so it evaluates nothing: whether a
//! condition held is the leader's finding, and comes as an argument.

use std::ops::{ControlFlow, Range};

use serde::{Deserialize, Serialize};

use super::{Guard, MAX_REMEMBERED_STEPS, Plan, Scope, Step, Work};

/// A step in one pass of each loop around it. A run comes to each position at most once.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub step: usize,
    /// Outermost first, and from 1.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub passes: Vec<u64>,
}

/// How long each step is taken to wait for its turn and to last, beyond what the plan says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pace {
    pub waits_ms: Vec<u64>,
    pub lasts_ms: Vec<u64>,
}

/// A step that [`Plan::walk`] comes to.
pub struct Visit<'a> {
    pub at: &'a Position,
    /// Since the plan began.
    pub at_ms: u64,
    /// False if an output decides whether the run comes here.
    pub is_certain: bool,
}

impl Plan {
    /// The place of each loop around a position, with its pass.
    pub(super) fn passes_at(&self, at: &Position) -> impl Iterator<Item = (usize, u64)> {
        let loops = self.steps.get(at.step).into_iter().flat_map(|it| &it.loops);
        loops.copied().zip(at.passes.iter().copied())
    }

    /// The position as people read it: `fill/2/dose`.
    pub fn path(&self, at: &Position) -> String {
        let name = self.steps.get(at.step).map_or("", |step| &step.name);
        let (mut path, mut copied) = (String::new(), 0);
        for (place, pass) in self.passes_at(at) {
            let end = self.steps[place].name.len();
            path += &format!("{}/{pass}", &name[copied..end]);
            copied = end;
        }
        path + &name[copied..]
    }

    pub fn passes_of(&self, place: usize) -> u64 {
        match self.steps[place].work {
            Work::Loop { passes, .. } => passes,
            _ => 1,
        }
    }

    /// The most often that a run comes to this step.
    pub fn runs_of(&self, step: &Step) -> u64 {
        let passes = step.loops.iter().map(|place| self.passes_of(*place));
        passes.fold(1, u64::saturating_mul)
    }

    pub(super) fn count(&self, is_wanted: impl Fn(&Step) -> bool) -> u64 {
        let wanted = self.steps.iter().filter(|step| is_wanted(step));
        (wanted.map(|step| self.runs_of(step))).fold(0, u64::saturating_add)
    }

    /// The most steps that a run can have.
    pub fn steps_total(&self) -> usize {
        self.count(Step::is_counted) as usize
    }

    /// Whether its run remembers every step.
    pub fn is_short(&self) -> bool {
        self.count(Step::needs_leader) <= MAX_REMEMBERED_STEPS
    }

    /// Every position of a step, whatever conditions stand before it.
    pub fn positions(&self, step: usize) -> impl Iterator<Item = Position> {
        let loops = &self.steps[step].loops;
        (0..self.runs_of(&self.steps[step])).map(move |mut rest| {
            let mut passes = vec![0; loops.len()];
            for (pass, place) in passes.iter_mut().zip(loops).rev() {
                *pass = rest % self.passes_of(*place) + 1;
                rest /= self.passes_of(*place);
            }
            Position { step, passes }
        })
    }

    /// The place at which `finally` begins.
    pub fn finally(&self) -> Option<usize> {
        self.steps.iter().rposition(|it| it.work == Work::Finally)
    }

    /// Whether the two steps stand in branches that run side by side.
    pub fn are_concurrent(&self, one: usize, other: usize) -> bool {
        let (first, last) = (one.min(other), one.max(other));
        self.steps[..first].iter().any(|step| match &step.work {
            Work::Fork { branches, end } => {
                last < *end
                    && branches
                        .iter()
                        .any(|start| (first + 1..=last).contains(start))
            }
            _ => false,
        })
    }

    /// Where a guard's bounds are computed, while the run is `at` one of its steps.
    pub fn start_of(&self, guard: &Guard, at: &Position) -> Position {
        let step = guard.steps.start;
        let passes = at.passes.iter().take(self.steps[step].loops.len());
        Position {
            step,
            passes: passes.copied().collect(),
        }
    }

    /// The next step of each live branch, as a run begins. There are none once it is over.
    pub fn first_cursors(&self) -> Vec<Position> {
        let mut cursors = Vec::new();
        self.arrive(&mut cursors, vec![Position::default()]);
        cursors
    }

    /// Moves the branch that is at `done` on to its next step. `holds` is what its condition gave.
    pub fn advance(&self, cursors: &mut Vec<Position>, done: &Position, holds: bool) {
        cursors.retain(|cursor| cursor != done);
        self.arrive(cursors, vec![self.after(done.clone(), holds)]);
    }

    fn after(&self, mut at: Position, holds: bool) -> Position {
        match self.steps[at.step].work {
            Work::If { end, .. } if !holds => at.step = end,
            Work::Loop { .. } => {
                at.passes.push(1);
                at.step += 1;
            }
            Work::Next { start, .. } => match at.passes.pop() {
                Some(pass) if !holds && pass < self.passes_of(start) => {
                    at.passes.push(pass + 1);
                    at.step = start + 1;
                }
                _ => at.step += 1,
            },
            _ => at.step += 1,
        }
        at
    }

    /// Takes each of `moving` to the next step that needs the leader.
    fn arrive(&self, cursors: &mut Vec<Position>, mut moving: Vec<Position>) {
        while let Some(at) = moving.pop() {
            let Some(step) = self.steps.get(at.step) else {
                continue;
            };
            let moved_to = |step: usize| Position { step, ..at.clone() };
            match &step.work {
                _ if step.needs_leader() => cursors.push(at),
                Work::Fork { branches, .. } => {
                    moving.extend(branches.iter().copied().map(moved_to))
                }
                // The last branch to end goes on for all.
                Work::Join { fork } => {
                    let mut others = cursors.iter().chain(&moving);
                    if let Work::Fork { end, .. } = self.steps[*fork].work
                        && !others.any(|other| (*fork..end).contains(&other.step))
                    {
                        moving.push(moved_to(end));
                    }
                }
                _ => moving.push(self.after(at, false)),
            }
        }
        cursors.sort();
    }

    /// The time that its waits among `steps` are sure to take, as far as they are plain numbers.
    pub fn least_ms(&self, steps: Range<usize>) -> u64 {
        let (mut place, mut total) = (steps.start, 0_u64);
        while place < steps.end {
            let (ms, next) = match &self.steps[place].work {
                Work::DelayMs(delay) => (delay.plain().unwrap_or(0.0) as u64, place + 1),
                Work::Until { condition, .. } => (condition.for_ms.unwrap_or(0), place + 1),
                Work::If { end, .. } => (0, *end),
                Work::Loop { passes, end, .. } => {
                    let passes = if self.may_end_early(*end) { 1 } else { *passes };
                    (self.least_ms(place + 1..*end).saturating_mul(passes), *end)
                }
                Work::Fork { branches, end } => {
                    let each = spans(branches, *end).map(|span| self.least_ms(span));
                    (each.max().unwrap_or(0), *end)
                }
                _ => (0, place + 1),
            };
            (total, place) = (total.saturating_add(ms), next);
        }
        total
    }

    fn may_end_early(&self, end_of_loop: usize) -> bool {
        self.steps[end_of_loop - 1].needs_leader()
    }

    /// Comes to each step that a run may carry out, without running any. It takes branches one
    /// after another, each from the time of their fork.
    pub fn walk(&self, pace: &Pace, visit: &mut dyn FnMut(Visit) -> ControlFlow<()>) {
        let mut walk = Walk {
            plan: self,
            pace,
            visit,
            at: Position::default(),
            at_ms: 0,
        };
        let _stopped_or_done = walk.through(0..self.steps.len(), true);
    }
}

fn spans(starts: &[usize], end: usize) -> impl Iterator<Item = Range<usize>> {
    let ends = starts.iter().skip(1).copied().chain([end]);
    starts.iter().zip(ends).map(|(start, end)| *start..end)
}

struct Walk<'a> {
    plan: &'a Plan,
    pace: &'a Pace,
    visit: &'a mut dyn FnMut(Visit) -> ControlFlow<()>,
    at: Position,
    at_ms: u64,
}

impl Walk<'_> {
    fn through(&mut self, steps: Range<usize>, is_certain: bool) -> ControlFlow<()> {
        let (plan, mut place) = (self.plan, steps.start);
        while place < steps.end {
            self.at.step = place;
            if plan.steps[place].needs_leader() {
                self.carry_out(is_certain)?;
            }
            place = match &plan.steps[place].work {
                Work::If { condition, end } => {
                    let holds = Scope::new(plan, &self.at, None).holds(condition);
                    if holds != Ok(false) {
                        self.through(place + 1..*end, is_certain && holds.is_ok())?;
                    }
                    *end
                }
                Work::Loop { passes, end, .. } => {
                    self.repeat(place + 1..*end, *passes, is_certain)?;
                    *end
                }
                Work::Fork { branches, end } => {
                    let (forked_ms, mut joined_ms) = (self.at_ms, self.at_ms);
                    for span in spans(branches, *end) {
                        self.at_ms = forked_ms;
                        self.through(span, is_certain)?;
                        joined_ms = joined_ms.max(self.at_ms);
                    }
                    self.at_ms = joined_ms;
                    *end
                }
                _ => place + 1,
            };
        }
        ControlFlow::Continue(())
    }

    fn repeat(&mut self, body: Range<usize>, passes: u64, mut is_certain: bool) -> ControlFlow<()> {
        for pass in 1..=passes {
            self.at.passes.push(pass);
            self.through(body.clone(), is_certain)?;
            self.at.step = body.end - 1;
            let is_over = match &self.plan.steps[self.at.step].work {
                Work::Next {
                    until: Some(until), ..
                } => Scope::new(self.plan, &self.at, None).holds(until),
                _ => Ok(false),
            };
            self.at.passes.pop();
            match is_over {
                Ok(true) => break,
                known => is_certain &= known.is_ok(),
            }
        }
        ControlFlow::Continue(())
    }

    fn carry_out(&mut self, is_certain: bool) -> ControlFlow<()> {
        let place = self.at.step;
        let of = |times: &[u64]| times.get(place).copied().unwrap_or(0);
        self.at_ms = self
            .at_ms
            .saturating_add(of(&self.pace.waits_ms))
            .saturating_add(1);
        (self.visit)(Visit {
            at: &self.at,
            at_ms: self.at_ms,
            is_certain,
        })?;
        let own_ms = match &self.plan.steps[place].work {
            Work::DelayMs(delay) => Scope::new(self.plan, &self.at, None).delay_ms(delay).ok(),
            Work::Until { condition, .. } => condition.for_ms,
            Work::Command { action, .. } => action.ramp.and_then(|ramp| ramp.over_ms),
            _ => None,
        };
        let paced_ms = of(&self.pace.lasts_ms);
        let lasts_ms = match (&self.plan.steps[place].work, own_ms) {
            (Work::DelayMs(_), Some(known_ms)) => known_ms,
            _ => paced_ms.max(own_ms.unwrap_or(0)),
        };
        self.at_ms = self.at_ms.saturating_add(lasts_ms);
        ControlFlow::Continue(())
    }
}
