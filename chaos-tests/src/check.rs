//! The checker: one rule for each promise.
//!
//! It believes the instruments' logs and the order of events in this process. What the facility
//! says of itself, in answers and in evidence, is what is judged. No rule fails a thing for being slow.

mod confirmations;
mod damage;
mod envelope;
mod evidence;
mod leases;
mod losses;
mod outcomes;
mod outputs;
mod overtaking;
mod permits;
mod plans;
mod service;
mod stops;
mod time;
mod witnesses;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_drivers::simulated::{Actuation, Switching};
use fabric_evidence::Bundle;
use fabric_fault_points::Order;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{CommandId, Timestamp};
use porcupine_rs::{CheckResult, Model, Operation};

use self::losses::DiskLoss;
use crate::facility::{Change, Device, Host};
use crate::history::{Call, Event};
use crate::recovery::Exports;

const MAX_SHOWN_BREACHES: usize = 12;
const LONGEST_SEARCH: Duration = Duration::from_secs(120);

/// All that is known of one run.
pub struct Observed {
    pub began: Instant,
    /// By a right clock.
    pub ended_at: Timestamp,
    pub calls: Vec<Arc<Call>>,
    pub events: Vec<(Instant, Event)>,
    pub logs: BTreeMap<Device, Vec<Actuation>>,
    /// Of the ovens.
    pub switchings: BTreeMap<Device, Vec<Switching>>,
    /// Of instruments with a latch of their own: each time that it was set (true) or lifted.
    pub latchings: BTreeMap<Device, Vec<(Instant, bool)>>,
    /// With the CA's certificate; or why the healed facility did not get that far.
    pub evidence: Result<(Exports, String), String>,
    pub struck: Vec<Order>,
    pub panics: Vec<String>,
}

/// P1 to P13 are those of `docs/architecture.md`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    P1,
    P2,
    P3,
    P4,
    P5,
    P6,
    P7,
    P8,
    P9,
    P10,
    P11,
    P12,
    P13,
    /// A wrong clock ends no session or token early.
    Time,
    /// A plan repeats no step, whatever becomes of its leader.
    Plans,
    /// Once healed it works and converges, and no process ever fails by itself.
    Recovery,
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub breaches: Vec<(Promise, String)>,
    /// How many observations could have shown each promise broken.
    pub judged: BTreeMap<Promise, usize>,
    /// Calls that had to be served, and whose failure a stall of this machine explains.
    pub excused: usize,
    pub receipts: usize,
    /// Receipts that callers were given and the record lacks, as P4 allows after a disk's loss.
    pub lost: usize,
    /// How often a member has taken a sound copy from the others.
    pub repairs: usize,
}

impl Verdict {
    fn expect(&mut self, promise: Promise, holds: bool, breach: impl FnOnce() -> String) {
        *self.judged.entry(promise).or_default() += 1;
        if !holds {
            self.breaches.push((promise, breach()));
        }
    }

    /// A search that does not end proves nothing, so it fails too.
    fn expect_linearizable<M: Model>(&mut self, subject: &str, history: &[Operation<M>]) {
        let found = porcupine_rs::check_operations_timeout(history, LONGEST_SEARCH);
        self.expect(Promise::P7, found == CheckResult::Ok, || {
            let show = |it: &Operation<M>| {
                let [from, to] = [it.call_time, it.return_time].map(|ns| ns as f64 / 1e9);
                format!("\n      {from:.3} to {to:.3}: {:?}", it.op)
            };
            let operations: String = history.iter().map(show).collect();
            format!("the history of {subject} is not linearizable ({found:?}):{operations}")
        });
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (promise, breach) in self.breaches.iter().take(MAX_SHOWN_BREACHES) {
            writeln!(f, "  {promise:?}: {breach}")?;
        }
        match self.breaches.len().saturating_sub(MAX_SHOWN_BREACHES) {
            0 => Ok(()),
            more => writeln!(f, "  and {more} more"),
        }
    }
}

pub fn judge(observed: &Observed) -> Verdict {
    let (case, mut verdict) = (Case::new(observed), Verdict::default());
    check_recovery(observed, &mut verdict);
    envelope::check(&case, &mut verdict);
    outcomes::check_once(&case, &mut verdict);
    plans::check_steps(&case, &mut verdict);
    leases::check(&case, &mut verdict);
    service::check(&case, &mut verdict);
    time::check(&case, &mut verdict);
    // The other rules read the record. Without one, the run has failed already.
    if let Ok((exports, ca_pem)) = &observed.evidence {
        verdict.receipts = case.record.len();
        outcomes::check_truth(&case, &mut verdict);
        evidence::check_kept(&case, exports, &mut verdict);
        evidence::check_sealed(&case, exports, ca_pem, &mut verdict);
        stops::check(&case, &mut verdict);
        overtaking::check(&case, &mut verdict);
        outputs::check(&case, &mut verdict);
        confirmations::check(&case, &mut verdict);
        permits::check(&case, &mut verdict);
        plans::check_receipts(&case, &mut verdict);
        damage::check(&case, &mut verdict);
        witnesses::check(&case, &mut verdict);
    }
    verdict.breaches.sort_by_key(|(promise, _)| *promise);
    verdict
}

