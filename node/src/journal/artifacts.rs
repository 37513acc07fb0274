//! Artifacts are files beside the database, which are written and read a chunk at a time.
//!
//! A file is a row of frames, one for each chunk that a call returns. So a chunk is checked before it
//! is served, without the rest being read.

use fabric_envelope::instrument::Blob;
use fabric_proto::bench::{ARTIFACT_CHUNK_BYTES, ArtifactChunk};
use fabric_schemas::{Digest, Digester, ReceiptId};
use fabric_storage::{Damage, frame};

use super::JournalError;
use super::disk::Disk;

pub const FOLDER: &str = "artifacts";
const VERSION: u8 = 1;
const CHUNK_BYTES: u64 = ARTIFACT_CHUNK_BYTES as u64;
/// A chunk begins with its artifact's digest and its own number, so it counts nowhere else.
const LABEL_BYTES: usize = 32 + 8;
const OVERHEAD: usize = frame::OVERHEAD + LABEL_BYTES;

/// Each receipt has files of its own, which go when it is forgotten.
pub fn file_name(receipt: ReceiptId, digest: Digest) -> String {
    format!("{FOLDER}/{receipt}-{}", digest.hex())
}

fn label(digest: Digest, chunk: u64) -> Vec<u8> {
    [&digest.0[..], &chunk.to_le_bytes()].concat()
}

fn place_of(chunk: u64) -> u64 {
    chunk * (CHUNK_BYTES + OVERHEAD as u64)
}

/// The file is durable when this returns. If the bytes themselves have been damaged while they
/// waited, there is no file: their receipt must not be held back, and a missing file is an alarm.
pub fn store(disk: &dyn Disk, receipt: ReceiptId, bytes: &Blob) -> Result<(), JournalError> {
    let (digest, name) = (bytes.digest(), file_name(receipt, bytes.digest()));
    let write = || -> Result<bool, JournalError> {
        let (file, mut written) = (disk.create(&name)?, Digester::default());
        for (chunk, offset) in (0..).zip((0..bytes.size()).step_by(ARTIFACT_CHUNK_BYTES)) {
            let Ok(data) = bytes.read(offset, ARTIFACT_CHUNK_BYTES) else {
                return Ok(false);
            };
            written.add(&data);
            let frame = frame::encode(VERSION, &[label(digest, chunk), data].concat());
            file.set_len(place_of(chunk) + frame.len() as u64)?;
            file.write(place_of(chunk), &frame)?;
        }
        file.sync_data()?;
        Ok(written.finish() == digest)
    };
    match write() {
        Ok(true) => Ok(()),
        // On a full disk, what was written of it would keep smaller things out.
        failed => failed.and(disk.remove(&name).map_err(Into::into)),
    }
}

/// An artifact as the database lists it.
pub struct Listed {
    pub digest: Digest,
    pub media_type: String,
    pub size_bytes: u64,
    /// The newest that names it.
    pub receipt: ReceiptId,
}

impl Listed {
    pub fn file_name(&self) -> String {
        file_name(self.receipt, self.digest)
    }

    /// From `offset` to the end of its chunk.
    pub fn read(&self, disk: &dyn Disk, offset: u64) -> Result<ArtifactChunk, JournalError> {
        let data = match offset < self.size_bytes {
            true => (self.read_chunk(disk, offset / CHUNK_BYTES)?)
                .split_off((offset % CHUNK_BYTES) as usize),
            false => Vec::new(),
        };
        Ok(ArtifactChunk {
            media_type: self.media_type.clone(),
            size_bytes: self.size_bytes,
            data: data.into(),
        })
    }

    fn read_chunk(&self, disk: &dyn Disk, chunk: u64) -> Result<Vec<u8>, JournalError> {
        let name = self.file_name();
        let damage = |problem: &str| JournalError::from(Damage::new(&disk.path(&name), problem));
        let file = disk.open(&name)?.ok_or_else(|| damage("it is missing"))?;
        let length = (self.size_bytes - chunk * CHUNK_BYTES).min(CHUNK_BYTES) as usize;
        let mut stored = vec![0; length + OVERHEAD];
        if place_of(chunk) + stored.len() as u64 > file.len()? {
            return Err(damage("it has been cut short"));
        }
        (file.read(place_of(chunk), &mut stored)).map_err(|error| damage(&error.to_string()))?;
        let (frame, _) = frame::decode(&stored).map_err(|error| damage(&error.to_string()))?;
        if frame.version > VERSION {
            return Err(JournalError::NewerFrame(frame.version));
        }
        let data = frame.payload.strip_prefix(&label(self.digest, chunk)[..]);
        let data = data.filter(|data| data.len() == length);
        Ok((data.ok_or_else(|| damage("it holds another artifact's bytes"))?).to_vec())
    }
}

/// Where a damaged file is kept once an operator has seen its alarm. It is not checked again.
pub fn set_aside_name(name: &str) -> String {
    format!("{name}.damaged")
}

pub fn set_aside(disk: &dyn Disk, name: &str) -> Result<(), JournalError> {
    match disk.exists(name)? {
        true => disk.rename(name, &set_aside_name(name))?,
        false if disk.exists(&set_aside_name(name))? => {}
        false => drop(disk.create(&set_aside_name(name))?),
    }
    Ok(())
}
