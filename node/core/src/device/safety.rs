//! Where a device stands with its safe state, beyond what its ledger keeps.

use std::time::Instant;

use fabric_schemas::owner::Cut;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Labels, MhsError, OperationId, ReceiptId};

use super::stop_path::{RunWait, StopPath};
use crate::context::Context;
use crate::envelope::Ledger;
use crate::event::Arrival;

pub struct Safety {
    is_confirmed: bool,
    last_stop: Option<LastStop>,
    unconfirmed: Option<Unconfirmed>,
    /// The bench's own receipts that wait for a run of the stop path.
    reports: Vec<(Receipt, Securing)>,
}

#[derive(Clone, Copy)]
enum LastStop {
    At(Instant),
    /// In an earlier run of the bench, which started at this time. Nothing says how long before.
    BeforeStart(Instant),
}

/// A receipt that reported the safe state as unreached. A later one confirms it, under the same
/// class and labels.
pub struct Unconfirmed {
    pub receipt_id: ReceiptId,
    pub class: &'static str,
    pub labels: Labels,
}

impl Safety {
    pub fn new(ledger: &Ledger, now: Instant) -> Self {
        Self {
            is_confirmed: false,
            last_stop: (ledger.stop_epoch > 0).then_some(LastStop::BeforeStart(now)),
            unconfirmed: None,
            reports: Vec::new(),
        }
    }

    /// The stop path has succeeded since it was last demanded.
    pub fn is_confirmed(&self) -> bool {
        self.is_confirmed
    }

    pub fn note_demanded(&mut self) {
        self.is_confirmed = false;
    }

    pub fn note_reached(&mut self) {
        self.is_confirmed = true;
    }

    pub fn note_emergency_stop(&mut self, now: Instant) {
        self.last_stop = Some(LastStop::At(now));
    }

    pub fn was_stopped_in_this_run(&self) -> bool {
        matches!(self.last_stop, Some(LastStop::At(_)))
    }

    /// Whether an emergency stop has overtaken a call on its way here. A reset does not change that.
    pub fn has_overtaken(&self, arrival: Arrival) -> bool {
        let stop = self
            .last_stop
            .map(|(LastStop::At(at) | LastStop::BeforeStart(at))| at);
        stop.is_some_and(|stop| arrival.at_facility <= stop)
    }

    /// Remembers `receipt` if it reports the safe state as unreached, and forgets any earlier one.
    pub fn await_confirmation(&mut self, receipt: &Receipt, class: &'static str) {
        self.unconfirmed = (receipt.status != Status::Completed).then(|| Unconfirmed {
            receipt_id: receipt.receipt_id,
            class,
            labels: receipt.vendor.fabric.labels.clone(),
        });
    }

    pub fn awaits_confirmation(&self) -> bool {
        self.unconfirmed.is_some()
    }

    /// Ends the wait. It gives the receipt to confirm, if the safe state has been reached since.
    pub fn take_confirmed(&mut self) -> Option<Unconfirmed> {
        self.unconfirmed.take().filter(|_| self.is_confirmed)
    }

    pub fn hold_report(&mut self, receipt: Receipt, securing: Securing) {
        self.reports.push((receipt, securing));
    }

    pub fn holds_reports(&self) -> bool {
        !self.reports.is_empty()
    }

    /// The oldest held receipt whose run of the stop path has ended, with that run's result.
    pub fn take_ended_report(
        &mut self,
        stop_path: &StopPath,
        cx: &mut Context,
    ) -> Option<(Receipt, Securing, Result<(), MhsError>)> {
        let mut held = self.reports.iter().enumerate();
        let (at, result) =
            held.find_map(|(at, (_, it))| Some((at, stop_path.result(it.run, cx)?)))?;
        let (receipt, securing) = self.reports.remove(at);
        Some((receipt, securing, result))
    }
}

/// A device on its way to its safe state.
pub struct Securing {
    pub run: RunWait,
    pub cancelled: Vec<OperationId>,
    pub loss: Loss,
}

/// What an output's owner lost when it was switched off.
pub struct Loss {
    pub cut: Option<Cut>,
    pub labels: Labels,
}

impl Loss {
    /// With the owner's labels, a search for its work finds the receipt that ended it.
    pub fn enter(&self, receipt: &mut Receipt) {
        receipt.vendor.cut = self.cut.clone().map(|cut| Cut {
            // That is for the receipt's outcome to say.
            unconfirmed: false,
            ..cut
        });
        let labels = &mut receipt.vendor.fabric.labels;
        *labels = self.labels.and(labels);
    }

    /// For an act that is its caller's own business, unless it cut somebody else's output.
    pub fn enter_if_cut(&self, receipt: &mut Receipt) {
        if self.cut.is_some() {
            self.enter(receipt);
        }
    }
}
