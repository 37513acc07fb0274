//! Large outputs, passed on from their bench a chunk at a time.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::header::{self, HeaderValue};
use axum::response::{IntoResponse, Response};
use fabric_access::Caller;
use fabric_facade::{Endpoint, ask_for, owner, unknown_device};
use fabric_proto::bench::{ArtifactChunk, BenchCall, Origin};
use fabric_schemas::{Code, DeviceId, Digest, MhsError};
use futures::{StreamExt, stream};
use serde::Deserialize;
use tokio::time::Instant;

use super::Site;
use super::guard::Bearer;
use super::refusal::Refusal;

const CHUNK_WAIT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub struct Params {
    device_id: DeviceId,
}

pub struct Download {
    endpoint: Arc<dyn Endpoint>,
    origin: Origin,
    /// Set for a caller that may have only the artifacts of its own commands.
    owner: Option<String>,
    device_id: DeviceId,
    digest: Digest,
    offset: u64,
}

impl Download {
    /// An artifact goes to whoever may read its receipt, which outlasts the device: the device's
    /// readers, and the principal whose command it was.
    pub fn new(
        endpoint: Arc<dyn Endpoint>,
        caller: Caller,
        device_id: DeviceId,
        digest: Digest,
    ) -> Result<Self, MhsError> {
        let owner = match caller.may_read(&device_id) {
            true => None,
            false if caller.may_use(&device_id) => Some(caller.principal.id.clone()),
            false => return Err(unknown_device(&device_id)),
        };
        Ok(Self {
            endpoint,
            origin: Origin::of(&caller, Instant::now()),
            owner,
            device_id,
            digest,
            offset: 0,
        })
    }

    /// The whole artifact, or more than `enough` bytes of it.
    pub async fn collect(mut self, enough: usize) -> Result<Vec<u8>, MhsError> {
        let mut whole = Vec::new();
        loop {
            let chunk = self.next().await?;
            whole.extend_from_slice(&chunk.data);
            if self.offset >= chunk.size_bytes || whole.len() > enough {
                return Ok(whole);
            }
        }
    }

    async fn next(&mut self) -> Result<ArtifactChunk, MhsError> {
        let question = BenchCall::Artifact {
            owner: self.owner.clone(),
            device_id: self.device_id.clone(),
            digest: self.digest,
            offset: self.offset,
        };
        let (bench, deadline) = (owner(&self.device_id)?, Instant::now() + CHUNK_WAIT);
        let chunk: ArtifactChunk = ask_for(
            &*self.endpoint,
            &bench,
            question,
            self.origin.clone(),
            deadline,
        )
        .await?;
        if chunk.data.is_empty() && self.offset < chunk.size_bytes {
            let message = format!("bench {bench} gave nothing at byte {}", self.offset);
            return Err(MhsError::new(Code::Internal, message));
        }
        self.offset += chunk.data.len() as u64;
        Ok(chunk)
    }
}

/// If the bench fails after the first chunk, the body ends short of its `Content-Length`.
pub async fn fetch(
    State(site): State<Arc<Site>>,
    bearer: Bearer,
    digest: Result<Path<Digest>, PathRejection>,
    query: Result<Query<Params>, QueryRejection>,
) -> Result<Response, Refusal> {
    let (Path(digest), Query(Params { device_id })) = (digest?, query?);
    let endpoint = site.dispatcher.endpoint.clone();
    let mut download = Download::new(endpoint, bearer.arrival.caller, device_id, digest)?;
    let chunk = download.next().await?;
    let size = chunk.size_bytes;
    let rest = stream::try_unfold(download, move |mut download| async move {
        if download.offset >= size {
            return Ok::<_, MhsError>(None);
        }
        Ok(Some((download.next().await?.data, download)))
    });
    let opaque = HeaderValue::from_static("application/octet-stream");
    let headers = [
        (
            header::CONTENT_TYPE,
            chunk.media_type.parse().unwrap_or(opaque),
        ),
        (header::CONTENT_LENGTH, size.into()),
        // An instrument's output is never run as a page of this origin.
        (
            header::CONTENT_DISPOSITION,
            HeaderValue::from_static("attachment"),
        ),
    ];
    Ok((
        headers,
        Body::from_stream(stream::iter([Ok(chunk.data)]).chain(rest)),
    )
        .into_response())
}
