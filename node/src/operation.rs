//! A command while it is open: what its caller, a retry and a canceller all see.

mod observe;
mod once;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fabric_proto::bench::OperationSummary;
use fabric_schemas::owner::Recipient;
use fabric_schemas::principal::{Principal, WirePrincipal};
use fabric_schemas::receipt::{Act, Cancellation, Progress, Receipt, Reconciles, Status};
use fabric_schemas::receipt::{Step, StepKind};
use fabric_schemas::{CommandId, Digest, MhsError, OperationId, RawJson, ReceiptId, SessionId};
use fabric_telemetry::Span;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::context::Context;

/// How a command is to be treated.
#[derive(Clone, Debug, Default)]
pub struct Nature {
    /// It may change the device, so a stop cancels it.
    pub effectful: bool,
    /// It makes the device safer, so it waits for no disk and is never refused for load.
    pub urgent: bool,
    pub long_running: bool,
    /// Its caller may cancel it.
    pub cancellable: bool,
    /// The interlocks that must stay closed while it runs.
    pub gates: Vec<String>,
}

/// Why work was cut short.
#[derive(Clone, Debug)]
pub struct Interruption {
    pub by: String,
    pub reason: String,
    /// Makes the outcome `failed` in place of `cancelled`.
    pub failure: Option<MhsError>,
    /// Who wanted the device off, and so need not be told that it is.
    pub asker: Option<Recipient>,
    pub is_stop: bool,
}

impl Interruption {
    pub fn new(by: &Principal, reason: impl Into<String>) -> Self {
        Self {
            by: by.id.clone(),
            reason: reason.into(),
            failure: None,
            asker: None,
            is_stop: false,
        }
    }

    pub fn asked_by(self, asker: Option<Recipient>) -> Self {
        Self { asker, ..self }
    }

    pub fn failing(self, error: MhsError) -> Self {
        let failure = Some(error);
        Self { failure, ..self }
    }
}

pub struct Operation {
    pub command_id: CommandId,
    pub input_digest: Digest,
    pub principal: Principal,
    pub session_id: SessionId,
    pub nature: Nature,
    pub cancel: CancellationToken,
    began: Instant,
    span: OnceLock<Span>,
    state: Mutex<State>,
    answer: watch::Sender<Option<Result<RawJson, MhsError>>>,
}

struct State {
    /// `accepted` until dispatch, then `running`, then final once that is filed.
    receipt: Receipt,
    /// When its final receipt began to be written.
    ending: Option<Duration>,
    interruption: Option<Interruption>,
}

impl Operation {
    pub fn new(bench: &Context, act: Act, nature: Nature) -> Arc<Self> {
        let principal = act.principal.clone();
        let mut receipt = bench.begin(act);
        receipt.operation_id = (nature.long_running).then(|| OperationId::generate(&bench.name));
        Arc::new(Self {
            command_id: receipt.command_id,
            input_digest: receipt.input_digest,
            session_id: receipt.session_id.clone(),
            principal,
            nature,
            cancel: CancellationToken::new(),
            began: Instant::now(),
            span: OnceLock::new(),
            state: Mutex::new(State {
                receipt,
                ending: None,
                interruption: None,
            }),
            answer: watch::Sender::new(None),
        })
    }

    /// None until it is dispatched, and for a short command that nobody has had to wait for.
    pub fn id(&self) -> Option<OperationId> {
        let receipt = &self.state.lock().receipt;
        (receipt.operation_id.clone()).filter(|_| receipt.started_at.is_some())
    }

    pub fn is_acting(&self) -> bool {
        self.state.lock().receipt.status == Status::Running
    }

    /// It has been dispatched, and is not a measurement or a test hook.
    pub fn may_be_changing(&self) -> bool {
        (self.nature.effectful || self.nature.urgent) && self.is_acting()
    }

    pub fn receipt(&self) -> Receipt {
        self.state.lock().receipt.clone()
    }

    pub fn amend(&self, change: impl FnOnce(&mut Receipt)) {
        change(&mut self.state.lock().receipt);
    }

    pub fn step(&self, step: StepKind) {
        let at_us = u64::try_from(self.began.elapsed().as_micros()).unwrap_or_default();
        self.amend(|receipt| receipt.vendor.fabric.steps.push(Step { step, at_us }));
    }

