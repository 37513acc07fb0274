//! What a request must pass before its route sees it: Host, Origin and token (CORE-180, CORE-181).

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use fabric_schemas::{Code, MhsError, Object, json};
use tokio::time::Instant;

use super::connections::Connection;
use super::refusal::Refusal;
use super::{Site, body};
use crate::admission::{Arrival, RequestSummary};
use fabric_facade::Endpoint;
use fabric_facade::offload::OUTSIDE_DISPATCH;
use fabric_facade::rpc::WAITED_HEADER;

const LOOPBACK_HOSTS: [&str; 3] = ["localhost", "127.0.0.1", "[::1]"];

/// The names under which the API may be reached. A web page cannot forge either header.
pub struct AllowedNames {
    pub scheme: &'static str,
    pub allowed_hosts: Vec<String>,
    pub allowed_origins: Vec<String>,
}

impl AllowedNames {
    fn check(
        &self,
        headers: &HeaderMap,
        local: SocketAddr,
        endpoint: &dyn Endpoint,
    ) -> Result<(), MhsError> {
        let forbidden = |name: &str, value: &str, setting: &str| {
            let message = format!("the {name} {:?} is not allowed", json::abridge(value, 100));
            let remedy = format!("Use the endpoint's own address, or add this one to `{setting}`.");
            Err(MhsError::new(Code::Forbidden, message).remedy(remedy))
        };
        let text = |name| {
            headers
                .get(name)
                .map(|value| value.to_str().unwrap_or_default())
        };
        let host = text(header::HOST).unwrap_or_default();
        if !self.admits_host(host, local.ip()) {
            return forbidden("Host", host, "allowed_hosts");
        }
        match text(header::ORIGIN) {
            Some(origin) if !self.admits_origin(origin, local.port(), endpoint) => {
                forbidden("Origin", origin, "allowed_origins")
            }
            _ => Ok(()),
        }
    }

    fn admits_host(&self, header: &str, local: IpAddr) -> bool {
        let Some(host) = host_of(header) else {
            return false;
        };
        LOOPBACK_HOSTS.contains(&host.as_str())
            || host.trim_matches(['[', ']']).parse() == Ok(local.to_canonical())
            || self
                .allowed_hosts
                .iter()
                .any(|allowed| host_of(allowed).as_ref() == Some(&host))
    }

    /// The console of any member may call this one, so that it can fail over.
    fn admits_origin(&self, origin: &str, port: u16, endpoint: &dyn Endpoint) -> bool {
        let own = LOOPBACK_HOSTS.map(|host| format!("{}://{host}:{port}", self.scheme));
        let members = endpoint.member_urls();
        let mut allowed = own.iter().chain(&self.allowed_origins).chain(&members);
        origin != "null"
            && allowed.any(|allowed| allowed.trim_end_matches('/').eq_ignore_ascii_case(origin))
    }
}

/// The host of `host[:port]`, in lower case.
pub fn host_of(text: &str) -> Option<String> {
    let authority: Authority = text.parse().ok()?;
    (!text.contains('@')).then(|| authority.host().to_ascii_lowercase())
}

/// Guards every route, and lets the pages of allowed origins read the answers.
pub async fn check_origin(
    State(site): State<Arc<Site>>,
    Extension(connection): Extension<Connection>,
    request: Request,
    next: Next,
) -> Response {
    let endpoint = &*site.dispatcher.endpoint;
    if let Err(error) = site
        .allowed
        .check(request.headers(), connection.local, endpoint)
    {
        return Refusal::from(error).into_response();
    }
    let origin = request.headers().get(header::ORIGIN).cloned();
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        let allowed = "authorization, content-type, last-event-id, mcp-protocol-version, \
                           mcp-session-id, mcp-method, mcp-name, traceparent, tracestate";
        (
            StatusCode::NO_CONTENT,
            [(header::ACCESS_CONTROL_ALLOW_HEADERS, allowed)],
        )
            .into_response()
    } else {
        next.run(request).await
    };
    let headers = response.headers_mut();
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(
        header::X_CONTENT_TYPE_OPTIONS,
        HeaderValue::from_static("nosniff"),
    );
    if connection.is_overflow() {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    if origin.is_some() {
        let exposed = HeaderValue::from_static("www-authenticate");
        headers.append(header::ACCESS_CONTROL_EXPOSE_HEADERS, exposed);
    }
    headers.extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    response
}

