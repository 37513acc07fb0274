//! Archive files, artifacts and history, as members list them and copy them from each other.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fabric_proto::bench::ARTIFACT_CHUNK_BYTES;
use fabric_schemas::{Code, MhsError, Name};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::cluster::Cluster;
use crate::peer::{self, Chunk, Holdings, Request};
use crate::store::{FileChecks, FileStore, Record, StoredFile};

pub const CHUNK_WITHIN: Duration = Duration::from_secs(10);
const LIST_WITHIN: Duration = Duration::from_secs(10);
/// No file of these kinds is larger.
const MAX_FILE_BYTES: u64 = 64 * 1024 * 1024;

pub type Chunks<'a> = BoxStream<'a, Result<Bytes, MhsError>>;

/// A file's chunks, each asked for once the last has been taken. Each comes with the file's size.
pub fn chunks<'a, F>(chunk_at: impl Fn(u64) -> F + Send + 'a) -> Chunks<'a>
where
    F: Future<Output = Result<(u64, Bytes), MhsError>> + Send + 'a,
{
    let next = move |offset: Option<u64>| {
        let asked = offset.map(|offset| (offset, chunk_at(offset)));
        async move {
            let Some((offset, asked)) = asked else {
                return Ok(None);
            };
            let (size, chunk) = asked.await?;
            let rest = Some(offset + chunk.len() as u64).filter(|end| *end < size);
            if rest.is_some() && (chunk.is_empty() || size > MAX_FILE_BYTES) {
                let message = "the file is cut short, or too large";
                return Err(MhsError::new(Code::TransportProtocol, message));
            }
            Ok(Some((chunk, rest)))
        }
    };
    stream::try_unfold(Some(0), next).boxed()
}

#[derive(Clone)]
pub struct Transfers {
    cluster: Arc<Cluster>,
    file_store: FileStore,
    checks: FileChecks,
}

impl Transfers {
    pub fn new(cluster: &Arc<Cluster>, file_store: &FileStore, checks: &FileChecks) -> Self {
        Self {
            cluster: cluster.clone(),
            file_store: file_store.clone(),
            checks: checks.clone(),
        }
    }

    pub async fn holdings_of(&self, member: &Name) -> Result<Holdings, MhsError> {
        if *member != self.cluster.name {
            return peer::ask(&self.cluster.peers, member, &Request::Holdings, LIST_WITHIN).await;
        }
        let file_store = self.file_store.clone();
        let list = move |record: &Record| {
            let history = record.history_files()?.into_iter();
            Ok(Holdings {
                archives: file_store.archives()?.collect::<Result<_, _>>()?,
                artifacts_wanted: record.count_wanted()?,
                history_files: history.filter(|it| file_store.has(it.stored())).count() as u64,
            })
        };
        self.cluster.with_record(list).await
    }

    pub async fn download(&self, from: &Name, file: StoredFile) -> Result<Vec<u8>, MhsError> {
        self.chunks_from(from, file)
            .map_ok(Vec::from)
            .try_concat()
            .await
    }

    pub fn chunks_from<'a>(&'a self, from: &'a Name, file: StoredFile) -> Chunks<'a> {
        let chunk_at = move |offset| async move {
            let request = Request::Read(file, offset);
            let chunk: Option<Chunk> =
                peer::ask(&self.cluster.peers, from, &request, CHUNK_WITHIN).await?;
            chunk.map(|it| (it.size, it.data)).ok_or_else(|| {
                MhsError::new(Code::EvidenceUnknown, format!("{from} lacks {file:?}"))
            })
        };
        chunks(chunk_at)
    }

    pub async fn read_file(
        &self,
        file: StoredFile,
        offset: u64,
    ) -> Result<Option<(u64, Bytes)>, MhsError> {
        let (file_store, checks) = (self.file_store.clone(), self.checks.clone());
        let most = ARTIFACT_CHUNK_BYTES as u64;
        let chunk = self.cluster.with_record(move |_| match file {
            StoredFile::Artifact(digest) => checks.read_artifact(digest, offset, most),
            // Only other members read these, and they verify the whole file.
            StoredFile::Archive { .. } | StoredFile::History { .. } => {
                file_store.read(file, offset, most)
            }
        });
        Ok(chunk.await?.map(|(size, bytes)| (size, bytes.into())))
    }
}
