//! Settling an unknown outcome (P3): by a reading, or by an operator's word. Never by resending.

use std::sync::Arc;
use std::time::Instant;

use fabric_proto::bench::CommandRef;
use fabric_schemas::receipt::{NOT_APPLIED, Receipt, Reconciles, Resolution, Status, Verification};
use fabric_schemas::{Code, CommandId, MhsError, Object, RawJson, json};
use serde_json::json;

use crate::context::{Context, Ticket};
use crate::device::{Device, PendingScan, Scan, belongs_to};
use crate::envelope::{Disturbance, Shown};
use crate::journal::{Entry, Filing, Recorded, RequestId, write_failed};
use crate::work::{Readback, is_verifiable, write_output};

/// Finds a command's current receipt, for its own principal or an operator.
pub struct CommandLookup {
    asked: CommandRef,
    /// Taken before the journal is asked: a command is open until the journal has it.
    running: Option<Receipt>,
    /// It has acted, and its receipt is on the way to the disk.
    has_acted: bool,
    request: RequestId,
}

impl CommandLookup {
    pub fn begin(device: &mut Device, asked: CommandRef, cx: &mut Context) -> Self {
        let open = device.open.get_mut(asked.command_id);
        let open = open.filter(|it| belongs_to(it.receipt(), &asked.principal));
        Self {
            has_acted: (open.as_ref()).is_some_and(|it| it.receipt().started_at.is_some()),
            running: open.and_then(|it| it.snapshot(cx)),
            request: device.look_up(asked.command_id, cx),
            asked,
        }
    }

    pub fn poll(
        &mut self,
        device: &Device,
        cx: &mut Context,
    ) -> Option<Result<Recorded, MhsError>> {
        let stored = cx.found(self.request)?;
        let running = self.running.take().map(|receipt| Recorded {
            raw: json::to_raw(&receipt),
            receipt,
        });
        Some(stored.and_then(|stored| {
            let found = stored.or(running);
            let found = found.filter(|it| belongs_to(&it.receipt, &self.asked.principal));
            found.ok_or_else(|| self.not_found(device))
        }))
    }

    fn not_found(&self, device: &Device) -> MhsError {
        if self.has_acted {
            return still_open();
        }
        let id = self.asked.command_id;
        let message = format!("{} has run no command {id}", device.id());
        MhsError::new(Code::EvidenceUnknown, message)
            .reason("command_unknown")
            .remedy("Check the id and the device. Sending it again with this id is safe.")
    }
}

/// Reads the device, and chains a final receipt if the reading proves what the command did.
pub struct SettleByReading {
    unknown: Receipt,
    phase: ReadingPhase,
}

enum ReadingPhase {
    ReadingBack(Readback),
    ReadingState(Shown, PendingScan),
}

impl SettleByReading {
    /// None if no reading can settle it.
    pub fn begin(
        device: &Device,
        unknown: Receipt,
        deadline: Option<Instant>,
        cx: &Context,
    ) -> Option<Self> {
        let resource = unknown.resource_ids.first();
        let binding = device.contract().resolve(&unknown.capability_id, resource);
        let (binding, sent) = (binding.ok()?, unknown.sent().as_object()?);
        let disturbance = device.ledger().disturbance_of(unknown.command_id)?;
        if !is_verifiable(binding, sent) || disturbance == Disturbance::Overwritten {
            return None;
        }
        let readback = Readback::begin(binding.clone(), sent, cx.now.instant, deadline, cx);
        let phase = ReadingPhase::ReadingBack(readback);
        Some(Self { unknown, phase })
    }

    /// Ok if the outcome is settled or no reading can settle it; an error if one still might.
    pub fn poll(&mut self, device: &mut Device, cx: &mut Context) -> Option<Result<(), MhsError>> {
        loop {
            self.phase = match &mut self.phase {
                ReadingPhase::ReadingBack(readback) => {
                    let sent = self.unknown.sent().as_object()?;
                    match readback.poll(sent, &mut device.instrument, cx)? {
                        Ok(shown) => ReadingPhase::ReadingState(shown, device.instrument.scan(cx)),
                        Err(unread) => return Some(Err(unread)),
                    }
                }
                ReadingPhase::ReadingState(shown, scan) => {
                    let after = scan.poll(&mut device.instrument, cx)?;
                    let disturbance = device.ledger().disturbance_of(self.unknown.command_id);
                    let (error, how) = match (shown, disturbance) {
                        (Shown::Sent, Some(Disturbance::None | Disturbance::Stopped)) => {
                            (None, Verification::Verified)
                        }
                        (Shown::Other(mismatch), Some(Disturbance::None)) => {
                            (Some(mismatch.clone()), Verification::Mismatch)
                        }
                        _ => return Some(Ok(())),
                    };
                    let entry = settle(device, self.unknown.clone(), error, how, &after, cx);
                    device.record.save(entry, cx);
                    return Some(Ok(()));
                }
            };
        }
    }
}

