//! The facility's time by majority, and the alarm about a clock that disagrees with it.
//!
//! The time runs on the leader's monotonic clock, and moves forward to whatever a majority of the
//! voters' clocks has reached. So a minority cannot move it, and only an operator can set it back.
//!
//! A lone member cannot tell a wrong clock from a long shutdown, so its benches are its witnesses.
//! Their clocks never take the time further than a member's.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fabric_schemas::alarm::{Alarm, AlarmKind};
use fabric_schemas::time::CLOCK_TOLERANCE;
use fabric_schemas::{Name, Timestamp};

use crate::state::State;

/// An older reading counts for nothing: its process is gone.
const FRESH_FOR: Duration = Duration::from_secs(5);
/// So much a lone member that has just started takes from its own clock, with no witness.
const RESTART_STEP: Duration = Duration::from_secs(300);
/// For so long after the start, a bench that has not linked counts against a step. Otherwise one on
/// the member's own machine, with the same wrong clock, could be the only witness.
const AWAIT_BENCHES: Duration = Duration::from_secs(10);
/// A member hears of a step in the time a moment after the leader has taken it.
const ALARM_AFTER: Duration = Duration::from_secs(3);

/// The facility's time as this member has carried it on its monotonic clock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Carried {
    Agreed(Timestamp),
    /// The member has started from its disk, and does not know how long it was off.
    AtLeast(Timestamp),
}

impl Carried {
    fn time(self) -> Timestamp {
        let (Self::Agreed(time) | Self::AtLeast(time)) = self;
        time
    }
}

/// What one member has heard of every clock, its own included.
pub struct Clocks {
    started: Instant,
    readings: BTreeMap<Name, Reading>,
    wrong_since: BTreeMap<Name, Instant>,
}

/// The clock showed `time` at some moment between the other two.
struct Reading {
    time: Timestamp,
    asked: Instant,
    answered: Instant,
}

/// What a clock shows now, as far as a reading tells.
#[derive(Clone, Copy)]
struct Shown {
    at_least: Timestamp,
    at_most: Timestamp,
}

impl Reading {
    fn shown(&self, now: Instant) -> Option<Shown> {
        (now - self.answered < FRESH_FOR).then(|| Shown {
            at_least: self.time.plus(now - self.answered),
            at_most: self.time.plus(now - self.asked),
        })
    }
}

impl Shown {
    fn is_behind(&self, time: Timestamp) -> bool {
        time.since(self.at_most) > CLOCK_TOLERANCE
    }
}

/// The latest time that a majority of `electorate` clocks has reached.
fn reached_by_majority(clocks: &[Shown], electorate: usize) -> Option<Timestamp> {
    let mut times: Vec<_> = clocks.iter().map(|it| it.at_least).collect();
    times.sort_unstable();
    times.into_iter().nth_back(electorate / 2)
}

/// The earliest time that a majority of `electorate` clocks has not passed.
fn not_passed_by_majority(clocks: &[Shown], electorate: usize) -> Option<Timestamp> {
    let mut times: Vec<_> = clocks.iter().map(|it| it.at_most).collect();
    times.sort_unstable();
    times.into_iter().nth(electorate / 2)
}

/// A facility that has only been founded has nothing but this clock's word anyway.
fn is_unused(state: &State) -> bool {
    state.benches.is_empty() && state.facility().is_ok_and(|it| it.head.seq <= 1)
}

impl Clocks {
    pub fn new(started: Instant) -> Self {
        Self {
            started,
            readings: BTreeMap::new(),
            wrong_since: BTreeMap::new(),
        }
    }

    /// The clock of a member or a bench showed `time` between `asked` and `answered`.
    pub fn note(&mut self, process: Name, time: Timestamp, asked: Instant, answered: Instant) {
        let reading = Reading {
            time,
            asked,
            answered,
        };
        self.readings.insert(process, reading);
    }

