//! Archive files, artifacts and history, as members list them and copy them from each other.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fabric_proto::bench::ARTIFACT_CHUNK_BYTES;
use fabric_schemas::{Code, MhsError, Name};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::cluster::Cluster;
use crate::peer::{self, Chunk, Request};
use crate::store::{FileChecks, FileStore, ListedFile, Record, StoredFile};

pub const CHUNK_WITHIN: Duration = Duration::from_secs(10);
const LIST_WITHIN: Duration = Duration::from_secs(10);
/// About 1 MiB.
const FILES_ON_A_PAGE: usize = 20_000;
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

    pub async fn own_archives(&self) -> Result<BTreeSet<StoredFile>, MhsError> {
        let file_store = self.file_store.clone();
        let list = move |_: &Record| Ok(file_store.archives()?.collect::<Result<_, _>>()?);
        self.cluster.with_record(list).await
    }

    pub async fn archives_of(&self, other: &Name) -> Result<BTreeSet<StoredFile>, MhsError> {
        peer::ask(&self.cluster.peers, other, &Request::Archives, LIST_WITHIN).await
    }

    /// A page of the files that belong to the record and are here.
    pub async fn own_files(
        &self,
        after: Option<StoredFile>,
    ) -> Result<BTreeSet<StoredFile>, MhsError> {
        let file_store = self.file_store.clone();
        let list = move |record: &Record| {
            let mut files: BTreeSet<_> = file_store.archives()?.collect::<Result<_, _>>()?;
            files.extend(record.history_files()?.iter().map(ListedFile::stored));
            files.extend(
                record
                    .named_artifacts()?
                    .into_iter()
                    .map(StoredFile::Artifact),
            );
            let held = (files.into_iter()).filter(|it| Some(*it) > after && file_store.has(*it));
            Ok(held.take(FILES_ON_A_PAGE).collect())
        };
        self.cluster.with_record(list).await
    }

    pub async fn files_of(&self, member: &Name) -> Result<BTreeSet<StoredFile>, MhsError> {
        let mut files = BTreeSet::new();
        loop {
            let after = files.last().copied();
            let mut page = if *member == self.cluster.name {
                self.own_files(after).await?
            } else {
                let request = Request::Files { after };
                peer::ask(&self.cluster.peers, member, &request, LIST_WITHIN).await?
            };
            let is_last = page.len() < FILES_ON_A_PAGE || page.last() <= after.as_ref();
            files.append(&mut page);
            if is_last {
                return Ok(files);
            }
        }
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
