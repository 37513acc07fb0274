//! Counts of what runs did, so that a pass can be weighed.

use std::collections::BTreeMap;
use std::fmt;

use fabric_schemas::receipt::Receipt;

use crate::check::{Observed, Verdict};
use crate::history::{Event, Loss};
use crate::incidents::Incident;
use crate::plans::{FINALLY, SECOND_BRANCH, Shape, Shown, submitted};
use crate::request::Request;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Heading {
    Calls,
    Answers,
    Plans,
    Shifts,
    Totals,
    Faults,
    Struck,
    Damage,
    Judged,
}

#[derive(Default)]
pub struct Tally(BTreeMap<Heading, BTreeMap<String, usize>>);

impl Tally {
    fn count(&mut self, heading: Heading, name: impl ToString, count: usize) {
        let counts = self.0.entry(heading).or_default();
        *counts.entry(name.to_string()).or_default() += count;
    }

    fn total(&self, heading: Heading) -> usize {
        self.0
            .get(&heading)
            .into_iter()
            .flat_map(BTreeMap::values)
            .sum()
    }

    /// The writes and doses that callers sent.
    pub fn commands(&self) -> usize {
        self.total(Heading::Answers)
    }

    pub fn faults(&self) -> usize {
        self.total(Heading::Faults)
    }

    pub fn add(&mut self, observed: &Observed, verdict: &Verdict) {
        for call in &observed.calls {
            self.count(Heading::Calls, call.request.kind(), 1);
            if call.command().is_some() {
                let answer = match &call.receipt {
                    Some(Receipt { replayed: true, .. }) => "a replayed receipt".to_owned(),
                    Some(receipt) => receipt.status.to_string(),
                    None if call.was_denied() => "an error: nothing was done".to_owned(),
                    None => "an error: outcome unknown".to_owned(),
                };
                self.count(Heading::Answers, answer, 1);
            }
        }
        for (_, event) in &observed.events {
            match event {
                Event::Fault(kind) => self.count(Heading::Faults, kind, 1),
                Event::Shift(shift) => {
                    self.count(Heading::Shifts, format!("{:?}", shift.ending), 1);
                    self.count(Heading::Shifts, "with a cut", shift.cut.is_some().into());
                }
                Event::Durability(it) => {
                    self.count(Heading::Totals, format!("seeds with durability {it:?}"), 1)
                }
                Event::Mended(harm) if matches!(harm.incident, Incident::FlippedBits { .. }) => {
                    let outcome = match (harm.victim.is_member(), harm.alarmed.is_some()) {
                        (true, true) => "a member's alarm was seen",
                        (true, false) => {
                            "a member was unharmed, or sound again before anybody looked"
                        }
                        (false, true) => "a bench raised an alarm, and was recovered",
                        (false, false) => "a bench was unharmed",
                    };
                    self.count(Heading::Damage, outcome, 1);
                }
                Event::Stalled(_) => self.count(Heading::Totals, "seconds with a stall", 1),
                _ => {}
            }
        }
        self.add_plans(observed);
        for order in &observed.struck {
            self.count(Heading::Struck, order, 1);
        }
        for actuation in observed.logs.values().flatten() {
            self.count(Heading::Totals, "commands that reached an instrument", 1);
            if let Some(fault) = actuation.fault {
                self.count(Heading::Struck, format!("instrument {fault:?}"), 1);
            }
        }
        self.count(Heading::Totals, "receipts in the record", verdict.receipts);
        self.count(
            Heading::Totals,
            "receipts that went with a bench's disk",
            verdict.lost,
        );
        self.count(
            Heading::Damage,
            "repairs of members in the record",
            verdict.repairs,
        );
        self.count(Heading::Totals, "calls excused by a stall", verdict.excused);
        for (promise, count) in &verdict.judged {
            self.count(Heading::Judged, format!("{promise:?}"), *count);
        }
    }

    fn add_plans(&mut self, observed: &Observed) {
        for (plan, _) in submitted(&observed.calls) {
            let mut calls = observed.calls.iter().rev();
            let last = calls.find(|it| matches!(it.request, Request::GetPlan(id) if id == plan.id));
            if let Some(Shown { state, .. }) = last.and_then(|call| call.result()) {
                self.count(Heading::Plans, state, 1);
            }
            let arrivals = plan.doses.iter().flat_map(|(device, amount)| {
                (observed.logs[device].iter()).filter(|it| it.amount == *amount)
            });
            let times: Vec<_> = arrivals.map(|it| it.at).collect();
            self.count(Heading::Plans, "doses that reached a pump", times.len());
            let has_arrived = |(device, amount): &&(crate::facility::Device, f64)| {
                observed.logs[device].iter().any(|it| it.amount == *amount)
            };
            if plan.shape != Shape::Straight {
                let branches = plan.doses[SECOND_BRANCH - 1..FINALLY]
                    .iter()
                    .filter(has_arrived);
                self.count(Heading::Plans, "doses of a branch", branches.count());
                let last = plan.doses[FINALLY..].iter().filter(has_arrived);
                self.count(Heading::Plans, "doses of `finally`", last.count());
            }
            let spans_loss = observed.events.iter().any(|(at, event)| {
                matches!(event, Event::Drilled(Loss::Cluster, _))
                    && (times.first() < Some(at) && Some(at) < times.last())
            });
            let name = "went on after every member was lost";
            self.count(Heading::Plans, name, spans_loss.into());
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (heading, counts) in &self.0 {
            let title = match heading {
                Heading::Calls => "Calls",
                Heading::Answers => "Answers to writes and doses",
                Heading::Plans => "Plans",
                Heading::Shifts => "Owners of ovens, by how they were to end",
                Heading::Totals => "Totals",
                Heading::Faults => "Faults begun",
                Heading::Struck => "Faults that a process or an instrument says it suffered",
                Heading::Damage => "What came of flipped bits",
                Heading::Judged => "Observations judged",
            };
            writeln!(f, "\n{title}")?;
            for (name, count) in counts {
                writeln!(f, "{count:9}  {name}")?;
            }
        }
        Ok(())
    }
}