/// How long a relay has held the request. Claiming that can only get a command refused.
fn waited(headers: &HeaderMap) -> Duration {
    let claimed = headers.get(WAITED_HEADER).and_then(|it| it.to_str().ok());
    let ms: Option<u32> = claimed.and_then(|ms| ms.parse().ok());
    Duration::from_millis(ms.unwrap_or_default().into())
}

/// The sender of a request with a valid token.
pub struct Bearer {
    pub arrival: Arrival,
}

impl FromRequestParts<Arc<Site>> for Bearer {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, site: &Arc<Site>) -> Result<Self, Refusal> {
        Self::of(parts, site, false).await
    }
}

/// The sender of a message that may hold a stop, so the identity provider has not been asked.
pub struct MayStop(pub Bearer);

impl FromRequestParts<Arc<Site>> for MayStop {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, site: &Arc<Site>) -> Result<Self, Refusal> {
        Bearer::of(parts, site, true).await.map(Self)
    }
}

impl Bearer {
    async fn of(parts: &mut Parts, site: &Site, at_once: bool) -> Result<Self, Refusal> {
        let token = bearer_token(&parts.headers).or_else(|| subprotocol_token(&parts.headers));
        let token = token.ok_or_else(|| {
            MhsError::new(Code::Unauthenticated, "the request carries no bearer token")
        })?;
        let mut arrival = match at_once {
            true => (site.dispatcher.identify_at_once(token, Instant::now())).await?,
            false => site.dispatcher.identify(token, Instant::now()).await?,
        };
        let traceparent = parts.headers.get("traceparent");
        arrival.traceparent = traceparent.and_then(|it| Some(it.to_str().ok()?.to_owned()));
        arrival.first_seen -= waited(&parts.headers);
        if let Some(connection) = parts.extensions.get::<Connection>() {
            connection.count_for(&arrival.caller.principal, &site.dispatcher.admission);
            arrival.overflow = connection.is_overflow();
        }
        Ok(Self { arrival })
    }
}

/// Takes a request that is not JSON-RPC through admission, and records its refusal.
pub async fn admit(
    State(site): State<Arc<Site>>,
    bearer: Bearer,
    request: Request,
    next: Next,
) -> Response {
    let admission = &site.dispatcher.admission;
    let path = request.uri().path().to_owned();
    let summary = RequestSummary::of(&bearer.arrival, &path, &Object::new());
    let memory = &bearer.arrival.memory;
    let served = async {
        admission.count(&summary)?;
        let response = offload(request, next).await;
        // It has changed nothing, so it can still be refused if the room has gone meanwhile.
        memory.reserve(body::length(&response).unwrap_or(0))?;
        Ok::<_, Refusal>(body::track(response, memory.clone()))
    };
    let response = served.await.into_response();
    if let Some(error) = response.extensions().get::<MhsError>().cloned() {
        admission.record(&summary, &error).await;
    }
    response
}

/// For a route whose work may grow with the facility.
pub async fn offload(request: Request, next: Next) -> Response {
    OUTSIDE_DISPATCH.run(next.run(request)).await
}

/// A browser cannot give a WebSocket an `Authorization` header, so it offers `bearer.TOKEN` as a
/// subprotocol. That is never selected, and so never sent back.
fn subprotocol_token(headers: &HeaderMap) -> Option<&str> {
    let offered = headers.get(header::SEC_WEBSOCKET_PROTOCOL)?.to_str().ok()?;
    offered
        .split(',')
        .find_map(|it| it.trim().strip_prefix("bearer."))
}

pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers
        .get(header::AUTHORIZATION)?
        .to_str()
        .ok()?
        .split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
