//! What a command does to its device's output: taking it over, switching it off, being told of it.

use fabric_envelope::contract::Checked;
use fabric_schemas::owner::{Cut, INTERRUPTED};
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{CapabilityId, Code, MhsError};
use tokio::time::Instant;

use super::{Cleared, Job};
use crate::context::Route;
use crate::device::{Live, Look};
use crate::envelope::{Aim, Output, Owner};
use crate::operation::Interruption;
use crate::sessions::Tenure;

/// The output as it was before a command took it over.
pub struct Former(Output, Option<Tenure>, Option<Cut>);

impl Job {
    /// Makes the command's session the owner. Whoever only switches off takes nothing over.
    pub(super) fn take_over(&self, live: &mut Live) -> Option<Former> {
        let (device, by, nature) = (&self.device, &self.command.by, &self.operation.nature);
        if !nature.effectful || self.switches_off || !device.description().has_stop_path() {
            return None;
        }
        let owner = Owner {
            recipient: by.recipient(),
            session_id: by.session_id.clone(),
            labels: by.labels.clone(),
            lease: self.tenant.as_ref().map(|it| it.lease.clone()),
            later_lease: None,
            is_plan: self.tenant.as_ref().is_some_and(|it| it.is_plan),
            is_local: self.arrival.route == Route::Local,
            session_ends_ms: device.session_ends_ms(&self.session),
            left: None,
        };
        let session = live.owner_session.replace(self.session.clone());
        let ledger = live.ledger_mut();
        let former = Former(ledger.output.clone(), session, ledger.last_cut.take());
        ledger
            .output
            .take_over(owner, nature.long_running, device.bench.now());
        Some(former)
    }

    /// For a command that did not reach its instrument after all.
    pub(super) fn give_back(&self, live: &mut Live, cleared: Cleared) {
        let is_latest = live.dispatches == cleared.dispatches;
        if let Some(Former(output, session, last_cut)) = cleared.former
            && is_latest
            && self.operation.interruption().is_none()
        {
            (live.ledger_mut().output, live.owner_session) = (output, session);
            live.ledger.last_cut = last_cut;
        }
    }

    /// Enters in the ledger what a command that reached its instrument left behind.
    pub(super) fn note_output(
        &self,
        live: &mut Live,
        receipt: &mut Receipt,
        cleared: &Cleared,
        after: &Look,
    ) {
        let (device, operation) = (&self.device, &self.operation);
        if !operation.may_be_changing() {
            return;
        }
        live.touched = Some(Instant::now());
        if operation.interruption().is_some() {
            return;
        }
        let is_alone = live
            .acting()
            .all(|it| it.command_id == operation.command_id);
        if !is_alone || !live.ledger.output.may_be_on() {
            return;
        }
        let (aim, showing) = (self.aim(&cleared.command), device.showing_in(after));
        let was_unowned = (cleared.former.as_ref()).is_some_and(|it| it.0.owner.is_none());
        let output = &mut live.ledger_mut().output;
        if output.after_command(&aim, was_unowned, &showing) {
            let by = &self.command.by;
            let reason = format!("{} switched it off", by.principal.id);
            let why = Interruption::new(&by.principal, reason).asked_by(Some(by.recipient()));
            device.note_cut(live, &why).enter_if_cut(receipt);
        }
        // What is slow to come on is not off yet.
        if aim.switched_on.is_empty() || !showing.is_safe() {
            device.note_what_is_off(live, &showing);
        }
    }

    fn aim(&self, command: &Checked) -> Aim {
        let (binding, sent) = (&self.binding, command.fields());
        let shown = |input: &String| {
            let readback = binding.guards.readback.get(input);
            let field = readback.and_then(|it| it.state_field.as_ref());
            (binding.resource.clone(), field.unwrap_or(input).clone())
        };
        Aim {
            switched_on: binding.safe_inputs.switched_on(sent).map(shown).collect(),
            made_safe: binding.safe_inputs.made_safe(sent).map(shown).collect(),
            is_action: binding.capability_id != CapabilityId::CONFIGURE,
            is_long_running: binding.long_running,
        }
    }

    /// A refusal may be how its caller learns of a cut. One of a command that was meant to switch
    /// off must say that it did not.
    pub(super) fn note_refusal(&self, live: &mut Live, refusal: &mut MhsError) {
        let (is_told, is_latched) = (
            refusal.has_reason(INTERRUPTED),
            refusal.code == Code::EstopEngaged,
        );
        if is_told || is_latched {
            let caller = self.command.by.recipient();
            live.dirty |= live.ledger.mark_told(&caller, |cut| is_told || cut.by_stop);
        }
        if self.sets_safe_value && live.ledger.output.on_since.is_some() {
            let device = self.device.id().path();
            let now_ms = self.device.bench.journal.running_ms();
            let way_out = match live.ledger.standing.check_holder(&self.command.by, now_ms) {
                Ok(()) => format!("`labfabric safe {device}` (`x-fabric.devices.safe`)"),
                Err(_) => format!("its lease's holder, or `labfabric estop --device {device}`,"),
            };
            refusal.message = format!(
                "{}. Nothing was sent, so the output is still on: {way_out} switches it off",
                refusal.message
            );
            refusal.details.insert("still_on".to_owned(), true.into());
        }
    }
}
