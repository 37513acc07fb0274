//! The session that a command acts in, and `labfabric session`.

use std::time::Duration;

use fabric_access::rights::CapabilitySelector;
use fabric_access::session::MAX_TTL_S;
use fabric_facade::client::Client;
use fabric_facade::methods::{
    CloseSession, ClosedSession, Heartbeat, OpenSession, Product, SessionAdditions, SessionHandle,
};
use fabric_facade::{Document, IntoRequest, parse_param};
use fabric_schemas::json;
use fabric_schemas::{CapabilityId, Code, DeviceId, Labels, MhsError, SessionId};
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::directory::{Directory, Named};
use super::failure::{Exit, Outcome};
use super::labels::Labelled;
use super::output::{self, word};
use super::{Connection, Failure};

/// If this process dies, its work and its outputs go to the safe state within this time.
pub const TTL_S: u64 = 30;
const HEARTBEAT: Duration = Duration::from_secs(1);
/// How long closing may take. A session that stays open expires.
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);
/// How long a close that leaves an output on is tried. It covers an election.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(20);
const LAST_HEARTBEAT_PATIENCE: Duration = Duration::from_secs(2);

/// Asks for a session with all that is granted on `devices`.
pub fn params(devices: &[DeviceId], labels: &Labels, ttl_s: u64) -> Result<OpenSession, MhsError> {
    Ok(OpenSession {
        device_ids: devices.iter().cloned().collect(),
        ttl_s: parse_param("ttl_s", ttl_s)?,
        client_info: Some(Product::labfabric()),
        additions: SessionAdditions {
            labels: labels.clone(),
            client: None,
        },
        ..OpenSession::default()
    })
}

pub async fn open(client: &Client, params: OpenSession) -> Result<SessionId, MhsError> {
    let opened: SessionHandle = client.send(params.read_as()).await?;
    Ok(opened.session_id)
}

pub async fn close(client: &Client, id: &SessionId) -> Result<Document<ClosedSession>, MhsError> {
    client
        .send(CloseSession::default().in_session(id).verbatim())
        .await
}

/// The error if a bench did not hear of a close. There, the session's outputs go off at its expiry.
fn check_heard(closed: &ClosedSession) -> Result<(), MhsError> {
    let silent = word(&closed.notes.coverage.unreachable);
    if silent.is_empty() {
        return Ok(());
    }
    let message = format!("the bench {silent} did not hear of the close");
    Err(MhsError::new(Code::Unavailable, message)
        .remedy("What the session switched on there goes off when it would have expired."))
}

/// A session that is kept alive while this value is.
pub struct Session {
    pub id: SessionId,
    /// Whether this command opened it, and so closes it.
    pub is_own: bool,
    client: Client,
    heartbeats: AbortOnDropHandle<()>,
    leaving: CancellationToken,
}

impl Session {
    /// Takes up the `given` session, or opens one on `devices` with `labels`.
    pub async fn enter(
        client: &Client,
        given: Option<&SessionId>,
        devices: &[DeviceId],
        labels: &Labels,
        watchdog_ms: Option<u64>,
    ) -> Result<Self, MhsError> {
        let id = match given {
            Some(id) => id.clone(),
            None => open(client, params(devices, labels, TTL_S)?).await?,
        };
        Ok(Self::keep(client, id, given.is_none(), watchdog_ms))
    }

    /// Opens one that can only switch off. It begins no work, so it needs nobody's approval.
    pub async fn for_safe_state(
        client: &Client,
        devices: &[DeviceId],
        labels: &Labels,
    ) -> Result<Self, MhsError> {
        let only_safe_state = CapabilitySelector::Pattern(CapabilityId::SAFE_STATE.to_owned());
        let params = OpenSession {
            capabilities: vec![only_safe_state],
            ..params(devices, labels, TTL_S)?
        };
        let id = open(client, params).await?;
        Ok(Self::keep(client, id, true, None))
    }

    fn keep(client: &Client, id: SessionId, is_own: bool, watchdog_ms: Option<u64>) -> Self {
        let period = watchdog_ms.map_or(HEARTBEAT, |ms| Duration::from_millis(ms / 3));
        let period = period.clamp(Duration::from_millis(10), HEARTBEAT);
        let leaving = CancellationToken::new();
        let heartbeats = keep_alive(client.clone(), id.clone(), period, leaving.clone());
        Self {
            id,
            is_own,
            client: client.clone(),
            heartbeats: AbortOnDropHandle::new(tokio::spawn(heartbeats)),
            leaving,
        }
    }

