//! Every member copies the artifacts that the record names, and serves them when a bench cannot.

use std::sync::Arc;
use std::time::Duration;

use fabric_proto::bench::{ArtifactChunk, BenchCall};
use fabric_proto::reply::BenchReply;
use fabric_schemas::{DeviceId, Digest, MhsError};
use tokio::time::sleep;

use super::benches::Benches;
use super::copier::{Copied, Copier};
use super::transfers::Transfers;
use crate::cluster::Cluster;
use crate::store::{FileStore, Record, StoredFile};

const CHECK_EVERY: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(5);

pub struct Artifacts {
    cluster: Arc<Cluster>,
    transfers: Transfers,
    file_store: FileStore,
    copier: Copier,
}

impl Artifacts {
    pub fn new(
        cluster: &Arc<Cluster>,
        benches: &Benches,
        transfers: &Transfers,
        file_store: &FileStore,
    ) -> Self {
        Self {
            cluster: cluster.clone(),
            transfers: transfers.clone(),
            file_store: file_store.clone(),
            copier: Copier::new(cluster, benches, transfers, file_store),
        }
    }

    pub async fn keep_copying(self: Arc<Self>) {
        loop {
            let is_complete = self.copy_missing().await == Ok(true);
            sleep(if is_complete {
                CHECK_EVERY
            } else {
                AFTER_FAILURE
            })
            .await;
        }
    }

    /// One pass over those that this member lacks. False if some could not be had.
    pub async fn copy_missing(&self) -> Result<bool, MhsError> {
        let (cluster, mut after, mut is_complete) = (&self.cluster, None, true);
        while let Some((digest, device)) = cluster
            .with_record(move |record| record.next_wanted(after))
            .await?
        {
            after = Some(digest);
            is_complete &= self.copy(digest, &device).await?;
        }
        Ok(is_complete)
    }

    /// Whether this member has the artifact afterwards.
    async fn copy(&self, digest: Digest, device: &DeviceId) -> Result<bool, MhsError> {
        let call_at = |offset| BenchCall::Artifact {
            owner: None,
            device_id: device.clone(),
            digest,
            offset,
        };
        let (file, bench) = (StoredFile::Artifact(digest), device.bench());
        let is_here = self.copier.copy(file, bench.as_ref(), &call_at).await? == Copied::Held;
        if is_here {
            (self
                .cluster
                .with_record(move |record| record.note_copied(digest)))
            .await?;
        }
        Ok(is_here)
    }

    /// This member's own answer to a call for an artifact. None leaves the call to the bench.
    pub async fn serve_copy(&self, call: &BenchCall) -> Option<Result<BenchReply, MhsError>> {
        let BenchCall::Artifact {
            owner,
            device_id,
            digest,
            offset,
        } = call
        else {
            return None;
        };
        let copy = self.chunk_of_copy(owner.clone(), device_id.clone(), *digest, *offset);
        if let Some(chunk) = copy.await {
            return Some(Ok(chunk.into()));
        }
        // A retired bench never returns, so the caller must not be told to try again.
        let is_gone = !(self.cluster.state().benches).contains_key(&device_id.bench()?);
        is_gone.then(|| Err(fabric_facade::unknown_artifact(*digest)))
    }

    async fn chunk_of_copy(
        &self,
        owner: Option<String>,
        device: DeviceId,
        digest: Digest,
        offset: u64,
    ) -> Option<ArtifactChunk> {
        let of_device = device.clone();
        let named = move |record: &Record| record.artifact(owner.as_deref(), &of_device, digest);
        let media_type = self.cluster.with_record(named).await.ok()??;
        let file = StoredFile::Artifact(digest);
        let mut read = self.transfers.read_file(file, offset).await.ok()?;
        // The bench may be gone, so a damaged copy is replaced from any source while the caller waits.
        if read.is_none() && self.file_store.has_lost(file) {
            self.copy(digest, &device).await.ok()?;
            read = self.transfers.read_file(file, offset).await.ok()?;
        }
        let (size_bytes, bytes) = read?;
        Some(ArtifactChunk {
            media_type,
            size_bytes,
            data: bytes,
        })
    }
}
