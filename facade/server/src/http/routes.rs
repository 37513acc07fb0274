//! The routes that answer with one document.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, RawQuery, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use fabric_access::Standing;
use fabric_facade::sign_in::unconfirmed;
use fabric_schemas::{Code, DeviceId, EndpointId, MHS_VERSION, MhsError, Object};
use serde::Serialize;
use tokio::time::Instant;

use super::guard::{Bearer, MayStop};
use super::refusal::{Refusal, status_of};
use super::{EVENTS_PATH, MCP_PATH, RPC_PATH, Site, WS_PATH, body};
use crate::methods::{Call, schemas};
use fabric_facade::Role;
use fabric_facade::rpc::Reply;

pub async fn rpc(
    State(site): State<Arc<Site>>,
    MayStop(bearer): MayStop,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Refusal> {
    let media_type = headers
        .get(header::CONTENT_TYPE)
        .and_then(|value| value.to_str().ok());
    let essence = media_type
        .and_then(|text| text.split(';').next())
        .unwrap_or_default();
    if !essence.trim().eq_ignore_ascii_case("application/json") {
        let status = StatusCode::UNSUPPORTED_MEDIA_TYPE;
        let remedy = "Send `Content-Type: application/json`.";
        return Err(Refusal::invalid(
            status,
            "the body is not declared as JSON",
            remedy,
        ));
    }
    let Bearer { arrival } = bearer;
    let bytes = body::read(body, &arrival.memory).await?;
    // A token that was let in for the sake of a stop is refused like any other.
    let status = |error: &MhsError| match error.code {
        Code::Unauthenticated | Code::TokenExpired
            if arrival.caller.standing != Standing::Current =>
        {
            Some(StatusCode::UNAUTHORIZED)
        }
        _ => transport_status(error),
    };
    let response = match site.dispatcher.answer(&arrival, &bytes).await {
        None => StatusCode::NO_CONTENT.into_response(),
        Some(Reply::Single(response)) => match response.error().and_then(status) {
            Some(status) => Refusal::of(status, response).into_response(),
            None => Json(response).into_response(),
        },
        Some(batch) => Json(batch).into_response(),
    };
    Ok(body::track(response, arrival.memory))
}

/// A method's own error travels with status 200.
fn transport_status(error: &MhsError) -> Option<StatusCode> {
    use Code::{BatchTooLarge, ConnectionLimit, InvalidRequest, ParseError};
    matches!(
        error.code,
        ParseError | InvalidRequest | BatchTooLarge | ConnectionLimit
    )
    .then(|| status_of(error))
}

/// It needs no token, but lists devices only to one that may read them.
pub async fn descriptor(
    State(site): State<Arc<Site>>,
    bearer: Result<Bearer, Refusal>,
) -> Response {
    #[derive(Serialize)]
    struct Descriptor<'a> {
        mhs_version: &'static str,
        endpoint_id: &'a EndpointId,
        transports: Transports,
        auth: [&'static str; 1],
        devices: Vec<&'a DeviceId>,
        features: Vec<&'static str>,
    }
    #[derive(Serialize)]
    struct Transports {
        http: &'static str,
        sse: &'static str,
        ws: &'static str,
        #[serde(skip_serializing_if = "Option::is_none")]
        mcp: Option<&'static str>,
    }
    let (endpoint, caller) = (
        &site.dispatcher.endpoint,
        bearer.ok().map(|it| it.arrival.caller),
    );
    let directory = endpoint.devices();
    let readable = |id: &&DeviceId| caller.as_ref().is_some_and(|caller| caller.may_read(id));
    let descriptor = Descriptor {
        mhs_version: MHS_VERSION,
        endpoint_id: endpoint.endpoint_id(),
        transports: Transports {
            http: RPC_PATH,
            sse: EVENTS_PATH,
            ws: WS_PATH,
            mcp: site.hosts.is_some().then_some(MCP_PATH),
        },
        auth: ["bearer"],
        devices: directory.keys().filter(readable).collect(),
        features: site.dispatcher.features(),
    };
    Json(descriptor).into_response()
}

pub async fn schema(
    State(site): State<Arc<Site>>,
    bearer: Bearer,
    reference: Result<Path<String>, PathRejection>,
    query: Result<Query<Object>, QueryRejection>,
) -> Result<Response, Refusal> {
    let (Path(reference), Query(mut params)) = (reference?, query?);
    params.insert("ref".to_owned(), reference.into());
    let call = Call::new(&site.dispatcher, &bearer.arrival, params);
    let document = call
        .params()
        .and_then(|params| schemas::document(&call, &params));
    let document = document.map_err(|error| Refusal::new(StatusCode::NOT_FOUND, error))?;
    Ok((
        [(header::CONTENT_TYPE, schemas::MEDIA_TYPE)],
        Json(document),
    )
        .into_response())
}

pub async fn backup(
    State(site): State<Arc<Site>>,
    bearer: Bearer,
    RawQuery(query): RawQuery,
) -> Result<Response, Refusal> {
    let by = &bearer.arrival.caller.principal;
    if !by.is_operator() {
        let error = MhsError::new(Code::Forbidden, "only an operator may take a backup");
        return Err(error.reason("operator_required").into());
    }
    if bearer.arrival.caller.standing != Standing::Current {
        return Err(unconfirmed().into());
    }
    let with_summary = query.as_deref() == Some("summary=true");
    let parts = site.dispatcher.endpoint.backup(by, with_summary).await?;
    let headers = [(header::CONTENT_TYPE, "application/octet-stream")];
    Ok((headers, Body::from_stream(parts)).into_response())
}

pub async fn ready(State(site): State<Arc<Site>>) -> Result<&'static str, Refusal> {
    let dispatcher = &site.dispatcher;
    let readiness =
        (dispatcher.admission.check_open(Instant::now())).and(dispatcher.endpoint.readiness());
    readiness.map_err(|error| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, error))?;
    Ok("ready\n")
}

pub async fn console_page(State(site): State<Arc<Site>>) -> Result<Response, Refusal> {
    console(&site, fabric_console::PAGE).await
}

pub async fn console_file(
    State(site): State<Arc<Site>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Response, Refusal> {
    console(&site, &name?.0).await
}

/// A bench does not serve the console, because it lacks the cluster's methods.
async fn console(site: &Site, name: &str) -> Result<Response, Refusal> {
    let endpoint = &site.dispatcher.endpoint;
    let file = fabric_console::file(name, &endpoint.member_urls());
    match (endpoint.role(), file) {
        (Role::Member(_), Some(file)) => Ok(file),
        _ => Err(unknown_path().await),
    }
}

pub async fn wrong_method(method: Method) -> Refusal {
    let message = format!("this path does not take {method}");
    let remedy = "Use the method that the `Allow` header names.";
    Refusal::invalid(StatusCode::METHOD_NOT_ALLOWED, message, remedy)
}

pub async fn unknown_path() -> Refusal {
    let remedy = "POST JSON-RPC to /mhs/v1/rpc; /.well-known/mhs.json describes the endpoint.";
    Refusal::invalid(
        StatusCode::NOT_FOUND,
        "nothing is served at this path",
        remedy,
    )
}
