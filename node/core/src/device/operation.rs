//! The commands that are open on a device: what their callers, a retry and a canceller all see.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_schemas::owner::{Cause, Recipient};
use fabric_schemas::principal::{Principal, WirePrincipal};
use fabric_schemas::receipt::{Cancellation, Receipt, Reconciles, Status, Step, StepKind};
use fabric_schemas::{CapabilityId, CommandId, MhsError, OperationId, Timestamp};

use crate::action::Action;
use crate::context::Context;
use crate::journal::RequestId;

/// A driver that has not returned this long after its cancellation is given up.
const WIND_DOWN: Duration = Duration::from_secs(5);

/// The member of a receipt's `x-vendor` that marks a ramp.
pub const RAMP: &str = "ramp";

/// How a command is to be treated.
#[derive(Clone, Copy, Debug, Default)]
pub struct Class {
    /// It may change the device, so a stop cancels it.
    pub effectful: bool,
    /// It makes the device safer, so it waits for no disk and is never refused for load.
    pub urgent: bool,
    pub long_running: bool,
    /// Its caller may cancel it.
    pub cancellable: bool,
}

/// Why work was cut short.
#[derive(Clone, Debug)]
pub struct Interruption {
    pub by: String,
    pub reason: String,
    pub trigger: Trigger,
    /// Who wanted the device off, and so need not be told that it is.
    pub asker: Option<Recipient>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Trigger {
    EmergencyStop,
    MaxDuration,
    /// The command fails with this error, and is not merely cancelled.
    Fault(MhsError),
    Other,
}

impl Interruption {
    pub fn new(by: &Principal, reason: impl Into<String>) -> Self {
        Self {
            by: by.id.clone(),
            reason: reason.into(),
            trigger: Trigger::Other,
            asker: None,
        }
    }

    /// By the bench itself.
    pub fn unasked(reason: impl Into<String>, cx: &Context) -> Self {
        Self::new(&cx.principal(), reason)
    }

    pub fn because(cause: Cause, cx: &Context) -> Self {
        let unasked = Self::unasked(cause.reason, cx);
        Self {
            by: cause.by.unwrap_or(unasked.by),
            ..unasked
        }
    }

    pub fn asked_by(self, asker: Option<Recipient>) -> Self {
        Self { asker, ..self }
    }

    pub fn triggered_by(self, trigger: Trigger) -> Self {
        Self { trigger, ..self }
    }

    pub fn failure(&self) -> Option<MhsError> {
        match &self.trigger {
            Trigger::Fault(error) => Some(error.clone()),
            _ => None,
        }
    }
}

pub struct Operation {
    pub principal: Principal,
    pub class: Class,
    /// The interlocks that must stay closed while it runs.
    pub gates: Vec<String>,
    pub began: Instant,
    /// The driver's call, while that is under way.
    pub execution: Option<RequestId>,
    /// The disk has refused its last receipt. It stays open while the journal tries again.
    pub is_unrecorded: bool,
    /// `accepted` until dispatch, then `running`, then final.
    receipt: Arc<Receipt>,
    interruption: Option<Interruption>,
}

impl Operation {
    pub fn new(mut receipt: Receipt, principal: Principal, class: Class, cx: &mut Context) -> Self {
        receipt.operation_id = class.long_running.then(|| cx.new_operation_id());
        Self {
            principal,
            class,
            gates: Vec::new(),
            began: cx.now.instant,
            execution: None,
            is_unrecorded: false,
            receipt: Arc::new(receipt),
            interruption: None,
        }
    }

    /// None until it is dispatched, and for a short command that nobody has had to wait for.
    pub fn id(&self) -> Option<&OperationId> {
        self.receipt.started_at?;
        self.receipt.operation_id.as_ref()
    }

    pub fn receipt(&self) -> &Arc<Receipt> {
        &self.receipt
    }

    pub fn receipt_mut(&mut self) -> &mut Receipt {
        Arc::make_mut(&mut self.receipt)
    }

    pub fn is_running(&self) -> bool {
        self.receipt.status == Status::Running
    }

    pub fn is_ramp(&self) -> bool {
        self.receipt.capability_id == CapabilityId::CONFIGURE
            && self.receipt.vendor.other.contains_key(RAMP)
    }

    /// Its last receipt has gone to the journal.
    pub fn has_ended(&self) -> bool {
        !self.receipt.status.is_in_progress()
    }

    /// It has been dispatched, and is not a measurement or a test hook.
    pub fn may_be_changing(&self) -> bool {
        (self.class.effectful || self.class.urgent) && self.is_running()
    }

    pub fn interruption(&self) -> Option<&Interruption> {
        self.interruption.as_ref()
    }

    /// The present, counted from `accepted_at`, so that a receipt's times are in order.
    fn wall_time(&self, cx: &Context) -> Timestamp {
        self.receipt.accepted_at.plus(cx.since(self.began))
    }

