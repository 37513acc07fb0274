//! Counts of what runs did, so that a pass can be weighed.

use std::collections::BTreeMap;
use std::fmt;

use fabric_schemas::receipt::Receipt;

use crate::check::{Observed, Verdict};
use crate::history::Event;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Heading {
    Calls,
    Answers,
    Totals,
    Faults,
    Struck,
    Judged,
}

#[derive(Default)]
pub struct Tally(BTreeMap<Heading, BTreeMap<String, usize>>);

impl Tally {
    fn count(&mut self, heading: Heading, name: impl ToString, count: usize) {
        let counts = self.0.entry(heading).or_default();
        *counts.entry(name.to_string()).or_default() += count;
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
                Event::Stalled(_) => self.count(Heading::Totals, "seconds with a stall", 1),
                _ => {}
            }
        }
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
        self.count(Heading::Totals, "calls excused by a stall", verdict.excused);
        for (promise, count) in &verdict.judged {
            self.count(Heading::Judged, format!("{promise:?}"), *count);
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (heading, counts) in &self.0 {
            let title = match heading {
                Heading::Calls => "Calls",
                Heading::Answers => "Answers to writes and doses",
                Heading::Totals => "Totals",
                Heading::Faults => "Faults begun",
                Heading::Struck => "Faults that a process or an instrument says it suffered",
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
