//! Conditions that must hold throughout a part of a plan.
//!
//! A guard is read at its own pace for as long as the run is among its steps, whatever those do.
//! It is also read before the first of them begins and after each ends, so none slips past it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fabric_plan::{DEFAULT_EVERY_MS, Guard, Position};
use fabric_schemas::{Code, MhsError};

use super::io::Io;
use super::readings::{Reader, Seen, Watch};
use crate::state::{Phase, PlanEntry};

#[derive(Default)]
pub(super) struct Guards {
    /// By the guard's place in the plan, and where it came into force.
    in_force: BTreeMap<(usize, Position), Result<GuardRun, MhsError>>,
}

struct GuardRun {
    watch: Watch,
    /// The latest reading met the condition, and no step has ended since it was asked for.
    holds: bool,
    /// A step has ended since the reading that is out was asked for.
    is_outdated: bool,
    wrong_since: Option<Instant>,
    /// Since when a good reading has been wanted, and what came instead.
    blind: Option<(Instant, String)>,
}

impl Guards {
    /// `ended` has the place of each step whose work has just ended.
    pub fn poll(&mut self, entry: &PlanEntry, ended: &[usize], io: &mut Io) {
        let (plan, progress) = (&entry.spec.plan, &entry.progress);
        let mut former = std::mem::take(&mut self.in_force);
        if progress.phase == Phase::Compensating {
            return;
        }
        for (index, guard) in plan.guards.iter().enumerate() {
            let mut cursors = progress.cursors.iter();
            let Some(cursor) = cursors.find(|at| guard.steps.contains(&at.step)) else {
                continue;
            };
            let key = (index, plan.start_of(guard, cursor));
            let run = former.remove(&key);
            let run = run.unwrap_or_else(|| GuardRun::new(entry, guard, &key.1, io));
            let has_stepped = ended.iter().any(|step| guard.steps.contains(step));
            let run = run.and_then(|mut run| run.poll(has_stepped, io).map(|()| run));
            self.in_force.insert(key, run);
        }
    }

    pub fn broken(&self) -> Option<&MhsError> {
        self.in_force.values().find_map(|run| run.as_ref().err())
    }

    /// Whether each guard of this step has been read since its last step ended, and held.
    pub fn hold_for(&self, entry: &PlanEntry, step: usize) -> bool {
        let guards = &entry.spec.plan.guards;
        (self.in_force.iter())
            .filter(|((index, _), _)| guards[*index].steps.contains(&step))
            .all(|(_, run)| run.as_ref().is_ok_and(|it| it.holds))
    }
}

impl GuardRun {
    fn new(entry: &PlanEntry, guard: &Guard, start: &Position, io: &Io) -> Result<Self, MhsError> {
        let PlanEntry { spec, progress } = entry;
        let reader = Reader::new(spec, &guard.device_id, guard.resource.as_ref())?;
        let condition = progress.in_scope(&spec.plan, start, false, |it| {
            it.condition(&guard.condition)
        })?;
        Ok(Self {
            watch: Watch::new(reader, condition, io),
            holds: false,
            is_outdated: false,
            wrong_since: None,
            blind: None,
        })
    }

    /// An error means that the guard is broken.
    fn poll(&mut self, has_stepped: bool, io: &mut Io) -> Result<(), MhsError> {
        let now = io.cx.now;
        let for_ms = self.watch.condition.for_ms.unwrap_or(0);
        if has_stepped {
            (self.holds, self.is_outdated) = (false, self.watch.is_waiting());
            self.watch.hurry(now);
        }
        while let Some(seen) = self.watch.poll(io) {
            let (asked_at, blind) = (self.watch.asked_at, self.blind.take());
            let is_outdated = std::mem::take(&mut self.is_outdated);
            if is_outdated {
                self.watch.hurry(now);
            }
            self.holds = false;
            match seen {
                Seen::Holds(_) => (self.holds, self.wrong_since) = (!is_outdated, None),
                Seen::Fails(finding) => {
                    let limit =
                        *self.wrong_since.get_or_insert(now) + Duration::from_millis(for_ms);
                    if now >= limit {
                        return Err(self.broken(&finding));
                    }
                    self.watch.hurry(limit);
                }
                Seen::NoGoodReading(finding) => {
                    self.blind = Some((blind.map_or(asked_at, |(since, _)| since), finding));
                    // A guard that is read seldom must not be broken by one failed reading.
                    self.watch
                        .hurry(now + Duration::from_millis(DEFAULT_EVERY_MS));
                }
                Seen::Refused(error) => return Err(self.broken(&error.message)),
            }
        }
        if self.watch.is_waiting() && self.blind.is_none() {
            self.blind = Some((self.watch.asked_at, "it does not answer".to_owned()));
        }
        let timeout_ms = self.watch.condition.timeout_ms;
        match &self.blind {
            Some((since, finding)) if now >= *since + Duration::from_millis(timeout_ms) => {
                Err(self.broken(&format!(
                    "it had no good reading for {timeout_ms} ms: {finding}"
                )))
            }
            _ => Ok(()),
        }
    }

    fn broken(&self, finding: &str) -> MhsError {
        let (device, condition) = (&self.watch.reader.device, &self.watch.condition);
        let message = format!(
            "a guard wants that {} {condition}, and {finding}",
            device.path()
        );
        let mut error = MhsError::new(Code::PreconditionUnmet, message).reason("guard_broken");
        error.retryable = false;
        error
            .detail("device_id", device)
            .detail("field", &condition.field)
    }
}