fn check_recovery(observed: &Observed, verdict: &mut Verdict) {
    let failures = observed.events.iter().filter_map(|(_, event)| match event {
        Event::Process(host, change @ Change::Failed(_)) => Some(format!("{host} {change}")),
        _ => None,
    });
    let panics = observed.panics.iter().cloned();
    let setback = observed.evidence.as_ref().err().cloned();
    for breach in setback.into_iter().chain(panics).chain(failures) {
        verdict.breaches.push((Promise::Recovery, breach));
    }
}

fn receipts(pages: &[Bundle]) -> Vec<Receipt> {
    // P5's verifier reports one that cannot be read.
    let texts = pages.iter().flat_map(|page| &page.receipts);
    (texts.filter_map(|text| serde_json::from_str(text.get()).ok())).collect()
}

/// One amount for one device: every call that asked for it, and each time that it arrived.
#[derive(Default)]
struct Attempts<'a> {
    calls: Vec<&'a Call>,
    arrivals: Vec<&'a Actuation>,
}

impl Attempts<'_> {
    fn first_sent(&self) -> Option<Instant> {
        self.calls.first().map(|call| call.began)
    }

    fn command_ids(&self) -> Vec<CommandId> {
        let commands = self.calls.iter().filter_map(|call| call.command());
        let mut ids: Vec<_> = commands.map(|command| command.id).collect();
        ids.sort();
        ids.dedup();
        ids
    }
}

/// The observations, indexed.
struct Case<'a> {
    observed: &'a Observed,
    /// By device, and the bits of the amount.
    attempts: BTreeMap<(Device, u64), Attempts<'a>>,
    /// The first member's copy. P5 compares it with the others'.
    record: Vec<Receipt>,
    /// Places in `record`.
    by_command: HashMap<CommandId, Vec<usize>>,
    losses: Vec<DiskLoss>,
}

impl<'a> Case<'a> {
    fn new(observed: &'a Observed) -> Self {
        let mut attempts = BTreeMap::<_, Attempts>::new();
        for call in &observed.calls {
            let command = call.command().map(|it| (it.device, it.amount));
            let doses = call.plan().into_iter().flat_map(|plan| plan.doses.clone());
            for (device, amount) in doses.chain(command) {
                let key = (device, amount.to_bits());
                attempts.entry(key).or_default().calls.push(call);
            }
        }
        for (device, log) in &observed.logs {
            for arrival in log {
                let key = (*device, arrival.amount.to_bits());
                attempts.entry(key).or_default().arrivals.push(arrival);
            }
        }
        let exports = observed.evidence.as_ref().ok();
        let first = exports.and_then(|(exports, _)| exports.get(&Host::Member(1)));
        let record = first.map(|pages| receipts(pages)).unwrap_or_default();
        let mut by_command = HashMap::<_, Vec<_>>::new();
        for (place, receipt) in record.iter().enumerate() {
            by_command
                .entry(receipt.command_id)
                .or_default()
                .push(place);
        }
        Self {
            observed,
            attempts,
            record,
            by_command,
            losses: losses::of(observed),
        }
    }

    /// All but the steps of plans, which have a rule of their own.
    fn attempts(&self) -> impl Iterator<Item = (Device, f64, &Attempts<'a>)> {
        let is_step = |attempts: &Attempts| attempts.calls.iter().any(|call| call.plan().is_some());
        let all = self.attempts.iter().filter(move |(_, it)| !is_step(it));
        all.map(|((device, bits), attempts)| (*device, f64::from_bits(*bits), attempts))
    }

    /// When the command that arrived was first sent. None if nobody sent it, which P1 reports.
    fn first_sent(&self, device: Device, arrival: &Actuation) -> Option<Instant> {
        self.attempts[&(device, arrival.amount.to_bits())].first_sent()
    }

    /// By the oven's own log.
    fn is_on(&self, oven: Device, at: Instant) -> bool {
        let mut log = self.observed.switchings[&oven].iter();
        log.rfind(|it| it.at <= at).is_some_and(|it| it.is_on)
    }

    /// A command's receipts in the record, in order.
    fn recorded(&self, id: CommandId) -> impl Iterator<Item = &Receipt> {
        let places = self.by_command.get(&id).into_iter().flatten();
        places.map(|place| &self.record[*place])
    }

    /// A moment as the timeline has it.
    fn time(&self, at: Instant) -> String {
        let since = at.saturating_duration_since(self.observed.began);
        format!("{:.3}", since.as_secs_f64())
    }

    /// Something that took effect at one moment after `began`. With no end, it may never have.
    fn operation<M: Model>(
        &self,
        op: M::Op,
        began: Instant,
        ended: Option<Instant>,
    ) -> Operation<M> {
        let ns = |at: Instant| at.saturating_duration_since(self.observed.began).as_nanos() as i64;
        Operation {
            client_id: None,
            call_time: ns(began),
            return_time: ended.map_or(i64::MAX, |ended| ns(ended.max(began))),
            op,
            metadata: None,
        }
    }
}
