//! What the journal keeps of one device: its ledger and its revision.

use fabric_schemas::manifest::Mode;
use fabric_schemas::receipt::{Receipt, ReceiptSubject, Status};
use fabric_schemas::{CapabilityId, DeviceId, Digest, Labels, MhsError};
use serde_json::Value;

use crate::action::Action;
use crate::context::{Context, Ticket};
use crate::envelope::{Ledger, Spent};
use crate::journal::{Entry, RequestId, Write};

/// It outlasts the device's configurations, so a stop that meets a reload is never lost.
pub struct Record {
    id: DeviceId,
    ledger: Ledger,
    /// The ledger has changed since it was last given to the journal.
    is_dirty: bool,
    pub revision: u64,
}

impl Record {
    pub fn new(id: DeviceId, ledger: Ledger, revision: u64) -> Self {
        Self {
            id,
            ledger,
            is_dirty: true,
            revision,
        }
    }

    pub fn id(&self) -> &DeviceId {
        &self.id
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn ledger_mut(&mut self) -> &mut Ledger {
        self.is_dirty = true;
        &mut self.ledger
    }

    /// For a change that may come to nothing. It returns whether the ledger changed.
    pub fn update(&mut self, change: impl FnOnce(&mut Ledger) -> bool) -> bool {
        let changed = change(&mut self.ledger);
        self.is_dirty |= changed;
        changed
    }

    /// For the envelope's admission of a command. A refusal leaves the ledger as it was.
    pub fn spend(
        &mut self,
        admit: impl FnOnce(&mut Ledger) -> Result<Spent, MhsError>,
    ) -> Result<Spent, MhsError> {
        admit(&mut self.ledger).inspect(|spent| self.is_dirty |= spent.changed)
    }

    /// Writes an entry that nobody waits for, with the ledger if that has changed.
    pub fn save(&mut self, entry: Entry, cx: &mut Context) {
        self.write(None, entry, cx);
    }

    /// Like [`Self::save`], for a machine of the device in `slot` that waits for the disk.
    pub fn commit(&mut self, slot: usize, entry: Entry, cx: &mut Context) -> Ticket {
        let request = cx.new_request(Some(slot));
        self.write(Some(request), entry, cx);
        Ticket::new(request)
    }

    fn write(&mut self, request: Option<RequestId>, entry: Entry, cx: &mut Context) {
        self.is_dirty |= cx.cuts.take_unsaved(&self.id);
        let ledger = std::mem::take(&mut self.is_dirty).then(|| {
            let mut ledger = Box::new(self.ledger.clone());
            ledger.cuts.extend(cx.cuts.of(&self.id).cloned());
            (self.id.clone(), ledger)
        });
        cx.emit(Action::Write(Write {
            request,
            entry,
            ledger,
        }));
    }

    /// A `completed` receipt for something that the bench does unasked, under this configuration.
    pub fn own_receipt(
        &self,
        (configuration, mode): (Digest, Mode),
        class: &'static str,
        input: Value,
        cx: &mut Context,
    ) -> Receipt {
        let act = ReceiptSubject {
            endpoint_id: cx.identity.endpoint_id.clone(),
            device_id: self.id.clone(),
            mode,
            principal: cx.principal(),
            session_id: cx.new_id(),
            labels: Labels::default(),
            command_id: cx.new_id(),
            capability_id: CapabilityId::literal(class),
            resource: None,
            input,
        };
        let input_digest = act.input_digest();
        let mut receipt = begin_receipt(act, input_digest, configuration, cx);
        receipt.status = Status::Completed;
        receipt.ended_at = Some(receipt.accepted_at);
        receipt
    }
}

/// A receipt of this bench's chain, for its writer to fill in.
pub fn begin_receipt(
    act: ReceiptSubject,
    input_digest: Digest,
    configuration: Digest,
    cx: &mut Context,
) -> Receipt {
    let mut receipt = Receipt::begin_hashed(cx.new_id(), act, input_digest, cx.now.wall);
    let origin = &mut receipt.vendor.fabric;
    origin.bench = Some(cx.identity.name.clone());
    origin.chain = Some(cx.identity.chain);
    origin.configuration = Some(configuration);
    origin.clock_unsynchronised = !cx.now.is_synchronised;
    // A script's table must tell which of its calls came before a cut. A plan's has no need.
    let is_cut =
        [CapabilityId::SAFE_STATE, CapabilityId::ESTOP].contains(&receipt.capability_id.as_str());
    let is_placed = is_cut || !origin.labels.is_empty();
    origin.after_seq = Some(cx.now.record_seq).filter(|seq| is_placed && *seq > 0);
    receipt
}
