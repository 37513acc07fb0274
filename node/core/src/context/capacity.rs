//! How many commands a bench holds, and how many of them are one principal's.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fabric_access::quota::{Limit, Threshold};
use fabric_proto::bench::{Command, MAX_OPEN_COMMANDS};
use fabric_schemas::MhsError;

/// The last of the places go only to principals that hold fewer than [`FEW`].
const RESERVED: usize = 64;
const FEW: usize = 4;
const ALERT_EVERY: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// A count for each principal that has any.
#[derive(Default)]
struct Counts(BTreeMap<String, usize>);

impl Counts {
    fn of(&self, principal: &str) -> usize {
        self.0.get(principal).copied().unwrap_or(0)
    }

    fn add(&mut self, principal: &str) {
        match self.0.get_mut(principal) {
            Some(count) => *count += 1,
            None => drop(self.0.insert(principal.to_owned(), 1)),
        }
    }

    fn remove(&mut self, principal: &str) {
        match self.0.get_mut(principal) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.0.remove(principal)),
        }
    }
}

/// [`MAX_OPEN_COMMANDS`] places, of which no few principals can take all.
#[derive(Default)]
pub struct Places {
    total: usize,
    held: Counts,
}

impl Places {
    /// False if none is free for this principal.
    pub fn take(&mut self, principal: &str) -> bool {
        let barred = match self.held.of(principal) < FEW {
            true => 0,
            false => RESERVED,
        };
        let is_free = self.total + barred < MAX_OPEN_COMMANDS;
        if is_free {
            self.total += 1;
            self.held.add(principal);
        }
        is_free
    }

    pub fn give_back(&mut self, principal: &str) {
        self.total -= 1;
        self.held.remove(principal);
    }
}

/// Each principal's commands, against the threshold that the cluster has set for it.
#[derive(Default)]
pub struct Workload {
    open: Counts,
    alerted: BTreeMap<String, Instant>,
}

impl Workload {
    /// Counts the command in. True if its principal is past the soft threshold, and an alert is due.
    pub fn enter(&mut self, command: &Command, now: Instant) -> Result<bool, MhsError> {
        let principal = &command.by.principal.id;
        let Threshold { soft, hard } = command.clearance.operations;
        let overridden = command.clearance.overridden.as_ref();
        let is_excused = overridden.is_some_and(|it| it.limit == Limit::Operations);
        let open = self.open.of(principal);
        if open >= hard as usize && !is_excused {
            return Err(Limit::Operations.refusal(principal, hard, RETRY_AFTER));
        }
        self.open.add(principal);
        let alerts = open >= soft as usize && !self.alerted.contains_key(principal);
        if alerts {
            self.alerted.insert(principal.clone(), now);
        }
        Ok(alerts)
    }

    pub fn leave(&mut self, principal: &str) {
        self.open.remove(principal);
    }

    pub fn forget_old_alerts(&mut self, now: Instant) {
        self.alerted.retain(|_, at| now < *at + ALERT_EVERY);
    }
}
