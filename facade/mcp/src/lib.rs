//! The MCP projection (TPT-030 to TPT-048). It is a caller like any other: the endpoint decides.

mod advice;
mod alarms;
mod catalogue;
mod command;
mod describe;
mod fixed;
mod handler;
mod history;
mod host;
mod inquiries;
mod leases;
mod names;
mod operations;
mod outputs;
mod plans;
mod repeats;
mod replays;
mod reply;
mod resources;
mod results;
mod search;
mod sessions;
mod summary;
mod tables;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use async_trait::async_trait;
use fabric_schemas::{
    Code, CommandId, DeviceId, Digest, EndpointId, MhsError, Object, RawJson, json,
};
use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;
use rmcp::transport::async_rw::AsyncRwTransport;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

pub use self::fixed::STOP as STOP_TOOL;
pub use self::history::rounded_mean;
pub use self::host::Channel;
use self::leases::Leases;
use self::repeats::Answers;
use self::sessions::Sessions;
use fabric_facade::client::Client;
use fabric_facade::invalid_param;
use fabric_facade::limits::{MAX_DEADLINE_MS, MAX_REQUEST_BYTES};
use fabric_facade::methods::{Hello, MethodId};
use fabric_facade::{IntoRequest, Readable, decode_raw};

/// Hosts commonly give up on a tool after 30 or 60 s.
pub const DEFAULT_WAIT_MS: u64 = 20_000;
/// Of a list that no option has shaped, as JSON. A model reads it at every turn, and at four
/// characters to a token this stays under 8,000 however the host spaces it.
const DEFAULT_MAX_LIST_BYTES: usize = 28_000;
const MAX_PATTERNS: usize = 64;
/// Requests of one token under way, beside stops and cancels.
const MAX_OPEN_REQUESTS: usize = 64;
/// Calls that make a device safe, beside those.
const MAX_OPEN_STOPS: usize = 64;

/// What a host's configuration chooses. None of it changes what the token may do.
#[derive(Clone)]
pub struct Options {
    devices: Vec<String>,
    max_tools: usize,
    max_list_bytes: usize,
    wait_ms: u64,
}

impl Options {
    /// `devices` are patterns of `bench/device`; with none, every device's tools are listed if they fit.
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
        let max_list_bytes = match devices.is_empty() && max_tools.is_none() {
            true => DEFAULT_MAX_LIST_BYTES,
            false => usize::MAX,
        };
        Ok(Self {
            devices,
            max_tools: max_tools.unwrap_or(usize::MAX),
            max_list_bytes,
            wait_ms,
        })
    }
}

/// The endpoint, as one token reaches it.
#[async_trait]
pub trait Upstream: Send + Sync {
    async fn call(&self, method: MethodId, params: Object) -> Result<RawJson, MhsError>;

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
    async fn call(&self, method: MethodId, params: Object) -> Result<RawJson, MhsError> {
        self.pass_on(method.name(), params).await
    }

    async fn artifact(&self, of: &DeviceId, digest: Digest, _: usize) -> Result<Vec<u8>, MhsError> {
        Client::artifact(self, of, digest).await
    }
}

/// What the server can know of whether its host is still there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    /// On stdio it is there until the input ends, so its outputs hold until then.
    Connected,
    /// Over HTTP nothing says that it has gone, so its outputs hold for a stated time.
    Stateless,
}

/// What is kept between one token's requests.
pub struct HostState {
    presence: Presence,
    /// All of the host's sessions carry it, which makes them one owner to a bench.
    client: String,
    sessions: Sessions,
    leases: Leases,
    answers: Answers,
    requests: Semaphore,
    stops: Semaphore,
}

impl HostState {
    /// `identity` tells the host from others. It may be secret: only a digest of it is sent.
    pub fn new(presence: Presence, identity: &str) -> Self {
        Self {
            presence,
            client: format!("mcp:{}", command::chosen_id(&format!("host {identity}"))),
            sessions: Sessions::default(),
            leases: Leases::default(),
            answers: Answers::default(),
            requests: Semaphore::new(MAX_OPEN_REQUESTS),
            stops: Semaphore::new(MAX_OPEN_STOPS),
        }
    }
}

#[derive(Clone)]
pub struct Projection {
    pub upstream: Arc<dyn Upstream>,
    pub endpoint_id: EndpointId,
    pub memory: Arc<HostState>,
    pub options: Options,
    pub channel: Channel,
}

impl Projection {
    async fn call<R: Readable>(
        &self,
        request: impl IntoRequest<Result = R>,
    ) -> Result<R, MhsError> {
        let request = request.into_request();
        decode_raw(&self.upstream.call(request.method, request.params).await?)
    }
}

/// The host's input. `rmcp` goes on answering for a while after its end, and nobody may be listening.
struct Input<R> {
    reader: R,
    ended: CancellationToken,
}

impl<R: AsyncRead + Unpin> AsyncRead for Input<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<std::io::Result<()>> {
        let room = buffer.remaining();
        let read = ready!(Pin::new(&mut self.reader).poll_read(context, buffer));
        if room > 0 && buffer.remaining() == room {
            self.ended.cancel();
        }
        Poll::Ready(read)
    }
}

/// Serves one host until `input` ends or `interrupted` returns. It then abandons its sessions,
/// which ends their leases and takes their work and their outputs to the safe state.
pub async fn serve(
    client: Client,
    options: Options,
    input: impl AsyncRead + Unpin + Send + 'static,
    output: impl AsyncWrite + Unpin + Send + 'static,
    interrupted: impl Future<Output = ()>,
) -> Result<(), MhsError> {
    let identity = CommandId::generate().to_string();
    let memory = Arc::new(HostState::new(Presence::Connected, &identity));
    let channel = Channel::default();
    let served = async {
        let endpoint_id = client.send(Hello::default()).await?.endpoint_id;
        let projection = Projection {
            upstream: Arc::new(client.clone()),
            endpoint_id,
            memory: memory.clone(),
            options,
            channel: channel.clone(),
        };
        let input = Input {
            reader: input,
            ended: channel.closed.clone(),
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
    channel.closed.cancel();
    client.close_sessions(memory.sessions.end()).await;
    outcome
}
