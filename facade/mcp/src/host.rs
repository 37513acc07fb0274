//! The host's side of one tool call: whether it still waits, and what it is told meanwhile.

use std::time::Duration;

use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, Digest, MhsError};
use parking_lot::Mutex;
use rmcp::model::{ProgressNotificationParam, ProgressToken};
use rmcp::service::RequestContext;
use rmcp::{Peer, RoleServer};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

/// How often work is looked at while a call waits for it.
pub const POLL: Duration = Duration::from_millis(200);
const MAX_WAIT_MS: u64 = 60_000;
/// A host that does not read its progress must not hold up its cancel.
const REPORT_WITHIN: Duration = Duration::from_secs(1);

/// What a transport knows of the way back to the host.
#[derive(Clone, Default)]
pub struct Channel {
    /// Set by a transport that tells for itself whether its one request was cancelled.
    pub cancelled: Option<CancellationToken>,
    /// No answer can reach the host any more.
    pub closed: CancellationToken,
    /// Hosts that share a token count their requests alike, so the MCP session tells them apart.
    pub mcp_session: Option<String>,
}

impl Channel {
    pub fn request(&self, id: &impl Serialize) -> Digest {
        Digest::of_bytes(json!([self.mcp_session, id]).to_string().as_bytes())
    }
}

pub struct Host {
    pub request: Digest,
    closed: CancellationToken,
    pub cancelled: CancellationToken,
    pub retry_token: Option<String>,
    pub traceparent: Option<String>,
    peer: Peer<RoleServer>,
    progress_token: Option<ProgressToken>,
    reported: Mutex<f64>,
}

/// The argument of a tool that can wait for an end.
#[derive(Deserialize)]
pub struct WaitArgument {
    #[serde(default)]
    wait_ms: u64,
}

impl Host {
    pub fn of(context: RequestContext<RoleServer>, channel: &Channel) -> Self {
        let text = |token: &Value| token.as_str().map_or(token.to_string(), str::to_owned);
        let retry_token = context.meta.get("retryToken").filter(|it| !it.is_null());
        let traceparent = context.meta.get("traceparent");
        Self {
            retry_token: retry_token.map(text),
            traceparent: traceparent.and_then(Value::as_str).map(str::to_owned),
            progress_token: context.meta.get_progress_token(),
            request: channel.request(&context.id),
            closed: channel.closed.clone(),
            cancelled: channel.cancelled.clone().unwrap_or(context.ct),
            peer: context.peer,
            reported: Mutex::new(f64::NEG_INFINITY),
        }
    }

    /// Asked last before something is sent that acts.
    pub fn still_waits(&self) -> Result<(), MhsError> {
        let message = "the call was cancelled before anything was sent";
        match self.cancelled.is_cancelled() {
            true => Err(MhsError::new(Code::OutcomeAborted, message).remedy("Call again.")),
            false => Ok(()),
        }
    }

    /// Whether an answer would still reach it, as far as can be known.
    pub fn listens(&self) -> bool {
        !self.cancelled.is_cancelled() && !self.closed.is_cancelled()
    }

    pub fn wants_progress(&self) -> bool {
        self.progress_token.is_some()
    }

    /// MCP lets progress only rise, so what has not risen is left out.
    pub async fn report(&self, done: f64, total: Option<f64>, message: String) {
        let Some(token) = self.progress_token.clone() else {
            return;
        };
        if done <= *self.reported.lock() {
            return;
        }
        *self.reported.lock() = done;
        let mut progress = ProgressNotificationParam::new(token, done).with_message(message);
        progress.total = total;
        let _ = timeout(REPORT_WITHIN, self.peer.notify_progress(progress)).await;
    }

    pub async fn report_receipt(&self, receipt: &Receipt) {
        let Some(progress) = receipt.progress.clone() else {
            return;
        };
        let message = progress.message.unwrap_or_else(|| "running".to_owned());
        match (progress.percent, progress.ticks) {
            (Some(percent), _) => self.report(percent, Some(100.0), message).await,
            (None, Some(ticks)) => self.report(ticks as f64, None, message).await,
            (None, None) => {}
        }
    }

    /// Polls until `poll` says that the work is over, the time is up or the host cancels, and gives
    /// the last answer. A cancel ends only the wait.
    pub async fn wait<T, F>(
        &self,
        patience: &WaitArgument,
        poll: impl Fn() -> F,
    ) -> Result<T, MhsError>
    where
        F: Future<Output = Result<(T, bool), MhsError>>,
    {
        let until = Instant::now() + Duration::from_millis(patience.wait_ms.min(MAX_WAIT_MS));
        loop {
            let (seen, is_over) = poll().await?;
            if is_over || Instant::now() >= until {
                return Ok(seen);
            }
            if self
                .cancelled
                .run_until_cancelled(sleep(POLL))
                .await
                .is_none()
            {
                return Ok(seen);
            }
        }
    }
}