    fn shown_by<'a>(&self, names: impl Iterator<Item = &'a Name>, now: Instant) -> Vec<Shown> {
        let shown = names.filter_map(|name| self.readings.get(name)?.shown(now));
        shown.collect()
    }

    /// The time that a majority of the voters' clocks has reached. An operator may set no other.
    pub fn time_of_majority(&self, state: &State, now: Instant) -> Option<Timestamp> {
        reached_by_majority(&self.shown_by(state.voters(), now), state.voters().count())
    }

    /// The leader's decision: the time that the clocks agree on. It is at most a little before
    /// `carried`, which has then drifted. With None, the time just runs on.
    pub fn judge(&self, state: &State, carried: Carried, now: Instant) -> Option<Timestamp> {
        let (voters, time) = (state.voters().count(), carried.time());
        let members = self.shown_by(state.voters(), now);
        let reached = reached_by_majority(&members, voters)?;
        let in_time = members.iter().filter(|it| !it.is_behind(time));
        let in_time: Vec<_> = in_time.copied().collect();
        let longest_step = match carried {
            _ if voters > 1 => Duration::MAX,
            Carried::AtLeast(_) if is_unused(state) => Duration::MAX,
            Carried::AtLeast(_) => RESTART_STEP,
            Carried::Agreed(_) => CLOCK_TOLERANCE,
        };
        let has_majority = in_time.len() > voters / 2;
        if has_majority && reached.since(time) <= longest_step {
            let not_passed = not_passed_by_majority(&members, voters)?;
            return Some(reached.max(time.min(not_passed)));
        }
        match carried {
            // The members' clocks have been set back, which is no reason to move.
            Carried::Agreed(_) if !has_majority => None,
            _ => self.with_witnesses(state, in_time, time, now),
        }
    }

    /// A clock that is behind a time which has passed is known to be wrong, and has no say.
    fn with_witnesses(
        &self,
        state: &State,
        members: Vec<Shown>,
        passed: Timestamp,
        now: Instant,
    ) -> Option<Timestamp> {
        let mut benches = self.shown_by(state.benches.keys(), now);
        benches.retain(|it| !it.is_behind(passed));
        let witnesses = match benches.len() {
            0 => return None,
            _ if now - self.started < AWAIT_BENCHES => state.benches.len(),
            heard => heard,
        };
        let latest_member = members.iter().map(|it| it.at_least).max();
        let electorate = members.len() + witnesses;
        let reached = reached_by_majority(&[members, benches].concat(), electorate)?;
        Some(reached.min(latest_member.unwrap_or(reached)).max(passed))
    }

    /// The clocks that have disagreed with the facility's `time` at every review for a while.
    pub fn review(&mut self, time: Timestamp, now: Instant) -> Vec<Alarm> {
        self.readings.retain(|_, it| it.shown(now).is_some());
        let earlier = std::mem::take(&mut self.wrong_since);
        let mut alarms = Vec::new();
        for (process, reading) in &self.readings {
            let Some(problem) = reading.shown(now).and_then(|it| problem_of(it, time)) else {
                continue;
            };
            let since = earlier.get(process).copied().unwrap_or(now);
            self.wrong_since.insert(process.clone(), since);
            if now - since >= ALARM_AFTER {
                alarms.push(Alarm {
                    kind: AlarmKind::Clock,
                    part: String::new(),
                    process: process.clone(),
                    message: format!("its clock is {problem} the facility's time"),
                    remedy: "Set that machine's clock. If it is right, and the facility's time is \
                             wrong, run `labfabric time set`."
                        .to_owned(),
                });
            }
        }
        alarms
    }
}

/// Such as `3 days ahead of`.
fn problem_of(shown: Shown, time: Timestamp) -> Option<String> {
    let (by, side) = match shown.at_least.since(time) {
        ahead if ahead > CLOCK_TOLERANCE => (ahead, "ahead of"),
        _ if shown.is_behind(time) => (time.since(shown.at_most), "behind"),
        _ => return None,
    };
    let (unit_s, unit) = match by.as_secs() {
        ..120 => (1, "s"),
        120..7200 => (60, "minutes"),
        7200..172_800 => (3600, "hours"),
        _ => (86_400, "days"),
    };
    Some(format!(
        "{} {unit} {side}",
        (by.as_secs() + unit_s / 2) / unit_s
    ))
}