/// `x-fabric.commands.reconcile`.
pub struct Reconcile {
    asked: CommandRef,
    phase: ReconcilePhase,
}

enum ReconcilePhase {
    LookingUp(CommandLookup),
    Reading(SettleByReading),
    /// Somebody has settled it, and the journal must have that before it is asked again.
    Flushing(Ticket),
    LookingUpAgain(CommandLookup),
}

impl Reconcile {
    pub fn begin(device: &mut Device, asked: CommandRef, cx: &mut Context) -> Self {
        let phase = ReconcilePhase::LookingUp(CommandLookup::begin(device, asked.clone(), cx));
        Self { asked, phase }
    }

    pub fn poll(
        &mut self,
        deadline: Instant,
        device: &mut Device,
        cx: &mut Context,
    ) -> Option<Result<RawJson, MhsError>> {
        loop {
            self.phase = match &mut self.phase {
                ReconcilePhase::LookingUp(lookup) => match lookup.poll(device, cx)? {
                    Ok(found) if found.receipt.status == Status::Unknown => {
                        match SettleByReading::begin(device, found.receipt, Some(deadline), cx) {
                            Some(reading) => ReconcilePhase::Reading(reading),
                            None => self.after_reading(device, cx),
                        }
                    }
                    found => return Some(found.map(|it| it.raw)),
                },
                ReconcilePhase::Reading(reading) => {
                    if reading.poll(device, cx).is_none() {
                        cx.wait_until(deadline)?;
                    }
                    self.after_reading(device, cx)
                }
                ReconcilePhase::Flushing(ticket) => {
                    let _durable_or_not = ticket.poll_by(deadline, cx)?;
                    self.look_up_again(device, cx)
                }
                ReconcilePhase::LookingUpAgain(lookup) => {
                    return Some(lookup.poll(device, cx)?.map(|it| it.raw));
                }
            };
        }
    }

    fn after_reading(&self, device: &mut Device, cx: &mut Context) -> ReconcilePhase {
        match device.ledger().disturbance_of(self.asked.command_id) {
            Some(_) => self.look_up_again(device, cx),
            None => ReconcilePhase::Flushing(device.commit(Entry::Checkpoint, cx)),
        }
    }

    fn look_up_again(&self, device: &mut Device, cx: &mut Context) -> ReconcilePhase {
        ReconcilePhase::LookingUpAgain(CommandLookup::begin(device, self.asked.clone(), cx))
    }
}

/// An operator settles an outcome by their word.
pub struct Resolve {
    asked: CommandRef,
    applied: bool,
    reason: String,
    /// The device's count when the journal was flushed. If another resolution comes before this
    /// one, what was looked up may be stale, and it starts again.
    resolutions: u64,
    phase: ResolvePhase,
}

enum ResolvePhase {
    Flushing(Ticket),
    LookingUp(Box<CommandLookup>),
    Recording(Ticket),
}

impl Resolve {
    pub fn begin(
        device: &mut Device,
        asked: CommandRef,
        applied: bool,
        reason: String,
        cx: &mut Context,
    ) -> Result<Self, MhsError> {
        if !asked.principal.is_operator() {
            let message = "only an operator may resolve an unknown outcome";
            return Err(MhsError::new(Code::Forbidden, message).reason("operator_required"));
        }
        Ok(Self {
            asked,
            applied,
            reason,
            resolutions: device.activity.resolutions(),
            phase: ResolvePhase::Flushing(device.commit(Entry::Checkpoint, cx)),
        })
    }

    pub fn poll(
        &mut self,
        device: &mut Device,
        cx: &mut Context,
    ) -> Option<Result<RawJson, MhsError>> {
        loop {
            self.phase = match &mut self.phase {
                ResolvePhase::Flushing(ticket) => {
                    if let Err(error) = ticket.poll(cx)? {
                        return Some(Err(error));
                    }
                    let lookup = CommandLookup::begin(device, self.asked.clone(), cx);
                    ResolvePhase::LookingUp(Box::new(lookup))
                }
                ResolvePhase::LookingUp(lookup) => match lookup.poll(device, cx)? {
                    _ if device.activity.resolutions() != self.resolutions => {
                        self.resolutions = device.activity.resolutions();
                        ResolvePhase::Flushing(device.commit(Entry::Checkpoint, cx))
                    }
                    Ok(found) if found.receipt.status == Status::Unknown => {
                        ResolvePhase::Recording(self.record(found.receipt, device, cx))
                    }
                    found => return Some(found.and_then(|it| self.repeat(it))),
                },
                ResolvePhase::Recording(ticket) => {
                    let chained = ticket.poll(cx)?.ok().and_then(|()| ticket.take_chained());
                    return Some(chained.ok_or_else(write_failed));
                }
            };
        }
    }

