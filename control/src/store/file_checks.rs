//! Reads archive files, artifacts and history only as far as they are sound. One that is damaged or missing
//! is set aside, which raises an alarm and has it copied again.

use std::collections::VecDeque;
use std::sync::Arc;

use fabric_history::Table;
use fabric_schemas::history::Selection;
use fabric_schemas::{Digest, Digester};
use parking_lot::Mutex;

use super::{FileStore, ListedFile, Record, StoreError, StoredFile};

const BLOCK_BYTES: u64 = 64 * 1024;
/// How much of an artifact is in memory while it is verified.
const PART_BYTES: u64 = 8 * BLOCK_BYTES;
const MAX_VERIFIED: usize = 256;

/// An artifact that matched its digest. Its blocks' checksums spare each chunk a read of the whole.
struct Verified {
    digest: Digest,
    size: u64,
    blocks: Vec<u32>,
}

fn checksums(bytes: &[u8]) -> Vec<u32> {
    bytes
        .chunks(BLOCK_BYTES as usize)
        .map(crc32fast::hash)
        .collect()
}

/// All of its methods block.
#[derive(Clone)]
pub struct FileChecks {
    record: Record,
    file_store: FileStore,
    ca_pem: Arc<str>,
    /// Oldest first.
    verified: Arc<Mutex<VecDeque<Arc<Verified>>>>,
}

impl FileChecks {
    pub fn new(record: &Record, file_store: &FileStore, ca_pem: &str) -> Self {
        Self {
            record: record.clone(),
            file_store: file_store.clone(),
            ca_pem: ca_pem.into(),
            verified: Arc::default(),
        }
    }

    /// None if this member has no sound copy.
    pub fn read_whole(&self, file: StoredFile) -> Result<Option<Vec<u8>>, StoreError> {
        self.if_sound(file, || {
            let read = self.file_store.read(file, 0, u64::MAX)?;
            Ok(
                read.map(|(_, bytes)| match file.check(&bytes, &self.ca_pem) {
                    Ok(()) => Ok(bytes),
                    Err(fault) => Err(fault.message.clone()),
                }),
            )
        })
    }

    /// One field of a file of history. None if this member has no sound copy.
    pub fn read_history(
        &self,
        listed: &ListedFile,
        selection: &Selection,
    ) -> Result<Option<Table>, StoreError> {
        let opened = self.file_store.open_file(listed.stored()).ok();
        let read = opened.map(|it| fabric_history::file::read(&it, &listed.file, selection));
        if let Some(Ok(table)) = read {
            return Ok(Some(table));
        }
        // Only the whole file's digest tells damage from a passing fault.
        let Some(bytes) = self.read_whole(listed.stored())? else {
            return Ok(None);
        };
        let read = fabric_history::file::read(&bytes::Bytes::from(bytes), &listed.file, selection);
        read.map(Some).map_err(StoreError::of_decoder)
    }

    /// Reads all of an artifact, a part at a time. Returns its size, or None if it has no sound copy.
    pub fn check_artifact(&self, digest: Digest) -> Result<Option<u64>, StoreError> {
        Ok(self.verify(digest)?.map(|it| it.size))
    }

    fn verify(&self, digest: Digest) -> Result<Option<Verified>, StoreError> {
        let file = StoredFile::Artifact(digest);
        self.if_sound(file, || {
            let (mut read, mut blocks, mut size) = (Digester::default(), Vec::new(), 0);
            loop {
                let Some((_, part)) = self.file_store.read(file, size, PART_BYTES)? else {
                    return Ok(None);
                };
                read.add(&part);
                blocks.extend(checksums(&part));
                size += part.len() as u64;
                if (part.len() as u64) < PART_BYTES {
                    break;
                }
            }
            let verified = Verified {
                digest,
                size,
                blocks,
            };
            let is_sound = read.finish() == digest;
            Ok(Some(
                is_sound
                    .then_some(verified)
                    .ok_or_else(|| "it does not match its digest".to_owned()),
            ))
        })
    }

    /// `read` gives None if the file is not there, and otherwise its result or what is wrong with it.
    fn if_sound<T>(
        &self,
        file: StoredFile,
        read: impl FnOnce() -> Result<Option<Result<T, String>>, StoreError>,
    ) -> Result<Option<T>, StoreError> {
        // This comes first, because a file is written before the record notes that it is here.
        let should_be_here = self.record.holds(file)?;
        let problem = match read() {
            Ok(Some(Ok(sound))) => return Ok(Some(sound)),
            Ok(Some(Err(problem))) => problem,
            Ok(None) if should_be_here => "it is missing".to_owned(),
            Ok(None) => return Ok(None),
            Err(StoreError::Io(error)) if fabric_storage::is_bad_sector(&error) => {
                error.to_string()
            }
            Err(error) => return Err(error),
        };
        self.file_store.set_aside(file, problem)?;
        self.record.note_lost(file).map(|()| None)
    }

    /// An artifact's size, and up to `most` bytes from `offset`. None if it has no sound copy.
    pub fn read_artifact(
        &self,
        digest: Digest,
        offset: u64,
        most: u64,
    ) -> Result<Option<(u64, Vec<u8>)>, StoreError> {
        let known = self
            .verified
            .lock()
            .iter()
            .find(|it| it.digest == digest)
            .cloned();
        if let Some(known) = &known
            && let Some(chunk) = self.read_blocks(known, offset, most)
        {
            return Ok(Some((known.size, chunk)));
        }
        let Some(sound) = self.verify(digest)?.map(Arc::new) else {
            return Ok(None);
        };
        if known.is_none() {
            let mut verified = self.verified.lock();
            if verified.len() == MAX_VERIFIED {
                verified.pop_front();
            }
            verified.push_back(sound.clone());
        }
        let chunk = self.read_blocks(&sound, offset, most);
        Ok(chunk.map(|chunk| (sound.size, chunk)))
    }

    /// None unless the blocks that hold the chunk are as they were.
    fn read_blocks(&self, known: &Verified, offset: u64, most: u64) -> Option<Vec<u8>> {
        let offset = offset.min(known.size);
        let first = offset / BLOCK_BYTES;
        let end = known.size.min(offset + most).div_ceil(BLOCK_BYTES);
        let (file, start) = (StoredFile::Artifact(known.digest), first * BLOCK_BYTES);
        let read = self
            .file_store
            .read(file, start, (end - first) * BLOCK_BYTES);
        let (_, bytes) = read.ok()??;
        let is_sound = checksums(&bytes) == known.blocks[first as usize..end as usize];
        is_sound.then(|| slice(&bytes, offset - start, most))
    }
}

fn slice(bytes: &[u8], offset: u64, most: u64) -> Vec<u8> {
    let rest = bytes.get(offset as usize..).unwrap_or_default();
    rest[..rest.len().min(most as usize)].to_vec()
}
