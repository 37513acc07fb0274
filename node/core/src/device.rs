//! One device: the parts that its commands, stops and monitor all work on. Each part keeps its own state.

mod activity;
mod instrument;
mod known;
mod lock;
mod main_reading;
mod operation;
mod record;
mod refreshes;
mod safety;
mod stop_path;

use std::sync::Arc;
use std::time::Instant;

use fabric_envelope::contract::Contract;
use fabric_envelope::instrument::Artifact;
use fabric_proto::bench::Actor;
use fabric_schemas::events::{Event, Stream};
use fabric_schemas::manifest::{Description, Mode};
use fabric_schemas::receipt::{Receipt, ReceiptSubject, Status};
use fabric_schemas::{CapabilityId, Code, CommandId, DeviceId, Digest, MhsError, SessionId};
use serde_json::{Value, json};

use self::activity::Activity;
pub use self::activity::Controller;
pub use self::instrument::{Fields, GAVE_WAY, read_timed_out};
pub use self::instrument::{Instrument, PendingInterlocks, PendingRead, PendingScan, Scan};
use self::lock::Locks;
use self::operation::OpenCommands;
pub use self::operation::{Class, Interruption, Operation, RAMP, Trigger, belongs_to};
pub use self::record::Record;
use self::record::begin_receipt;
use self::refreshes::Refreshes;
use self::safety::Safety;
pub use self::safety::{Loss, Securing};
use self::stop_path::StopPath;
pub use self::stop_path::{NO_STOP_PATH, Notice, RunWait};
use crate::action::{Action, Report};
use crate::config::Installed;
use crate::context::{Context, Ticket};
use crate::envelope::{Ledger, Occupancy, Rules};
use crate::journal::{Entry, Filing, Query, RequestId};

pub struct Device {
    pub record: Record,
    pub instrument: Instrument,
    pub open: OpenCommands,
    pub stop_path: StopPath,
    pub locks: Locks,
    pub service: Service,
    pub activity: Activity,
    pub safety: Safety,
    pub refreshes: Refreshes,
    /// What its adapter has loaded, until the record has been told.
    pub unrecorded_software: Option<serde_json::Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Serving,
    /// A reload is about to replace or remove its configuration.
    Reloading,
    Removed,
}

/// A command's last receipt, on its way to the disk.
pub struct FinalWrite {
    pub ticket: Ticket,
    pub at: Instant,
}

impl Device {
    pub fn new(record: Record, installed: Arc<Installed>, slot: usize, now: Instant) -> Self {
        Self {
            safety: Safety::new(record.ledger(), now),
            record,
            instrument: Instrument::new(installed, slot),
            open: OpenCommands::default(),
            stop_path: StopPath::default(),
            locks: Locks::default(),
            service: Service::Serving,
            activity: Activity::default(),
            refreshes: Refreshes::default(),
            unrecorded_software: None,
        }
    }

    pub fn id(&self) -> &DeviceId {
        self.record.id()
    }

    pub fn installed(&self) -> &Arc<Installed> {
        &self.instrument.installed
    }

    pub fn rules(&self) -> &Arc<Rules> {
        &self.installed().config.rules
    }

    pub fn contract(&self) -> &Contract {
        &self.rules().contract
    }

    pub fn description(&self) -> &Description {
        self.installed().description()
    }

    pub fn ledger(&self) -> &Ledger {
        self.record.ledger()
    }

    pub fn occupancy(&self, has_its_lock: bool) -> Occupancy {
        if !has_its_lock {
            Occupancy::Busy(self.open.acting().find_map(Operation::id).cloned())
        } else if self.ledger().owes_safe_state || self.stop_path.is_running() {
            Occupancy::Securing
        } else {
            Occupancy::Free
        }
    }