    pub fn note_step(&mut self, step: StepKind, cx: &Context) {
        let at_us = u64::try_from(cx.since(self.began).as_micros()).unwrap_or_default();
        let steps = &mut self.receipt_mut().vendor.fabric.steps;
        steps.push(Step { step, at_us });
    }

    pub fn dispatch(&mut self, cx: &Context) {
        self.note_step(StepKind::Dispatched, cx);
        let started_at = self.wall_time(cx);
        let receipt = self.receipt_mut();
        receipt.status = Status::Running;
        receipt.started_at = Some(started_at);
    }

    /// A copy of the receipt of a running command, which from now on has an operation id.
    fn running(&mut self, cx: &mut Context) -> Option<Receipt> {
        if !self.is_running() {
            return None;
        }
        let receipt = self.receipt_mut();
        (receipt.operation_id).get_or_insert_with(|| cx.new_operation_id());
        Some(receipt.clone())
    }

    /// The `running` receipt, if the command has been dispatched and has not ended.
    pub fn snapshot(&mut self, cx: &mut Context) -> Option<Receipt> {
        let mut receipt = self.running(cx)?;
        if let Some(interim) = receipt.vendor.reconciles.take() {
            let id = interim.receipt_id.to_string().into();
            (receipt.vendor.other).insert("unknown_receipt_id".to_owned(), id);
        }
        receipt.progress.get_or_insert_default();
        Some(receipt)
    }

    /// An `unknown` receipt for a command that is still running, for its final one to reconcile.
    pub fn interim(&mut self, error: MhsError, cx: &mut Context) -> Option<Receipt> {
        let mut interim = self.running(cx)?;
        interim.receipt_id = cx.new_id();
        interim.status = Status::Unknown;
        interim.error = Some(error);
        self.receipt_mut().vendor.reconciles = Some(Reconciles::of(&interim));
        Some(interim)
    }

    /// Asks the command to end. False if it has, or has been asked before: the first reason stands.
    pub fn interrupt(&mut self, why: &Interruption, cx: &mut Context) -> bool {
        if !self.receipt.status.is_in_progress() || self.interruption.is_some() {
            return false;
        }
        self.interruption = Some(why.clone());
        self.receipt_mut().cancellation = Some(Cancellation {
            requested_at: self.wall_time(cx),
            requested_by: why.by.clone(),
            reason: why.reason.clone(),
            safe_state_achieved: false,
        });
        if let Some(request) = self.execution {
            let deadline = cx.after(WIND_DOWN);
            cx.emit(Action::Cancel { request, deadline });
        }
        true
    }

    /// Takes back the interruption of a command that has not been dispatched.
    pub fn spare(&mut self) {
        if !self.is_running() && self.interruption.take().is_some() {
            self.receipt_mut().cancellation = None;
        }
    }

    /// A copy of the receipt, to complete as the final one.
    pub fn draft_final(&self, cx: &Context) -> Receipt {
        let mut receipt = Receipt::clone(&self.receipt);
        receipt.ended_at = Some(self.wall_time(cx));
        if receipt.started_at.is_none() {
            receipt.operation_id = None;
            receipt.cancellation = None;
        }
        receipt
    }

    pub fn finish(&mut self, receipt: Receipt) -> Arc<Receipt> {
        self.receipt = Arc::new(receipt);
        self.receipt.clone()
    }
}

/// An operation is its principal's (CORE-151). An operator sees every one.
pub fn belongs_to(receipt: &Receipt, principal: &Principal) -> bool {
    principal.is_operator() || receipt.principal == Some(WirePrincipal::from(principal))
}

/// A command is here from the claim of its id until its receipt is durable. So the machine that
/// runs a command may index by its id.
#[derive(Default)]
pub struct OpenCommands(BTreeMap<CommandId, Operation>);

impl OpenCommands {
    pub fn insert(&mut self, operation: Operation) {
        self.0.insert(operation.receipt.command_id, operation);
    }

    pub fn remove(&mut self, id: CommandId) -> Option<Operation> {
        self.0.remove(&id)
    }

    pub fn get(&self, id: CommandId) -> Option<&Operation> {
        self.0.get(&id)
    }

    pub fn get_mut(&mut self, id: CommandId) -> Option<&mut Operation> {
        self.0.get_mut(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Operation> {
        self.0.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Operation> {
        self.0.values_mut()
    }

    /// Effectful commands that have been dispatched and have not ended.
    pub fn acting(&self) -> impl Iterator<Item = &Operation> {
        (self.iter()).filter(|it| it.class.effectful && it.is_running())
    }

    pub fn is_any_acting(&self) -> bool {
        self.acting().next().is_some()
    }
}

impl Index<CommandId> for OpenCommands {
    type Output = Operation;

    fn index(&self, id: CommandId) -> &Operation {
        self.get(id).expect("a claimed command is open")
    }
}

impl IndexMut<CommandId> for OpenCommands {
    fn index_mut(&mut self, id: CommandId) -> &mut Operation {
        self.get_mut(id).expect("a claimed command is open")
    }
}
