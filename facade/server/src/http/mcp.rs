//! MCP over streamable HTTP. Each request stands alone, so a host may send it to any member.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use axum::Extension;
use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::Response;
use fabric_access::Standing;
use fabric_access::session::MAX_TTL_S;
use fabric_schemas::secrets::token_hash;
use fabric_schemas::{Code, CommandId, DeviceId, Digest, MhsError, Object, RawJson};
use parking_lot::Mutex;
use rmcp::model::ProtocolVersion;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::artifacts::Download;
use super::connections::Connection;
use super::guard::{Bearer, MayStop};
use super::refusal::Refusal;
use super::{MCP_PATH, Site, body, sign_in};
use crate::admission::{Arrival, RequestSummary, parsed_size};
use fabric_facade::methods::MethodId;
use fabric_facade::rpc::{Reply, crashed};
use fabric_facade::sign_in::AS_AGENT;
use fabric_mcp::{
    Channel, DEFAULT_WAIT_MS, HostState, Options, Presence, Projection, STOP_TOOL, Upstream,
};

const SESSION_HEADER: &str = "mcp-session-id";
const VERSION_HEADER: &str = "mcp-protocol-version";
/// As many as a facility has tokens. The one that has been quiet longest makes way.
const MAX_HOSTS: usize = 4096;
/// By then each of its sessions has expired.
const FORGET_AFTER: Duration = Duration::from_secs(MAX_TTL_S);
/// Of one token: cancels that are kept in case they have overtaken their request.
const MAX_EARLY_CANCELS: usize = 64;

/// What is kept for each token, by its hash.
#[derive(Default)]
pub struct Hosts(Mutex<HashMap<Digest, HostEntry>>);

struct HostEntry {
    memory: Arc<HostState>,
    latest: Instant,
    /// By the digest of a request's MCP session and id.
    open: HashMap<Digest, Weak<CancellationToken>>,
    cancelled_early: VecDeque<Digest>,
}

impl Hosts {
    fn with_entry<T>(&self, token: &str, step: impl FnOnce(&mut HostEntry) -> T) -> T {
        let (mut hosts, key, now) = (self.0.lock(), token_hash(token), Instant::now());
        if !hosts.contains_key(&key) {
            hosts.retain(|_, it| now - it.latest < FORGET_AFTER);
            let quietest = hosts
                .iter()
                .min_by_key(|(_, it)| it.latest)
                .map(|(key, _)| *key);
            if let Some(quietest) = quietest.filter(|_| hosts.len() >= MAX_HOSTS) {
                hosts.remove(&quietest);
            }
        }
        let entry = hosts.entry(key).or_insert_with(|| HostEntry {
            memory: Arc::new(HostState::new(Presence::Stateless, token)),
            latest: now,
            open: HashMap::new(),
            cancelled_early: VecDeque::new(),
        });
        entry.latest = now;
        step(entry)
    }
}

impl HostEntry {
    /// Before MCP 2026-07-28 a host cancels with a notification, and hanging up means nothing.
    fn follow(&mut self, message: &Value, channel: &Channel) -> Arc<CancellationToken> {
        let cancelled = Arc::new(CancellationToken::new());
        self.open.retain(|_, request| request.strong_count() > 0);
        if message["method"] == "tools/call" {
            let key = channel.request(&message["id"]);
            if self.cancelled_early.contains(&key) {
                cancelled.cancel();
            }
            self.open.insert(key, Arc::downgrade(&cancelled));
        } else if let Some(key) = cancelled_by(message, channel) {
            match self.open.get(&key).and_then(Weak::upgrade) {
                Some(request) => request.cancel(),
                None => self
                    .cancelled_early
                    .extend(channel.mcp_session.as_ref().map(|_| key)),
            }
            if self.cancelled_early.len() > MAX_EARLY_CANCELS {
                self.cancelled_early.pop_front();
            }
        }
        cancelled
    }
}