    /// Work runs only under the configuration that it arrived under. Work that passes is open by
    /// then, so a reload that comes later finds the device busy.
    pub fn check_serving(&self, arrived_under: &Arc<Installed>) -> Result<(), MhsError> {
        if self.service == Service::Serving && Arc::ptr_eq(arrived_under, self.installed()) {
            return Ok(());
        }
        let message = "the device's configuration is being reloaded; nothing was sent";
        Err(MhsError::new(Code::DeviceNotReady, message).reason("reconfigured"))
    }

    /// The sessions that its work, its output or its watchdog depends on.
    pub fn sessions(&self) -> impl Iterator<Item = &SessionId> {
        let working = self.open.iter().map(|it| &it.receipt().session_id);
        let owner = self.ledger().output.live_owner().map(|it| &it.session_id);
        let controller = self.activity.controller().map(|it| &it.session_id);
        working.chain(owner).chain(controller)
    }

    pub fn commit(&mut self, entry: Entry, cx: &mut Context) -> Ticket {
        self.record.commit(self.instrument.slot, entry, cx)
    }

    /// Gives the journal an open command's last receipt.
    pub fn commit_final(
        &mut self,
        receipt: Receipt,
        filing: Filing,
        artifacts: Vec<(Digest, Artifact)>,
        cx: &mut Context,
    ) -> FinalWrite {
        let id = receipt.command_id;
        let entry = Entry::Receipt {
            receipt: self.open[id].finish(receipt),
            filing,
            artifacts,
        };
        FinalWrite {
            ticket: self.commit(entry, cx),
            at: cx.now.instant,
        }
    }

    /// Ends an open command with a refusal, which leaves its id free.
    pub fn commit_refusal(
        &mut self,
        id: CommandId,
        error: MhsError,
        cx: &mut Context,
    ) -> FinalWrite {
        let mut receipt = self.open[id].draft_final(cx);
        self.reject(&mut receipt, error);
        self.commit_final(receipt, Filing::Withdrawn, Vec::new(), cx)
    }

    pub fn save_ledger(&mut self, cx: &mut Context) {
        self.record.save(Entry::Checkpoint, cx);
    }

    /// Chains a receipt that answers no command.
    pub fn save_note(&mut self, receipt: Receipt, cx: &mut Context) {
        self.record.save(Entry::receipt(receipt, Filing::Note), cx);
    }

    /// Asks for the receipt that a retry of this command is answered with.
    pub fn look_up(&self, command: CommandId, cx: &mut Context) -> RequestId {
        let names = [self.id()].into_iter().chain(&self.ledger().former_ids);
        let devices = names.cloned().collect();
        let query = Query::Outcome { devices, command };
        cx.query(Some(self.instrument.slot), query)
    }

    pub fn act(
        &self,
        by: &Actor,
        command_id: CommandId,
        capability_id: CapabilityId,
        input: Value,
        cx: &Context,
    ) -> ReceiptSubject {
        ReceiptSubject {
            endpoint_id: cx.identity.endpoint_id.clone(),
            device_id: self.id().clone(),
            mode: self.description().mode,
            principal: by.principal.clone(),
            session_id: by.session_id.clone(),
            labels: by.labels.clone(),
            command_id,
            capability_id,
            resource: None,
            input,
        }
    }

    pub fn begin_receipt(&self, act: ReceiptSubject, cx: &mut Context) -> Receipt {
        let input_digest = act.input_digest();
        self.begin_hashed_receipt(act, input_digest, cx)
    }

    pub fn begin_hashed_receipt(
        &self,
        act: ReceiptSubject,
        input_digest: Digest,
        cx: &mut Context,
    ) -> Receipt {
        begin_receipt(act, input_digest, self.installed().config.digest, cx)
    }

    /// The digest of its configuration, and its mode.
    pub fn configuration(&self) -> (Digest, Mode) {
        (self.installed().config.digest, self.description().mode)
    }

    /// A `completed` receipt for something that the bench does unasked.
    pub fn own_receipt(&self, class: &'static str, input: Value, cx: &mut Context) -> Receipt {
        (self.record).own_receipt(self.configuration(), class, input, cx)
    }

