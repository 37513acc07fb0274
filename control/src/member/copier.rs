//! Gets this member a sound copy of an artifact or a file of history: from its bench, or else from
//! another member.

use std::sync::Arc;

use fabric_proto::bench::{ArtifactChunk, BenchCall};
use fabric_schemas::{Code, MhsError, Name};
use futures::StreamExt;
use tokio::time::Instant;

use super::benches::Benches;
use super::transfers::{CHUNK_WITHIN, Chunks, Transfers, chunks};
use crate::cluster::Cluster;
use crate::store::{FileDraft, FileStore, StoredFile};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Copied {
    Held,
    /// Somebody who may have it cannot be asked now.
    Unreachable,
    /// Its bench and every member have said that they have no sound copy.
    Lost,
}

/// It copies one file at a time, because a folder has one draft. So each kind of file has its own.
pub struct Copier {
    cluster: Arc<Cluster>,
    benches: Benches,
    transfers: Transfers,
    file_store: FileStore,
    copying: tokio::sync::Mutex<()>,
}

impl Copier {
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

    /// `call_at` gives the call that asks `bench` for the file's bytes from an offset.
    pub async fn copy(
        &self,
        file: StoredFile,
        bench: Option<&Name>,
        call_at: &(dyn Fn(u64) -> BenchCall + Sync),
    ) -> Result<Copied, MhsError> {
        let _one_writer = self.copying.lock().await;
        if self.file_store.has(file) {
            return Ok(Copied::Held);
        }
        let (state, mut sources) = (self.cluster.state(), Vec::new());
        if let Some(bench) = bench.filter(|it| state.benches.contains_key(*it)) {
            sources.push(chunks(move |offset| async move {
                let (call, deadline) = (call_at(offset), Instant::now() + CHUNK_WITHIN);
                let answer = self.benches.call(bench, &call, deadline).await?;
                let chunk = ArtifactChunk::try_from(answer)?;
                Ok((chunk.size_bytes, chunk.data))
            }));
        }
        let mut outcome = Copied::Lost;
        for other in state.roster.members.keys() {
            if !self.cluster.is_online(other) {
                outcome = Copied::Unreachable;
            } else if *other != self.cluster.name {
                sources.push(self.transfers.chunks_from(other, file));
            }
        }
        for source in sources {
            match self.receive(file, source).await? {
                Copied::Held => return Ok(Copied::Held),
                Copied::Unreachable => outcome = Copied::Unreachable,
                Copied::Lost => {}
            }
        }
        Ok(outcome)
    }

    /// Writes each chunk as it comes. `Lost` means that this one source has no sound copy.
    async fn receive(&self, file: StoredFile, mut chunks: Chunks<'_>) -> Result<Copied, MhsError> {
        let mut draft = FileDraft::new(self.file_store.clone(), file);
        while let Some(chunk) = chunks.next().await {
            draft = match chunk {
                Ok(bytes) => self.cluster.with_record(move |_| draft.add(&bytes)).await?,
                Err(error) if error.code == Code::EvidenceUnknown => return Ok(Copied::Lost),
                Err(_) => return Ok(Copied::Unreachable),
            };
        }
        let is_sound = self.cluster.with_record(move |_| draft.finish()).await?;
        Ok(if is_sound { Copied::Held } else { Copied::Lost })
    }
}
