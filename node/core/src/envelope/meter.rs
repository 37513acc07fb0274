//! Use within a window, for budgets (CORE-047) and rate limits.

use std::collections::BTreeMap;

use fabric_envelope::contract::{BindingContract, Budget, Checked, Contract};
use fabric_schemas::purpose::Purpose;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::status::BudgetStatus;
use fabric_schemas::{Code, MhsError, SessionId};
use serde::{Deserialize, Serialize};

use super::guards::{exceeds, quantity};
use super::{Disturbance, Ledger, Request, Unsettled};

/// Use is kept in this many slices of its window, so a meter's size is bounded.
/// It leaves the window up to one slice late, never early.
const SLICES: u64 = 120;
/// Dropping the stalest gives away nothing that opening a new session would not.
const MAX_SESSION_METERS: usize = 256;
const NEVER: u64 = u64::MAX;

/// An amount to enter on a meter. With no window it counts for as long as its session.
#[derive(Clone, Debug)]
pub struct Draw {
    pub meter: String,
    pub amount: f64,
    pub window_ms: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Meters(BTreeMap<String, Meter>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Meter {
    drawn_ms: u64,
    /// When each amount leaves the window, soonest first.
    slices: Vec<(u64, f64)>,
}

impl Meters {
    fn slices(&self, meter: &str, now_ms: u64) -> impl Iterator<Item = (u64, f64)> {
        let slices = self.0.get(meter).into_iter().flat_map(|m| &m.slices);
        slices
            .copied()
            .filter(move |(expires_ms, _)| *expires_ms > now_ms)
    }

    pub fn used(&self, meter: &str, now_ms: u64) -> f64 {
        self.slices(meter, now_ms)
            .fold(0.0, |used, (_, amount)| used + amount)
    }

    /// None if `draw` fits under `limit` now. Otherwise how long until it does, if ever.
    pub fn shortfall(&self, draw: &Draw, limit: f64, now_ms: u64) -> Option<Option<u64>> {
        let mut total = self.used(&draw.meter, now_ms) + draw.amount;
        if !exceeds(total, limit) {
            return None;
        }
        let frees_enough = self.slices(&draw.meter, now_ms).find(|(_, amount)| {
            total -= amount;
            !exceeds(total, limit)
        });
        let expires_ms = frees_enough.map(|(expires_ms, _)| expires_ms);
        Some(expires_ms.filter(|ms| *ms != NEVER).map(|ms| ms - now_ms))
    }

    /// Returns when the amount leaves its window.
    pub fn draw(&mut self, draw: &Draw, now_ms: u64) -> u64 {
        let expires_ms = draw.window_ms.map_or(NEVER, |window_ms| {
            let slice_ms = (window_ms / SLICES).max(1);
            now_ms.next_multiple_of(slice_ms).saturating_add(window_ms)
        });
        self.forget(now_ms);
        let meter = self.0.entry(draw.meter.clone()).or_default();
        meter.drawn_ms = now_ms;
        match meter.slices.last_mut() {
            Some((last_ms, amount)) if *last_ms == expires_ms => *amount += draw.amount,
            _ => meter.slices.push((expires_ms, draw.amount)),
        }
        expires_ms
    }

    /// Enters an amount that was drawn `age_ms` ago, in whatever order such amounts come.
    fn backdate(&mut self, draw: &Draw, age_ms: u64, now_ms: u64) {
        let Some(window_ms) = draw.window_ms else {
            self.draw(draw, now_ms);
            return;
        };
        if age_ms < window_ms {
            let slice_ms = (window_ms / SLICES).max(1);
            let left_ms = window_ms - age_ms / slice_ms * slice_ms;
            let expires_ms = now_ms.next_multiple_of(slice_ms).saturating_add(left_ms);
            let slices = &mut self.0.entry(draw.meter.clone()).or_default().slices;
            match slices.binary_search_by_key(&expires_ms, |(expires_ms, _)| *expires_ms) {
                Ok(place) => slices[place].1 += draw.amount,
                Err(place) => slices.insert(place, (expires_ms, draw.amount)),
            }
        }
    }

    /// Of two meters with one name, it keeps the one that shows more use.
    pub fn keep_fuller(&mut self, other: &Self) {
        for (name, meter) in &other.0 {
            if other.used(name, meter.drawn_ms) > self.used(name, meter.drawn_ms) {
                self.0.insert(name.clone(), meter.clone());
            }
        }
    }

    pub fn refund(&mut self, draw: &Draw, expires_ms: u64) {
        let slices = self.0.get_mut(&draw.meter).map(|meter| &mut meter.slices);
        if let Some((_, amount)) = slices.into_iter().flatten().find(|s| s.0 == expires_ms) {
            *amount = (*amount - draw.amount).max(0.0);
        }
    }

    fn forget(&mut self, now_ms: u64) {
        self.0.retain(|_, meter| {
            meter.slices.retain(|(expires_ms, _)| *expires_ms > now_ms);
            !meter.slices.is_empty()
        });
        let of_sessions = || self.0.iter().filter(|(_, m)| m.slices[0].0 == NEVER);
        if of_sessions().count() > MAX_SESSION_METERS
            && let Some((stalest, _)) = of_sessions().min_by_key(|(_, meter)| meter.drawn_ms)
        {
            self.0.remove(&stalest.clone());
        }
    }
}

/// Budgets are pooled by class, so the name leaves the resource out.
fn budget_meter(binding: &BindingContract, budget: &Budget, session: Option<&SessionId>) -> String {
    let name = format!(
        "{} {} {}",
        binding.capability_id, budget.path, budget.window
    );
    match (budget.window.length_ms(), session) {
        (None, Some(session)) => format!("{name} {session}"),
        _ => name,
    }
}

/// The smallest budget that any binding of the class declares for the same path and window.
fn pooled_limit(contract: &Contract, binding: &BindingContract, budget: &Budget) -> f64 {
    contract
        .bindings()
        .filter(|other| other.capability_id == binding.capability_id)
        .flat_map(|other| &other.budgets)
        .filter(|other| other.path == budget.path && other.window == budget.window)
        .fold(budget.limit, |limit, other| limit.min(other.limit))
}

pub fn check_budgets(
    contract: &Contract,
    ledger: &Ledger,
    request: Request,
    command: &Checked,
    now_ms: u64,
) -> Result<Vec<Draw>, MhsError> {
    let binding = request.binding;
    if matches!(binding.purpose, Purpose::Stop | Purpose::SafeState) {
        return Ok(Vec::new());
    }
    let wanted = binding.budgets.iter().zip(command.draws());
    let check = |(budget, amount): (&Budget, &f64)| {
        let draw = Draw {
            meter: budget_meter(binding, budget, Some(&request.command.by.session_id)),
            amount: *amount,
            window_ms: budget.window.length_ms(),
        };
        let limit = pooled_limit(contract, binding, budget);
        match ledger.meters.shortfall(&draw, limit, now_ms) {
            None => Ok(draw),
            Some(wait_ms) => {
                let used = ledger.meters.used(&draw.meter, now_ms);
                Err(over_budget(budget, *amount, used, limit, wait_ms))
            }
        }
    };
    wanted
        .filter(|(_, amount)| **amount > 0.0)
        .map(check)
        .collect()
}

fn over_budget(
    budget: &Budget,
    requested: f64,
    used: f64,
    limit: f64,
    wait_ms: Option<u64>,
) -> MhsError {
    let unit = budget.unit.as_deref();
    let message = format!(
        "{} {} is over the budget: {} of {} are used in the window {}",
        budget.path,
        quantity(requested, unit),
        quantity(used, unit),
        quantity(limit, unit),
        budget.window,
    );
    let error = MhsError::new(Code::CumulativeLimit, message)
        .detail("path", &budget.path)
        .detail("requested", requested)
        .detail("used", used)
        .detail("limit", limit)
        .detail("window", budget.window);
    match wait_ms {
        Some(wait_ms) => error.detail("retry_after_ms", wait_ms),
        None => error,
    }
}

impl Ledger {
    /// Takes over a receipt of an earlier chain, for a command that was not refused.
    pub fn inherit(&mut self, contract: &Contract, receipt: &Receipt, age_ms: u64, now_ms: u64) {
        let Ok(binding) = contract.resolve(&receipt.capability_id, receipt.resource_ids.first())
        else {
            return;
        };
        match receipt.status {
            Status::Unknown => self.add_unknown(Unsettled::of(
                receipt,
                binding.idempotent,
                Disturbance::Overwritten,
            )),
            _ => self.remove_unknown(receipt.command_id),
        }
        // The receipt that it settles has been counted.
        if receipt.vendor.reconciles.is_some()
            || matches!(binding.purpose, Purpose::Stop | Purpose::SafeState)
        {
            return;
        }
        let amounts = binding.draws_of(receipt.sent());
        for (budget, amount) in binding.budgets.iter().zip(amounts) {
            let draw = Draw {
                meter: budget_meter(binding, budget, Some(&receipt.session_id)),
                amount,
                window_ms: budget.window.length_ms(),
            };
            self.meters.backdate(&draw, age_ms, now_ms);
        }
    }

    /// Takes the use and the unknown outcomes that `recounted` has, and this ledger may have lost.
    pub fn take_recount(&mut self, recounted: &Self, now_ms: u64) {
        self.meters.forget(now_ms);
        self.meters.keep_fuller(&recounted.meters);
        for unknown in &recounted.unsettled {
            if self.disturbance_of(unknown.command_id).is_none() {
                self.add_unknown(unknown.clone());
            }
        }
    }

    /// Every budget with its use. A session's own use is shown only in its refusals.
    pub fn budgets(&self, contract: &Contract, now_ms: u64) -> Vec<BudgetStatus> {
        let mut by_meter = BTreeMap::new();
        for binding in contract.bindings() {
            for budget in &binding.budgets {
                let meter = budget_meter(binding, budget, None);
                let status = BudgetStatus {
                    capability_id: binding.capability_id.clone(),
                    path: budget.path.clone(),
                    window: budget.window,
                    used: self.meters.used(&meter, now_ms),
                    limit: pooled_limit(contract, binding, budget),
                    unit: budget.unit.clone(),
                };
                by_meter.insert(meter, status);
            }
        }
        by_meter.into_values().collect()
    }
}