    pub fn alert_receipt(&self, alert: &str, reason: &str, cx: &mut Context) -> Receipt {
        let input = json!({ "alert": alert, "reason": reason });
        self.own_receipt(CapabilityId::ALERT, input, cx)
    }

    /// Moves to the next revision if the state `changed`, and says so in the receipt.
    pub fn advance_revision(&mut self, receipt: &mut Receipt, changed: bool) {
        receipt.state_revision_before = Some(self.record.revision);
        self.record.revision += u64::from(changed && self.description().mode != Mode::Replay);
        receipt.state_revision_after = Some(self.record.revision);
    }

    /// Completes `receipt` as a refusal, which changes nothing.
    pub fn reject(&mut self, receipt: &mut Receipt, error: MhsError) {
        receipt.status = Status::Rejected;
        receipt.error = Some(error);
        receipt.ended_at.get_or_insert(receipt.accepted_at);
        self.advance_revision(receipt, false);
    }

    /// Advances the revision, enters in the receipt what was read `after` its act, and announces that.
    /// `changed` is given the hash of that reading.
    pub fn record_state(
        &mut self,
        receipt: &mut Receipt,
        after: &Scan,
        changed: impl FnOnce(Option<Digest>) -> bool,
        cx: &mut Context,
    ) {
        receipt.state_hash_after = after.hash(self.contract());
        self.advance_revision(receipt, changed(receipt.state_hash_after));
        for (resource, state) in after.states() {
            let revision = self.record.revision;
            let read = (after.began, after.is_partial);
            (self.instrument).announce(resource, state, read, revision, cx);
        }
        let has_advanced = receipt.state_revision_after != receipt.state_revision_before;
        let origin = &mut receipt.vendor.fabric;
        origin.state = None;
        if has_advanced || after.carried.is_some() {
            origin.state = after.recordable();
        }
        origin.carried = after.recordable_carried();
    }

    pub fn event(&self, stream: Stream, payload: Value, cx: &Context) -> Event {
        self.installed().event(stream, payload, cx.now.wall)
    }

    /// Tells every subscriber of the device, on the `control` stream.
    pub fn announce_safety(&self, what: &str, reason: &str, cx: &mut Context) {
        let payload = json!({ "event": what, "reason": reason });
        let mut event = self.event(Stream::Control, payload, cx);
        event.kind = Some("safety".to_owned());
        cx.publish(event);
    }

    /// What tells the metrics and the `events` stream how a command ended. The input stays with
    /// its caller.
    pub fn outcome_news(
        &self,
        receipt: &Arc<Receipt>,
        cx: &Context,
    ) -> impl Iterator<Item = Action> + use<> {
        let event = cx.subscriptions.wants(self.id(), Stream::Events).then(|| {
            let mut payload = json!({
                "command_id": receipt.command_id,
                "receipt_id": receipt.receipt_id,
                "status": receipt.status,
            });
            if let Some(error) = &receipt.error {
                payload["mhs_code"] = error.code.as_str().into();
            }
            Action::Publish(Box::new(Event {
                resource_id: receipt.resource_ids.first().cloned(),
                capability_id: Some(receipt.capability_id.clone()),
                revision: receipt.state_revision_after,
                state_hash: receipt.state_hash_after,
                ..self.event(Stream::Events, payload, cx)
            }))
        });
        let report = Action::Report(Report::Outcome(receipt.clone()));
        [report].into_iter().chain(event)
    }

    pub fn announce_outcome(&self, receipt: &Arc<Receipt>, cx: &mut Context) {
        for action in self.outcome_news(receipt, cx) {
            cx.emit(action);
        }
    }

    /// Says something that an operator should know, in the process's log and the `log` stream.
    pub fn warn(&self, message: &str, cx: &mut Context) {
        cx.report(Report::Warning(self.id().clone(), message.to_owned()));
        let payload = json!({ "level": "warning", "message": message });
        cx.publish(self.event(Stream::Log, payload, cx));
    }
}
