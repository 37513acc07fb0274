//! Every member copies the artifacts that the record names, and serves them when a bench cannot.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fabric_proto::bench::{ArtifactChunk, BenchCall};
use fabric_proto::reply::BenchReply;
use fabric_schemas::{DeviceId, Digest, MhsError};
use futures::StreamExt;
use tokio::time::{Instant, sleep};

use super::benches::Benches;
use super::transfers::{CHUNK_WITHIN, Chunks, Transfers, chunks};
use crate::cluster::Cluster;
use crate::store::{ArtifactDraft, FileStore, Record, StoredFile};

const CHECK_EVERY: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(5);

pub struct Artifacts {
    cluster: Arc<Cluster>,
    benches: Benches,
    transfers: Transfers,
    file_store: FileStore,
    /// Held by whoever is copying.
    copying: tokio::sync::Mutex<()>,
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
            benches: benches.clone(),
            transfers: transfers.clone(),
            file_store: file_store.clone(),
            copying: tokio::sync::Mutex::default(),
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
        let _one_writer = self.copying.lock().await;
        let is_here =
            self.file_store.has(StoredFile::Artifact(digest)) || self.fetch(digest, device).await?;
        if is_here {
            (self
                .cluster
                .with_record(move |record| record.note_copied(digest)))
            .await?;
        }
        Ok(is_here)
    }

    /// From its bench, or else from another member. False if none has a sound copy.
    async fn fetch(&self, digest: Digest, device: &DeviceId) -> Result<bool, MhsError> {
        let from_bench = chunks(move |offset| self.chunk_from_bench(digest, device, offset));
        if self.receive(digest, from_bench).await? {
            return Ok(true);
        }
        let others = self.cluster.peers.linked().borrow().clone();
        for other in &others {
            let from_member = (self.transfers).chunks_from(other, StoredFile::Artifact(digest));
            if self.receive(digest, from_member).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Writes each chunk as it comes. False if they do not all come, or are not the artifact.
    async fn receive(&self, digest: Digest, mut chunks: Chunks<'_>) -> Result<bool, MhsError> {
        let (cluster, file_store) = (&self.cluster, self.file_store.clone());
        let begun = cluster.with_record(move |_| ArtifactDraft::begin(file_store, digest));
        let mut draft = begun.await?;
        while let Some(chunk) = chunks.next().await {
            let Ok(chunk) = chunk else {
                return Ok(false);
            };
            draft = cluster.with_record(move |_| draft.add(&chunk)).await?;
        }
        cluster.with_record(move |_| draft.finish()).await
    }

    async fn chunk_from_bench(
        &self,
        digest: Digest,
        device: &DeviceId,
        offset: u64,
    ) -> Result<(u64, Bytes), MhsError> {
        let bench = device
            .bench()
            .ok_or_else(|| fabric_facade::unknown_device(device))?;
        let call = BenchCall::Artifact {
            owner: None,
            device_id: device.clone(),
            digest,
            offset,
        };
        let answer = self
            .benches
            .call(&bench, &call, Instant::now() + CHUNK_WITHIN)
            .await?;
        let chunk = ArtifactChunk::try_from(answer)?;
        Ok((chunk.size_bytes, chunk.data))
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
