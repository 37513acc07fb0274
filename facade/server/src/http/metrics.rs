//! What Prometheus scrapes. A bench opens no port to the network, so a member passes its metrics on.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use fabric_proto::bench::{BenchCall, Origin};
use fabric_schemas::{Code, MhsError, Name};
use fabric_telemetry::metrics::{MEDIA_TYPE, scrape};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Site;
use super::guard::Bearer;
use super::refusal::Refusal;
use fabric_facade::ask_for;
use fabric_facade::rpc::crashed;

/// Within Prometheus's default of 10 s for a scrape.
const BENCH_WITHIN: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Params {
    bench: Option<Name>,
}

pub async fn text(
    State(site): State<Arc<Site>>,
    bearer: Bearer,
    query: Result<Query<Params>, QueryRejection>,
) -> Result<Response, Refusal> {
    admit(&site, &bearer)?;
    let text: String = match query?.0.bench {
        Some(bench) => {
            let (endpoint, deadline) = (&*site.dispatcher.endpoint, Instant::now() + BENCH_WITHIN);
            let origin = Origin::of(&bearer.arrival.caller, bearer.arrival.at);
            ask_for(endpoint, &bench, BenchCall::Metrics, origin, deadline).await?
        }
        None => (tokio::task::spawn_blocking(scrape).await).map_err(crashed)??,
    };
    Ok(([(header::CONTENT_TYPE, MEDIA_TYPE)], text).into_response())
}

/// One target for each bench, in the form of Prometheus's HTTP service discovery.
pub async fn targets(
    State(site): State<Arc<Site>>,
    bearer: Bearer,
    headers: HeaderMap,
) -> Result<Json<Vec<Value>>, Refusal> {
    admit(&site, &bearer)?;
    // A target is the address that this caller used. A proxy puts a name of its own in `Host`.
    let host = (headers.get("x-forwarded-host")).or(headers.get(header::HOST));
    let host = host.and_then(|it| it.to_str().ok()?.split(',').next());
    let status = site
        .dispatcher
        .endpoint
        .status(&bearer.arrival.caller)
        .await;
    let target = |bench| {
        let labels = json!({"__param_bench": bench, "instance": bench});
        json!({"targets": [host], "labels": labels})
    };
    Ok(Json(
        status.benches.iter().map(|it| target(&it.name)).collect(),
    ))
}

/// Metrics name devices and show readings.
fn admit(site: &Site, bearer: &Bearer) -> Result<(), MhsError> {
    let (caller, devices) = (&bearer.arrival.caller, site.dispatcher.endpoint.devices());
    if devices.keys().all(|id| caller.may_read(id)) {
        return Ok(());
    }
    let message = "metrics are for a principal that may read every device";
    Err(MhsError::new(Code::Forbidden, message).remedy("Use a viewer's token."))
}
