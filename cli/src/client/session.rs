//! The session that a command acts in, and `labfabric session`.

use std::time::Duration;

use fabric_facade::client::{Client, decode};
use fabric_schemas::session::MAX_TTL_S;
use fabric_schemas::{DeviceId, Labels, MhsError, SessionId};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::directory::{Directory, Named};
use super::failure::{Exit, Outcome};
use super::labels::Labelled;
use super::{Connection, output};

/// If this process dies, its work goes to the safe state within this time.
const TTL_S: u64 = 30;
const HEARTBEAT: Duration = Duration::from_secs(1);
/// How long closing may take. A session that stays open expires.
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);
const LAST_HEARTBEAT_PATIENCE: Duration = Duration::from_secs(2);

pub async fn open(
    client: &Client,
    devices: &[DeviceId],
    labels: &Labels,
    ttl_s: u64,
) -> Result<Value, MhsError> {
    let params = json!({
        "device_ids": devices,
        "capabilities": [],
        "ttl_s": ttl_s,
        "client_info": {"name": "labfabric", "version": env!("CARGO_PKG_VERSION")},
        "x-fabric": {"labels": labels},
    });
    client.call("mhs.session.open", params).await
}

pub async fn heartbeat(client: &Client, id: &SessionId) -> Result<Value, MhsError> {
    (client.call("mhs.session.heartbeat", json!({ "session_id": id }))).await
}

pub async fn close(client: &Client, id: &SessionId) -> Result<Value, MhsError> {
    (client.call("mhs.session.close", json!({ "session_id": id }))).await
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
            None => decode(&open(client, devices, labels, TTL_S).await?["session_id"])?,
        };
        let period = watchdog_ms.map_or(HEARTBEAT, |ms| Duration::from_millis(ms / 3));
        let period = period.clamp(Duration::from_millis(10), HEARTBEAT);
        let leaving = CancellationToken::new();
        let heartbeats = keep_alive(client.clone(), id.clone(), period, leaving.clone());
        Ok(Self {
            id,
            is_own: given.is_none(),
            client: client.clone(),
            heartbeats: AbortOnDropHandle::new(tokio::spawn(heartbeats)),
            leaving,
        })
    }

    pub async fn leave(self) {
        // A heartbeat that was cut short, or came after the close, would be recorded as a refusal.
        self.leaving.cancel();
        let _ = timeout(LAST_HEARTBEAT_PATIENCE, self.heartbeats).await;
        if self.is_own {
            let _ = timeout(CLOSE_PATIENCE, close(&self.client, &self.id)).await;
        }
    }
}

async fn keep_alive(client: Client, id: SessionId, period: Duration, leaving: CancellationToken) {
    while leaving.run_until_cancelled(sleep(period)).await.is_some() {
        // If the session is lost, the work in it ends, and its receipt says why.
        let _ = heartbeat(&client, &id).await;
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
    /// Close this session, and cancel what still runs in it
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
        let (id, result) = match (&self.renew, &self.close) {
            (Some(id), _) => (id.clone(), heartbeat(&client, id).await?),
            (_, Some(id)) => (id.clone(), close(&client, id).await?),
            _ => {
                let devices = match &self.devices.names()[..] {
                    [] => Vec::new(),
                    names => Directory::fetch(&client).await?.select(names)?,
                };
                let opened = open(&client, &devices, &labels, self.ttl).await?;
                (decode(&opened["session_id"])?, opened)
            }
        };
        if self.connection.json {
            output::json(&result);
            return Ok(Exit::Success);
        }
        output::line(id.as_str());
        let granted = result["granted"].as_array();
        let facts = [
            ("mode", output::word(&result["mode"])),
            (
                "grants",
                granted.map_or_else(String::new, |g| output::count(g.len(), "binding")),
            ),
            ("labels", labels.to_string()),
            ("expires", output::word(&result["expires_at"])),
            ("closed", output::word(&result["closed_at"])),
            ("summary", output::fields(&result["summary"], &Value::Null)),
        ];
        output::facts(facts.into_iter().filter(|(_, fact)| !fact.is_empty()));
        Ok(Exit::Success)
    }
}