    pub fn dispatch(&self) {
        self.step(StepKind::Dispatched);
        self.amend(|receipt| {
            receipt.status = Status::Running;
            receipt.started_at = Some(receipt.accepted_at.plus(self.began.elapsed()));
        });
    }

    /// The `running` receipt, if the command has been dispatched and has not ended.
    pub fn snapshot(&self, bench: &Context) -> Option<Receipt> {
        let mut state = self.state.lock();
        if state.receipt.status != Status::Running {
            return None;
        }
        if state.ending.is_none() {
            let id = &mut state.receipt.operation_id;
            id.get_or_insert_with(|| OperationId::generate(&bench.name));
        }
        let mut receipt = state.receipt.clone();
        if let Some(interim) = receipt.vendor.reconciles.take() {
            let id = interim.receipt_id.to_string().into();
            (receipt.vendor.other).insert("unknown_receipt_id".to_owned(), id);
        }
        receipt.progress.get_or_insert_default();
        Some(receipt)
    }

    /// An `unknown` receipt for a command that is still running, for its final one to reconcile.
    /// None if it has not begun, or is ending anyway.
    fn interim(&self, bench: &Context, error: MhsError) -> Option<Receipt> {
        let mut state = self.state.lock();
        if state.ending.is_some() || state.receipt.status != Status::Running {
            return None;
        }
        let running = &mut state.receipt;
        (running.operation_id).get_or_insert_with(|| OperationId::generate(&bench.name));
        let interim = Receipt {
            receipt_id: ReceiptId::generate(),
            status: Status::Unknown,
            error: Some(error),
            ..running.clone()
        };
        running.vendor.reconciles = Some(Reconciles::of(&interim));
        Some(interim)
    }

    /// Asks the command to end. The first reason stands. Returns its id if this was the first.
    pub fn interrupt(&self, why: &Interruption) -> Option<OperationId> {
        let mut state = self.state.lock();
        if state.ending.is_some() || state.interruption.is_some() {
            return None;
        }
        state.interruption = Some(why.clone());
        state.receipt.cancellation = Some(Cancellation {
            requested_at: state.receipt.accepted_at.plus(self.began.elapsed()),
            requested_by: why.by.clone(),
            reason: why.reason.clone(),
            safe_state_achieved: false,
        });
        drop(state);
        self.cancel.cancel();
        self.id()
    }

    pub fn interruption(&self) -> Option<Interruption> {
        self.state.lock().interruption.clone()
    }

    pub fn report(&self, progress: Progress) {
        self.amend(|receipt| receipt.progress = Some(progress));
    }

    /// The receipt to complete as the final one. No interim receipt can follow this call.
    pub fn end(&self) -> Receipt {
        let mut state = self.state.lock();
        state.ending = Some(self.began.elapsed());
        let mut receipt = state.receipt.clone();
        receipt.ended_at = Some(receipt.accepted_at.plus(self.began.elapsed()));
        if receipt.started_at.is_none() {
            (receipt.operation_id, receipt.cancellation) = (None, None);
        }
        receipt
    }

    /// Waits for the final receipt, or the error that stands in for it.
    pub async fn answer(&self) -> Result<RawJson, MhsError> {
        let mut answer = self.answer.subscribe();
        loop {
            if let Some(answer) = answer.borrow_and_update().clone() {
                return answer;
            }
            let _sender_outlives_this_call = answer.changed().await;
        }
    }
}

/// An operation is its principal's (CORE-151). An operator sees every one.
pub fn belongs_to(receipt: &Receipt, principal: &Principal) -> bool {
    principal.is_operator() || receipt.principal == Some(WirePrincipal::from(principal))
}

pub fn summarise(receipt: &Receipt) -> Option<OperationSummary> {
    Some(OperationSummary {
        operation_id: receipt.operation_id.clone()?,
        command_id: receipt.command_id,
        device_id: receipt.device_id.clone(),
        capability_id: receipt.capability_id.clone(),
        state: receipt.status,
        progress: receipt.progress.clone().unwrap_or_default(),
        accepted_at: receipt.accepted_at,
    })
}