    /// Ends a session that has switched nothing on.
    pub async fn leave(self) {
        if let Some((client, id)) = self.stop_renewing().await {
            let _ = timeout(CLOSE_PATIENCE, close(&client, &id)).await;
        }
    }

    /// Ends it in order, so that its outputs stay on. After an error they may not.
    pub async fn leave_on(self) -> Result<(), MhsError> {
        let Some((client, id)) = self.stop_renewing().await else {
            return Ok(());
        };
        let mut failure = MhsError::new(Code::Unavailable, "no member answered in time");
        let attempts = async {
            loop {
                match close(&client, &id).await {
                    Ok(closed) => return check_heard(&closed),
                    Err(error) if error.retryable => failure = error,
                    Err(error) => return Err(error),
                }
                sleep(HEARTBEAT).await;
            }
        };
        let outcome = timeout(HANDOVER_PATIENCE, attempts).await;
        outcome.unwrap_or(Err(failure))
    }

    /// Ends it, and takes its outputs to their safe state. If this fails, its expiry does that.
    pub async fn abandon(self, reason: &str) {
        if let Some((client, id)) = self.stop_renewing().await {
            let close = CloseSession::abandoning(reason).in_session(&id);
            let _ = timeout(CLOSE_PATIENCE, client.send(close)).await;
        }
    }

    /// Gives what it takes to close the session, if that is this command's to do.
    async fn stop_renewing(self) -> Option<(Client, SessionId)> {
        // A heartbeat that was cut short, or came after the close, would be recorded as a refusal.
        self.leaving.cancel();
        let _ = timeout(LAST_HEARTBEAT_PATIENCE, self.heartbeats).await;
        self.is_own.then_some((self.client, self.id))
    }
}

async fn keep_alive(client: Client, id: SessionId, period: Duration, leaving: CancellationToken) {
    while leaving.run_until_cancelled(sleep(period)).await.is_some() {
        // If the session is lost, the work in it ends, and its receipt says why.
        let _ = client.send(Heartbeat {}.in_session(&id)).await;
    }
}

#[derive(clap::Args)]
pub struct Manage {
    #[command(flatten)]
    devices: Named,
    /// Seconds until it expires, counted anew from each renewal
    #[arg(long, value_name = "SECONDS", default_value_t = 600,
          value_parser = clap::value_parser!(u64).range(1..=MAX_TTL_S))]
    ttl: u64,
    #[command(flatten)]
    labelled: Labelled,
    /// Renew this session
    #[arg(long, value_name = "ID", conflicts_with_all = ["devices", "more_devices", "ttl", "labels"])]
    renew: Option<SessionId>,
    /// Close this session: what still runs in it is cancelled, and what it set stays on
    #[arg(long, value_name = "ID",
          conflicts_with_all = ["devices", "more_devices", "ttl", "labels", "renew"])]
    close: Option<SessionId>,
    #[command(flatten)]
    pub connection: Connection,
}

impl Manage {
    pub async fn run(&self) -> Outcome {
        let labels = self.labelled.checked()?;
        let client = self.connection.client()?;
        if let Some(id) = &self.renew {
            let renewed = client.send(Heartbeat {}.in_session(id).verbatim()).await?;
            self.show(id, &renewed, [("expires", word(&renewed.expires_at))]);
            return Ok(Exit::Success);
        }
        if let Some(id) = &self.close {
            let closed = close(&client, id).await?;
            let unheard = check_heard(&closed).err().map(Failure::from);
            unheard.iter().for_each(Failure::explain);
            let summary = output::fields(&json::to_value(&closed.summary), &Value::Null);
            self.show(
                id,
                &closed,
                [("closed", word(&closed.closed_at)), ("summary", summary)],
            );
            return Ok(unheard.map_or(Exit::Success, |failure| failure.exit));
        }
        let devices = match &self.devices.names()[..] {
            [] => Vec::new(),
            names => Directory::fetch(&client).await?.select(names)?,
        };
        let opened = client
            .send(params(&devices, &labels, self.ttl)?.verbatim())
            .await?;
        let facts = [
            ("mode", word(&opened.mode)),
            ("grants", output::count(opened.granted.len(), "binding")),
            ("labels", labels.to_string()),
            ("expires", word(&opened.expires_at)),
        ];
        self.show(&opened.session_id, &opened, facts);
        Ok(Exit::Success)
    }

    fn show<T, const N: usize>(
        &self,
        id: &SessionId,
        answer: &Document<T>,
        facts: [(&str, String); N],
    ) {
        if self.connection.json {
            return output::json(answer);
        }
        output::line(id.as_str());
        output::facts(facts.into_iter().filter(|(_, fact)| !fact.is_empty()));
    }
}
