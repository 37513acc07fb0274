//! What is known of a command from its arrival on, and what it holds until its receipt is filed.

use std::sync::Arc;

use fabric_envelope::contract::{BindingContract, Checked, Course};
use fabric_proto::bench::Command;
use fabric_proto::orders::LeaseHolder;
use fabric_schemas::manifest::DEFAULT_MAX_DURATION_MS;
use fabric_schemas::owner::Cut;
use fabric_schemas::purpose::Purpose;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::time::millis;
use fabric_schemas::{CommandId, Digest};

use crate::config::Installed;
use crate::context::{Context, Stamp};
use crate::device::{Class, Device};
use crate::envelope::{Output, Owner, Part, Request, Spent};
use crate::event::{Arrival, Route};
use crate::safety::owner;

pub struct Job {
    pub id: CommandId,
    /// Its input has moved into its receipt.
    pub command: Box<Command>,
    /// The configuration that `binding` is from.
    pub installed: Arc<Installed>,
    pub binding: Arc<BindingContract>,
    pub class: Class,
    /// What the envelope is asked about next.
    pub part: Part,
    /// For the step of a ramp, the deadline is that step's.
    pub arrival: Arrival,
    input_digest: Digest,
    /// The lease that it arrived under. If that ends, so does the command.
    pub lease_holder: Option<LeaseHolder>,
    /// Every field of its input is a safe value, and it is no ramp.
    pub switches_off: bool,
    /// At least one is.
    pub sets_safe_value: bool,
    /// It is a ramp that would need a permit, if it did not end at safe values.
    pub is_permit_waived: bool,
    /// Its name in the device's queues.
    pub stamp: Stamp,
    /// It counts in its principal's workload.
    pub is_counted: bool,
    /// Its session ran out while the cluster was away, and the link-loss policy lets it finish.
    pub outlives_session: bool,
    pub spent: Spent,
    /// When its driver answered that it was done. A later reading shows what it did.
    pub answered: Option<Stamp>,
}

/// A command that has gone to its driver, and the device as it found it.
pub struct Dispatch {
    pub checked: Arc<Checked>,
    /// The hash of the state, if all of that is known.
    pub before: Option<Digest>,
    /// The device's count of dispatches, this one included.
    pub number: u64,
    /// The output and its last cut, if the command took it over.
    pub former: Option<(Output, Option<Cut>)>,
    /// For the start of a ramp: its course, and its first step.
    pub ramp: Option<(Course, Arc<Checked>)>,
}

impl Dispatch {
    /// Moves it into the command's next phase.
    pub fn take(&mut self) -> Self {
        Self {
            checked: self.checked.clone(),
            former: self.former.take(),
            ramp: None,
            ..*self
        }
    }
}

pub fn max_duration_ms(binding: &BindingContract) -> u64 {
    binding.max_duration_ms.unwrap_or(DEFAULT_MAX_DURATION_MS)
}

/// The state field that shows what an input field has been set to.
pub fn setting_of<'a>(binding: &'a BindingContract, input: &'a str) -> &'a str {
    let readback = binding.guards.readback.get(input);
    (readback.and_then(|it| it.state_field.as_deref())).unwrap_or(input)
}

impl Job {
    pub fn new(
        device: &Device,
        mut command: Box<Command>,
        binding: Arc<BindingContract>,
        receipt: &Receipt,
        arrival: Arrival,
        cx: &mut Context,
    ) -> Self {
        let is_ramp = command.ramp.is_some();
        let class = Class {
            effectful: binding.purpose == Purpose::Effect,
            urgent: matches!(binding.purpose, Purpose::Stop | Purpose::SafeState),
            long_running: binding.long_running || is_ramp,
            cancellable: binding.cancellable || is_ramp,
        };
        let (safe, sent) = (&binding.safe_inputs, receipt.sent());
        let ends_safe = class.effectful && safe.switches_off(sent);
        let sets_safe_value =
            (sent.as_object()).is_some_and(|it| safe.made_safe(it).next().is_some());
        if ends_safe {
            command.clearance.permit = None;
        }
        let is_gated = command.clearance.approvers > 0 || binding.requires_permit;
        let (named, is_step) = (command.lease.as_deref(), command.clearance.term.is_some());
        let standing = &device.ledger().standing;
        let held = standing.check_lease(&command.by, named, is_step, cx.now.running_ms);
        Self {
            id: command.command_id,
            lease_holder: held.ok().flatten().filter(|_| class.effectful).cloned(),
            installed: device.installed().clone(),
            stamp: cx.stamp(),
            is_counted: false,
            outlives_session: false,
            spent: Spent::default(),
            answered: None,
            command,
            binding,
            class,
            part: if is_ramp {
                Part::RampStart { ends_safe }
            } else {
                Part::Whole
            },
            arrival,
            input_digest: receipt.input_digest,
            switches_off: ends_safe && !is_ramp,
            sets_safe_value,
            is_permit_waived: ends_safe && is_ramp && is_gated,
        }
    }

    /// The command as the envelope sees it now.
    pub fn request<'a>(&'a self, device: &Device, cx: &'a Context) -> Request<'a> {
        let held = self
            .lease_holder
            .as_ref()
            .map(|holder| holder.lease.as_str());
        Request {
            binding: &self.binding,
            command: &self.command,
            input_digest: self.input_digest,
            part: self.part,
            lease: held.or(self.command.lease.as_deref()),
            cuts: &cx.cuts,
            age_ms: millis(cx.since(self.arrival.sent)),
            date: cx.now.wall,
            sent_before_stop: device.safety.has_overtaken(self.arrival),
            switches_off: self.switches_off,
        }
    }

    /// Makes the command's session the owner. Whoever only switches off takes nothing over.
    /// Nor does a ramp without its permit, which could else keep another's output on for days.
    pub fn take_output_over(
        &self,
        device: &mut Device,
        cx: &Context,
    ) -> Option<(Output, Option<Cut>)> {
        let only_lowers = self.switches_off || self.is_permit_waived;
        if !self.class.effectful || only_lowers || !device.description().has_stop_path() {
            return None;
        }
        let by = &self.command.by;
        let owner = Owner {
            recipient: by.recipient(),
            session_id: by.session_id.clone(),
            labels: by.labels.clone(),
            lease: self.lease_holder.as_ref().map(|it| it.lease.clone()),
            later_lease: None,
            is_plan: self.lease_holder.as_ref().is_some_and(|it| it.is_plan),
            is_local: self.arrival.route == Route::Local,
            session_ends_ms: owner::session_ends_ms(&by.session_id, cx),
            left: None,
        };
        let ledger = device.record.ledger_mut();
        let former = (ledger.output.clone(), ledger.last_cut.take());
        (ledger.output).take_over(owner, self.binding.long_running, cx.now.wall);
        Some(former)
    }

    /// For a command that did not reach its instrument after all.
    pub fn give_output_back(&self, dispatch: &mut Dispatch, device: &mut Device) {
        if let Some((output, last_cut)) = dispatch.former.take()
            && device.activity.dispatches() == dispatch.number
            && device.open[self.id].interruption().is_none()
        {
            let ledger = device.record.ledger_mut();
            ledger.output = output;
            ledger.last_cut = last_cut;
        }
    }

    pub fn let_go(&self, device: &mut Device, cx: &mut Context) {
        device.locks.release(self.stamp);
        if self.is_counted {
            cx.workload.leave(&self.command.by.principal.id);
        }
    }
}
