//! How many commands a bench holds, and how many of them are one principal's.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fabric_access::quota::{Limit, Threshold};
use fabric_access::share::{Holdings, Pool};
use fabric_proto::bench::{Command, MAX_OPEN_COMMANDS};
use fabric_schemas::MhsError;
use fabric_schemas::principal::Principal;

const PLACES: Pool = Pool {
    size: MAX_OPEN_COMMANDS,
    reserve: 64,
    small_share: 4,
};
const ALERT_EVERY: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// The [`MAX_OPEN_COMMANDS`] places that principals share.
#[derive(Default)]
pub struct Places(Holdings);

impl Places {
    /// False if none is free for this principal.
    pub fn take(&mut self, principal: &Principal) -> bool {
        self.0.take(&PLACES, principal)
    }

    pub fn give_back(&mut self, principal: &str) {
        self.0.remove(principal, 1);
    }
}

/// Each principal's commands, against the threshold that the cluster has set for it.
#[derive(Default)]
pub struct Workload {
    open: Holdings,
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
        self.open.add(principal, 1);
        let alerts = open >= soft as usize && !self.alerted.contains_key(principal);
        if alerts {
            self.alerted.insert(principal.clone(), now);
        }
        Ok(alerts)
    }

    pub fn leave(&mut self, principal: &str) {
        self.open.remove(principal, 1);
    }

    pub fn forget_old_alerts(&mut self, now: Instant) {
        self.alerted.retain(|_, at| now < *at + ALERT_EVERY);
    }
}
