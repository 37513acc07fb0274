//! The routes that lead to a token, and so need none: signing in, and what an MCP host must know
//! to do that by itself (RFC 9728).

use std::sync::Arc;

use axum::Json;
use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use fabric_facade::limits::SOCKET_TIMEOUT;
use fabric_facade::sign_in::{Progress, Provider, Step, no_provider};
use serde::Serialize;
use tokio::time::timeout;

use super::guard::bearer_token;
use super::refusal::Refusal;
use super::{MCP_PATH, Site};

pub const METADATA_PATH: &str = "/.well-known/oauth-protected-resource/mcp";
const MAX_STEP_BYTES: usize = 16 * 1024;

pub async fn provider(State(site): State<Arc<Site>>) -> Json<Option<Provider>> {
    Json(site.dispatcher.endpoint.provider())
}

pub async fn step(
    State(site): State<Arc<Site>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Progress>, Refusal> {
    let bytes = timeout(SOCKET_TIMEOUT, to_bytes(body, MAX_STEP_BYTES)).await;
    let bytes = bytes.ok().and_then(Result::ok).unwrap_or_default();
    // The parser's own message could quote a code.
    let step: Step = serde_json::from_slice(&bytes).map_err(|_| {
        let message = "the body is not a step of signing in, as JSON of at most 16 KiB";
        Refusal::invalid(StatusCode::BAD_REQUEST, message, "Use `labfabric login`.")
    })?;
    let endpoint = &site.dispatcher.endpoint;
    Ok(Json(endpoint.sign_in(step, bearer_token(&headers)).await?))
}

#[derive(Serialize)]
pub struct ResourceMetadata {
    resource: String,
    authorization_servers: [String; 1],
    scopes_supported: Vec<String>,
    bearer_methods_supported: [&'static str; 1],
    resource_name: String,
}

pub async fn metadata(
    State(site): State<Arc<Site>>,
    headers: HeaderMap,
) -> Result<Json<ResourceMetadata>, Refusal> {
    let provider =
        for_hosts(&site).ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, no_provider()))?;
    let origin = Challenge::of(&headers).origin(&site, &provider);
    Ok(Json(ResourceMetadata {
        resource: format!("{origin}{MCP_PATH}"),
        authorization_servers: [provider.issuer],
        scopes_supported: provider.mcp_scopes,
        bearer_methods_supported: ["header"],
        resource_name: site.dispatcher.endpoint.endpoint_id().to_string(),
    }))
}

fn for_hosts(site: &Site) -> Option<Provider> {
    (site.dispatcher.endpoint.provider()).filter(|it| !it.mcp_audiences.is_empty())
}

/// Tells a host that was refused for its token where to get one.
pub struct Challenge {
    /// The guard has checked it.
    host: String,
    had_token: bool,
}

impl Challenge {
    pub fn of(request: &HeaderMap) -> Self {
        let host = request.get(header::HOST).and_then(|it| it.to_str().ok());
        Self {
            host: host.unwrap_or_default().to_owned(),
            had_token: bearer_token(request).is_some(),
        }
    }

    pub fn add_to(&self, refusal: Refusal, site: &Site) -> Response {
        let mut response = refusal.into_response();
        if response.status() == StatusCode::UNAUTHORIZED
            && let Some(provider) = for_hosts(site)
        {
            let (origin, scope) = (self.origin(site, &provider), provider.mcp_scopes.join(" "));
            let mut text =
                format!("Bearer resource_metadata=\"{origin}{METADATA_PATH}\", scope=\"{scope}\"");
            if self.had_token {
                text.push_str(", error=\"invalid_token\"");
            }
            if let Ok(value) = HeaderValue::try_from(text) {
                (response.headers_mut()).insert(header::WWW_AUTHENTICATE, value);
            }
        }
        response
    }

    /// Behind a proxy that ends TLS, only an audience shows that hosts come by `https`.
    fn origin(&self, site: &Site, provider: &Provider) -> String {
        let secure = format!("https://{}", self.host);
        match provider
            .mcp_audiences
            .contains(&format!("{secure}{MCP_PATH}"))
        {
            true => secure,
            false => format!("{}://{}", site.allowed.scheme, self.host),
        }
    }
}
