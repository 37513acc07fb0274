//! How many commands each principal has under way at this bench.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use fabric_access::quota::{Limit, Notice, Threshold};
use fabric_proto::bench::Command;
use fabric_schemas::principal::WirePrincipal;
use fabric_schemas::{CapabilityId, MhsError, json};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::device::Device;
use crate::journal::Filing;

const ALERT_EVERY: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Tally {
    open: u32,
    alerted: Option<Instant>,
}

impl Tally {
    fn alerted_lately(&self) -> bool {
        self.alerted.is_some_and(|at| at.elapsed() < ALERT_EVERY)
    }
}

#[derive(Clone, Default)]
pub struct Workload(Arc<Mutex<HashMap<String, Tally>>>);

/// One command's place among its principal's.
pub struct Place(Workload, String);

impl Drop for Place {
    fn drop(&mut self) {
        if let Some(tally) = self.0.0.lock().get_mut(&self.1) {
            tally.open -= 1;
        }
    }
}

impl Workload {
    pub fn forget_idle(&self) {
        (self.0.lock()).retain(|_, tally| tally.open > 0 || tally.alerted_lately());
    }
}

impl Device {
    pub fn take_place(&self, command: &Command) -> Result<Place, MhsError> {
        let (principal, workload) = (&command.by.principal, &self.bench.workload);
        let (limit, Threshold { soft, hard }) = (Limit::Operations, command.clearance.operations);
        let is_excused =
            (command.clearance.overridden.as_ref()).is_some_and(|it| it.limit == limit);
        let alerts = {
            let mut tallies = workload.0.lock();
            let tally = tallies.entry(principal.id.clone()).or_default();
            if tally.open >= hard && !is_excused {
                return Err(limit.refusal(&principal.id, hard, RETRY_AFTER));
            }
            tally.open += 1;
            let alerts = tally.open > soft && !tally.alerted_lately();
            tally.alerted = alerts.then(Instant::now).or(tally.alerted);
            alerts
        };
        if alerts {
            self.warn(&format!(
                "{} has more than {soft} commands under way",
                principal.id
            ));
            let input = json::to_value(&Notice::Alert { limit, soft });
            let mut receipt = self.own_receipt(CapabilityId::ALERT, input);
            receipt.principal = Some(WirePrincipal::from(principal));
            self.update(|live| self.chain(live, &receipt, Filing::Note));
        }
        Ok(Place(workload.clone(), principal.id.clone()))
    }
}
