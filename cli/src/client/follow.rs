//! Sends a command and follows it to its outcome, with a progress bar. Ctrl-C cancels it.
//!
//! It asks after the command by its id while the call is still open, so that progress
//! and cancelling do not have to wait for a first answer.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fabric_facade::client::Client;
use fabric_facade::methods::{CancelOperation, GetCommand};
use fabric_facade::{Document, IntoRequest, Request};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, CommandId, DeviceId, MhsError, SessionId};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::interrupt::Interrupts;
use super::{Failure, output};

/// Why work is cancelled, and outputs are abandoned, at Ctrl-C.
pub const INTERRUPTED: &str = "the command line was interrupted";
const POLL: Duration = Duration::from_millis(200);
/// How long running work may be out of sight before its outcome is reported as unknown.
const MAX_BLIND: Duration = Duration::from_secs(60);
const BAR: &str = "{bar:30} {pos:>3}%  {elapsed}  {wide_msg}";

pub struct Following<'a> {
    client: &'a Client,
    session: &'a SessionId,
    device: &'a DeviceId,
    command_id: CommandId,
    waits: bool,
    /// The call has been answered, and the work goes on.
    is_running: AtomicBool,
    interrupted: CancellationToken,
    bar: ProgressBar,
}

impl<'a> Following<'a> {
    pub fn new(
        client: &'a Client,
        session: &'a SessionId,
        device: &'a DeviceId,
        command_id: CommandId,
        waits: bool,
    ) -> Self {
        let style = ProgressStyle::with_template(BAR).expect("a well-formed template");
        Self {
            client,
            session,
            device,
            command_id,
            waits,
            is_running: AtomicBool::new(false),
            interrupted: CancellationToken::new(),
            bar: ProgressBar::new(100).with_style(style),
        }
    }

    pub fn was_interrupted(&self) -> bool {
        self.interrupted.is_cancelled()
    }

    /// The command's receipt.
    pub async fn run(
        &self,
        request: Request<Receipt>,
        interrupts: Interrupts,
    ) -> Result<Document<Receipt>, Failure> {
        let answer = tokio::select! {
            answer = self.send(request) => answer.map_err(|error| self.failure(error)),
            answer = self.poll() => answer.map_err(|error| self.failure(error)),
            failure = self.abandon_on_second(interrupts) => Err(failure),
        };
        self.bar.finish_and_clear();
        answer
    }

    async fn send(&self, request: Request<Receipt>) -> Result<Document<Receipt>, MhsError> {
        let receipt = self.client.send(request.verbatim()).await?;
        // A command that outlasts its deadline is answered `unknown`, and keeps running (CORE-100).
        let is_late = receipt.status == Status::Unknown
            && receipt
                .error
                .as_ref()
                .is_some_and(|error| error.code == Code::OutcomeTimeout);
        if (receipt.status.is_in_progress() || is_late) && (self.waits || self.was_interrupted()) {
            self.is_running.store(true, Ordering::Relaxed);
            return std::future::pending().await;
        }
        Ok(receipt)
    }

    async fn poll(&self) -> Result<Document<Receipt>, MhsError> {
        let which = GetCommand {
            device_id: self.device.clone(),
            command_id: self.command_id,
        };
        let (mut last_seen, mut has_cancelled) = (Instant::now(), false);
        loop {
            tokio::select! {
                () = sleep(POLL) => {}
                () = self.interrupted.cancelled(), if !self.was_interrupted() => {}
            }
            let is_running = self.is_running.load(Ordering::Relaxed);
            let receipt = match self.client.send(which.clone().verbatim()).await {
                Ok(receipt) => receipt,
                Err(error) if is_running && last_seen.elapsed() > MAX_BLIND => {
                    let message = format!("the command was running, and is out of sight: {error}");
                    return Err(MhsError::new(Code::OutcomeUnknown, message));
                }
                Err(_) => continue,
            };
            last_seen = Instant::now();
            if receipt.status.is_in_progress() {
                self.draw(&receipt);
                if self.was_interrupted() && !has_cancelled {
                    has_cancelled = self.cancel(&receipt).await;
                }
            } else if is_running {
                return Ok(receipt);
            }
        }
    }

    fn draw(&self, receipt: &Receipt) {
        let progress = receipt.progress.clone().unwrap_or_default();
        let message = progress.message.unwrap_or(receipt.status.to_string());
        self.bar.set_message(output::plain(&message));
        (self.bar).set_position(progress.percent.unwrap_or_default() as u64);
    }

    /// False if it is worth asking again.
    async fn cancel(&self, receipt: &Receipt) -> bool {
        let cancel = CancelOperation::new(&output::word(&receipt.operation_id), Some(INTERRUPTED));
        let Err(error) = self.client.send(cancel.in_session(self.session)).await else {
            return true;
        };
        let device = self.device.path();
        self.note(&format!(
            "Not cancelled: {error}. `labfabric estop -d {device}` stops it."
        ));
        !error.retryable && error.code != Code::OutcomeUnknown
    }

    async fn abandon_on_second(&self, mut interrupts: Interrupts) -> Failure {
        interrupts.next().await;
        self.interrupted.cancel();
        self.note("Cancelling. Press Ctrl-C again to leave without waiting for the safe state.");
        interrupts.next().await;
        let message = "left before the device confirmed its safe state";
        Failure::interrupted(message, self.how_to_ask())
    }

    fn note(&self, text: &str) {
        self.bar.suspend(|| output::note(text));
    }

    fn failure(&self, mut error: MhsError) -> Failure {
        if matches!(error.code, Code::OutcomeUnknown | Code::OutcomeTimeout) {
            error = (error.detail("command_id", self.command_id)).remedy(self.how_to_ask());
        }
        error.into()
    }

    fn how_to_ask(&self) -> String {
        let (device, id) = (self.device.path(), self.command_id);
        format!(
            "Ask `labfabric commands get {device} {id}`. Repeat it only with --command-id {id}."
        )
    }
}
