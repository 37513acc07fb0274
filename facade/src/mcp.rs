//! The MCP projection (TPT-030 to TPT-048). It is a caller like any other: the endpoint decides.

mod advice;
mod catalogue;
mod command;
mod describe;
mod fixed;
mod handler;
mod host;
mod inquiries;
mod leases;
mod names;
mod operations;
mod plans;
mod reply;
mod resources;
mod search;
mod sessions;

use std::sync::Arc;

use async_trait::async_trait;
use fabric_schemas::{Code, DeviceId, Digest, EndpointId, MhsError, Object, RawJson, json};
use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;
use rmcp::transport::async_rw::AsyncRwTransport;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use self::leases::Leases;
use self::sessions::Sessions;
use crate::client::{Client, parse};
use crate::invalid_param;
use crate::limits::{MAX_DEADLINE_MS, MAX_REQUEST_BYTES};

/// Hosts commonly give up on a tool after 30 or 60 s.
pub const DEFAULT_WAIT_MS: u64 = 20_000;
/// Hosts commonly take 128 tools, from all of their servers together.
const DEFAULT_MAX_TOOLS: usize = 100;
const MAX_PATTERNS: usize = 64;
/// Requests of one token under way, beside stops and cancels.
const MAX_OPEN_REQUESTS: usize = 64;
/// Instruments' own stops under way, beside those.
const MAX_OPEN_STOPS: usize = 64;
/// The `deadline_ms` of a call that only asks.
const ASK_MS: u64 = 10_000;

/// What a host's configuration chooses. None of it changes what the token may do.
#[derive(Clone)]
pub struct Options {
    devices: Vec<String>,
    max_tools: usize,
    wait_ms: u64,
}

impl Options {
    /// `devices` are patterns of `bench/device`; with none, every device's tools are listed.
    pub fn new(
        devices: Vec<String>,
        max_tools: Option<usize>,
        wait_ms: u64,
    ) -> Result<Self, MhsError> {
        if devices.len() > MAX_PATTERNS || devices.iter().any(String::is_empty) {
            let cause =
                format!("give up to {MAX_PATTERNS} patterns such as b1/*, with commas between");
            return Err(invalid_param("devices", &cause));
        }
        if !(1..=MAX_DEADLINE_MS).contains(&wait_ms) {
            return Err(invalid_param(
                "wait_ms",
                &format!("from 1 to {MAX_DEADLINE_MS}"),
            ));
        }
        let usual = if devices.is_empty() {
            DEFAULT_MAX_TOOLS
        } else {
            usize::MAX
        };
        Ok(Self {
            devices,
            max_tools: max_tools.unwrap_or(usual),
            wait_ms,
        })
    }
}

/// The endpoint, as one token reaches it.
#[async_trait]
pub(crate) trait Upstream: Send + Sync {
    async fn call(&self, method: &str, params: Object) -> Result<RawJson, MhsError>;

    /// It may stop once it has more than `enough` bytes.
    async fn artifact(
        &self,
        of: &DeviceId,
        digest: Digest,
        enough: usize,
    ) -> Result<Vec<u8>, MhsError>;
}

#[async_trait]
impl Upstream for Client {
    async fn call(&self, method: &str, params: Object) -> Result<RawJson, MhsError> {
        self.pass_on(method, params).await
    }

    async fn artifact(&self, of: &DeviceId, digest: Digest, _: usize) -> Result<Vec<u8>, MhsError> {
        Client::artifact(self, of, digest).await
    }
}

/// What is kept between one token's requests.
pub(crate) struct Memory {
    sessions: Sessions,
    leases: Leases,
    requests: Semaphore,
    stops: Semaphore,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            sessions: Sessions::default(),
            leases: Leases::default(),
            requests: Semaphore::new(MAX_OPEN_REQUESTS),
            stops: Semaphore::new(MAX_OPEN_STOPS),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Projection {
    pub upstream: Arc<dyn Upstream>,
    pub endpoint_id: EndpointId,
    pub memory: Arc<Memory>,
    pub options: Options,
    /// Set by a transport that tells for itself whether its one request was cancelled.
    pub cancelled: Option<CancellationToken>,
}

impl Projection {
    async fn call<T: DeserializeOwned>(&self, method: &str, params: Value) -> Result<T, MhsError> {
        let Value::Object(mut params) = params else {
            return Err(MhsError::new(Code::Internal, "params must be an object"));
        };
        params.retain(|_, value| !value.is_null());
        parse(&self.upstream.call(method, params).await?)
    }
}

/// Serves one host until `input` ends or `interrupted` returns. It then closes its sessions,
/// which ends their leases and takes their work to its safe state.
pub async fn serve(
    client: Client,
    options: Options,
    input: impl AsyncRead + Unpin + Send + 'static,
    output: impl AsyncWrite + Unpin + Send + 'static,
    interrupted: impl Future<Output = ()>,
) -> Result<(), MhsError> {
    #[derive(Deserialize)]
    struct Hello {
        endpoint_id: EndpointId,
    }
    let memory = Arc::<Memory>::default();
    let served = async {
        let Hello { endpoint_id } = client.call_as("mhs.hello", json!({})).await?;
        let projection = Projection {
            upstream: Arc::new(client.clone()),
            endpoint_id,
            memory: memory.clone(),
            options,
            cancelled: None,
        };
        let transport = AsyncRwTransport::new_server(input, output);
        let cause =
            match (projection.serve(transport.with_max_line_length(MAX_REQUEST_BYTES))).await {
                Ok(service) => service.waiting().await.err().map(|error| error.to_string()),
                Err(ServerInitializeError::ConnectionClosed(_)) => None,
                Err(error) => Some(error.to_string()),
            };
        cause.map_or(Ok(()), |cause| {
            let message = format!("MCP broke off: {}", json::abridge(&cause, 300));
            Err(MhsError::new(Code::TransportProtocol, message)
                .remedy("Start it from an MCP host."))
        })
    };
    let outcome = tokio::select! {
        outcome = served => outcome,
        () = interrupted => Ok(()),
    };
    client.close_sessions(memory.sessions.end()).await;
    outcome
}