    fn record(&self, mut unknown: Receipt, device: &mut Device, cx: &mut Context) -> Ticket {
        let resolution = Resolution {
            by: self.asked.principal.id.clone(),
            applied: self.applied,
            reason: self.reason.clone(),
        };
        let error = (!self.applied)
            .then(|| MhsError::new(Code::DeviceFailed, resolution.to_string()).reason(NOT_APPLIED));
        unknown.vendor.resolution = Some(resolution);
        let unread = Scan::empty(cx);
        let entry = settle(device, unknown, error, Verification::Attested, &unread, cx);
        device.commit(entry, cx)
    }

    /// The answer for an outcome that is not unknown. Saying the same again is no error.
    fn repeat(&self, found: Recorded) -> Result<RawJson, MhsError> {
        let status = found.receipt.status;
        let agreed = match self.applied {
            true => Status::Completed,
            false => Status::Failed,
        };
        if status == agreed && found.receipt.vendor.reconciles.is_some() {
            return Ok(found.raw);
        }
        let message = format!("the command is {status}, not unknown");
        Err(MhsError::new(Code::InvalidParams, message)
            .reason("not_unknown")
            .remedy("Only an unknown outcome can be resolved."))
    }
}

/// An unknown outcome from before the instrument was renamed is listed and settled under its new
/// name, so it gets a receipt there.
pub struct Refile {
    command_id: CommandId,
    request: RequestId,
}

impl Refile {
    pub fn begin(device: &Device, command_id: CommandId, cx: &mut Context) -> Self {
        Self {
            command_id,
            request: device.look_up(command_id, cx),
        }
    }

    /// The command's `unknown` receipt, under the device's present name.
    pub fn poll(&self, device: &mut Device, cx: &mut Context) -> Option<Result<Receipt, MhsError>> {
        let found = cx.found(self.request)?;
        let found = found.and_then(|found| found.ok_or_else(still_open));
        Some(found.map(|Recorded { mut receipt, .. }| {
            let is_listed = device.ledger().disturbance_of(self.command_id).is_some();
            if is_listed && receipt.device_id != *device.id() && receipt.status == Status::Unknown {
                let former =
                    json!({"device_id": receipt.device_id, "receipt_id": receipt.receipt_id});
                receipt.vendor.other.insert("formerly".to_owned(), former);
                reissue(&mut receipt, cx);
                receipt.device_id = device.id().clone();
                device.advance_revision(&mut receipt, false);
                device.activity.note_resolution();
                let entry = Entry::receipt(receipt.clone(), Filing::Outcome);
                device.record.save(entry, cx);
            }
            receipt
        }))
    }
}

/// Turns a stored receipt into a new one of this chain. It may have been inherited from an earlier
/// chain, and the record takes no batch with a receipt that names another.
pub fn reissue(receipt: &mut Receipt, cx: &mut Context) {
    receipt.receipt_id = cx.new_id();
    receipt.evidence = None;
    receipt.vendor.fabric.chain = Some(cx.identity.chain);
}

/// Makes the final receipt of an `unknown` one, and lifts its hold. The caller writes it.
fn settle(
    device: &mut Device,
    mut receipt: Receipt,
    error: Option<MhsError>,
    how: Verification,
    after: &Scan,
    cx: &mut Context,
) -> Entry {
    receipt.vendor.reconciles = Some(Reconciles::of(&receipt));
    reissue(&mut receipt, cx);
    receipt.ended_at = Some(cx.now.wall.max(receipt.accepted_at));
    receipt.vendor.fabric.verification = Some(how);
    device.record_state(&mut receipt, after, |_| false, cx);
    receipt.status = error.as_ref().map_or(Status::Completed, |_| Status::Failed);
    if error.is_none() {
        let resource = receipt.resource_ids.first();
        let binding = device.contract().resolve(&receipt.capability_id, resource);
        receipt.effects = binding.map(|it| it.effects.clone()).unwrap_or_default();
        receipt.output = write_output(&receipt, after).or(Some(Object::new().into()));
    }
    receipt.error = error;
    (device.record.ledger_mut()).remove_unknown(receipt.command_id);
    device.activity.note_resolution();
    let receipt = Arc::new(receipt);
    device.announce_outcome(&receipt, cx);
    Entry::receipt(receipt, Filing::Outcome)
}

fn still_open() -> MhsError {
    let message = "the command's receipt is not durable yet";
    MhsError::new(Code::DeviceNotReady, message)
}