fn cancelled_by(message: &Value, channel: &Channel) -> Option<Digest> {
    (message["method"] == "notifications/cancelled")
        .then(|| channel.request(&message["params"]["requestId"]))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Params {
    devices: Option<String>,
    max_tools: Option<usize>,
    wait_ms: Option<u64>,
}

pub async fn serve(
    State(site): State<Arc<Site>>,
    Extension(connection): Extension<Connection>,
    bearer: Result<MayStop, Refusal>,
    query: Result<Query<Params>, QueryRejection>,
    request: Request,
) -> Response {
    let challenge = sign_in::Challenge::of(request.headers());
    let answered = match bearer {
        Ok(MayStop(Bearer { arrival })) => {
            answer(site.clone(), connection, arrival, query, request).await
        }
        Err(refusal) => Err(refusal),
    };
    answered.unwrap_or_else(|refusal| challenge.add_to(refusal, &site))
}

async fn answer(
    site: Arc<Site>,
    connection: Connection,
    mut arrival: Arrival,
    query: Result<Query<Params>, QueryRejection>,
    request: Request,
) -> Result<Response, Refusal> {
    let hosts = site.hosts.as_ref().ok_or_else(|| {
        let message = "only a control member serves MCP";
        Refusal::invalid(StatusCode::NOT_FOUND, message, "Use a member's address.")
    })?;
    let (Query(params), (head, body)) = (query?, request.into_parts());
    let devices = params.devices.iter().flat_map(|list| list.split(','));
    let wait_ms = params.wait_ms.unwrap_or(DEFAULT_WAIT_MS);
    let options = Options::new(
        devices.map(str::to_owned).collect(),
        params.max_tools,
        wait_ms,
    )?;
    let body = body::read(body, &arrival.memory).await?;
    arrival.memory.reserve(parsed_size(&body))?;
    let answer_memory = arrival.memory.another();
    // `rmcp` answers a body that is not JSON.
    let message: Value = serde_json::from_slice(&body).unwrap_or_default();
    // Whoever speaks MCP with a person's own token is that person's agent.
    if arrival.caller.principal.is_person() && arrival.caller.principal.person.is_some() {
        arrival.token.push_str(AS_AGENT);
        let lent = site.dispatcher.identify_at_once(&arrival.token, arrival.at);
        arrival.caller = lent.await?.caller;
    }
    let is_stop = message["method"] == "tools/call" && message["params"]["name"] == STOP_TOOL;
    if arrival.caller.standing != Standing::Current && !is_stop {
        let confirmed = site.dispatcher.identify(&arrival.token, arrival.at).await?;
        (arrival.caller, arrival.authority) = (confirmed.caller, confirmed.authority);
    }
    // A host that signed in stays the same host when it gets a new access token.
    let principal = &arrival.caller.principal;
    let identity = match principal.acts_for().is_some() && !arrival.token.ends_with(AS_AGENT) {
        true => &principal.id,
        false => &arrival.token,
    };
    let mcp_session = head
        .headers
        .get(SESSION_HEADER)
        .and_then(|it| it.to_str().ok());
    let mut channel = Channel {
        cancelled: None,
        closed: connection.hung_up.clone(),
        mcp_session: mcp_session.map(str::to_owned),
    };
    let (memory, notified) = hosts.with_entry(identity, |entry| {
        (entry.memory.clone(), entry.follow(&message, &channel))
    });
    channel.cancelled = Some(match cancels_by_hanging_up(&head.headers) {
        true => connection.hung_up,
        false => CancellationToken::clone(&notified),
    });
    let projection = Projection {
        endpoint_id: site.dispatcher.endpoint.endpoint_id().clone(),
        upstream: Arc::new(InProcess {
            site,
            arrival,
            _request: notified,
        }),
        memory,
        options,
        channel,
    };
    if let Some(request) = cancelled_by(&message, &projection.channel) {
        projection.request_cancelled(request).await;
    }
    // The guard has checked `Host` and `Origin`, as for every route.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .disable_allowed_hosts();
    let no_sessions = Arc::new(NeverSessionManager::default());
    let service = StreamableHttpService::new(move || Ok(projection.clone()), no_sessions, config);
    let mut response = service
        .handle(Request::from_parts(head, Body::from(body)))
        .await;
    if message["method"] == "initialize"
        && let Ok(id) = HeaderValue::try_from(CommandId::generate().to_string())
    {
        response.headers_mut().insert(SESSION_HEADER, id);
    }
    let answer_memory = Arc::new(answer_memory);
    Ok(body::track(response.map(Body::new), answer_memory))
}

fn cancels_by_hanging_up(headers: &HeaderMap) -> bool {
    let version = headers.get(VERSION_HEADER).and_then(|it| it.to_str().ok());
    version.is_some_and(|it| it >= ProtocolVersion::V_2026_07_28.as_str())
}

/// The dispatch that `/mhs/v1/rpc` has, with the request's token.
struct InProcess {
    site: Arc<Site>,
    arrival: Arrival,
    /// Keeps the request known to `HostEntry` for as long as it is served.
    _request: Arc<CancellationToken>,
}

impl InProcess {
    /// Each call meets the token and grants of its own moment.
    async fn identify(&self) -> Result<Arrival, MhsError> {
        let (dispatcher, request) = (&self.site.dispatcher, &self.arrival);
        Ok(Arrival {
            overflow: request.overflow,
            traceparent: request.traceparent.clone(),
            ..dispatcher.identify_again(request, Instant::now()).await?
        })
    }
}

#[async_trait]
impl Upstream for InProcess {
    async fn call(&self, method: MethodId, params: Object) -> Result<RawJson, MhsError> {
        let (arrival, site) = (self.identify().await?, self.site.clone());
        let request = fabric_facade::client::request(method.name(), params.into());
        // Its own task, because a call must run to its end even if nobody waits for it.
        let answered =
            tokio::spawn(async move { site.dispatcher.answer(&arrival, &request).await });
        match answered.await.map_err(crashed)? {
            Some(Reply::Single(response)) => response.into_outcome(),
            _ => Err(MhsError::new(Code::Internal, "a call got no answer")),
        }
    }

    async fn artifact(
        &self,
        of: &DeviceId,
        digest: Digest,
        enough: usize,
    ) -> Result<Vec<u8>, MhsError> {
        let (dispatcher, arrival) = (&self.site.dispatcher, self.identify().await?);
        (dispatcher.admission).count(&RequestSummary::of(&arrival, MCP_PATH, &Object::new()))?;
        arrival.memory.reserve(enough)?;
        Download::new(
            dispatcher.endpoint.clone(),
            arrival.caller,
            of.clone(),
            digest,
        )?
        .collect(enough)
        .await
    }
}
