//! The one form in which the journal stores what it could not derive: the log's groups, and the
//! database's receipts and documents.
//!
//! Each is a marker and then a frame, which has a version and checksums of its own. So it can be
//! found and trusted in a file whose structure has been destroyed around it.

use std::ops::Range;

use fabric_storage::frame::{self, FrameError};
use memchr::memmem;
use redb::StorageBackend;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::JournalError;

/// No UTF-8 text holds these bytes, so a caller's input cannot pass for a frame.
const MARKER: [u8; 3] = [0xFF, b'J', 0xFE];
const VERSION: u8 = 1;
const READ_BYTES: u64 = 1024 * 1024;
const PAGE_BYTES: usize = 4096;

/// A frame's payload is `KIND`, and then the value in postcard. That holds fields and variants by
/// position, so a change to them needs a new [`VERSION`].
pub trait Framed: Serialize + DeserializeOwned {
    const KIND: u8;
}

pub fn encode<T: Framed>(value: &T) -> Result<Vec<u8>, JournalError> {
    let payload = postcard::to_io(value, vec![T::KIND])?;
    Ok([&MARKER[..], &frame::encode(VERSION, &payload)].concat())
}

/// Reads the frame that `bytes` begin with.
pub fn decode<T: Framed>(bytes: &[u8]) -> Result<T, JournalError> {
    let framed = bytes.strip_prefix(&MARKER).ok_or(FrameError::BadHeader)?;
    let (frame, _) = frame::decode(framed)?;
    let value = read_payload(frame.version, frame.payload)?;
    Ok(value.ok_or(FrameError::BadHeader)?)
}

fn read_payload<T: Framed>(version: u8, payload: &[u8]) -> Result<Option<T>, JournalError> {
    if version > VERSION {
        return Err(JournalError::NewerFrame(version));
    }
    let value = payload.strip_prefix(&[T::KIND]);
    Ok(value.map(postcard::from_bytes).transpose()?)
}

/// A sound frame that a [`Scan`] came upon.
pub struct Found {
    /// Its place in the file.
    pub range: Range<u64>,
    version: u8,
    payload: Vec<u8>,
}

impl Found {
    /// None if it is of another kind.
    pub fn read<T: Framed>(&self) -> Result<Option<T>, JournalError> {
        read_payload(self.version, &self.payload)
    }
}

/// Every sound frame of a file, whatever lies between them.
pub struct Scan<'a> {
    file: &'a dyn StorageBackend,
    file_bytes: u64,
    /// The part of the file that begins at `start`.
    window: Vec<u8>,
    start: u64,
    /// How much of the window has been searched.
    at: usize,
}

impl<'a> Scan<'a> {
    pub fn of(file: &'a dyn StorageBackend) -> Result<Self, JournalError> {
        Ok(Self {
            file,
            file_bytes: file.len()?,
            window: Vec::new(),
            start: 0,
            at: 0,
        })
    }

    /// False at the file's end. A page that the disk cannot read counts as zeros.
    fn read_on(&mut self) -> bool {
        let end = self.start + self.window.len() as u64;
        let mut bytes = vec![0; (self.file_bytes - end).min(READ_BYTES) as usize];
        if bytes.is_empty() {
            return false;
        }
        if self.file.read(end, &mut bytes).is_err() {
            let offsets = (end..).step_by(PAGE_BYTES);
            for (offset, page) in offsets.zip(bytes.chunks_mut(PAGE_BYTES)) {
                self.file
                    .read(offset, page)
                    .unwrap_or_else(|_| page.fill(0));
            }
        }
        self.window = self.window.split_off(self.at);
        self.start += std::mem::take(&mut self.at) as u64;
        self.window.extend_from_slice(&bytes);
        true
    }
}

impl Iterator for Scan<'_> {
    type Item = Found;

    fn next(&mut self) -> Option<Found> {
        loop {
            let Some(distance) = memmem::find(&self.window[self.at..], &MARKER) else {
                // The window may end inside a marker.
                self.at = self.at.max(self.window.len().saturating_sub(MARKER.len()));
                self.read_on().then_some(())?;
                continue;
            };
            self.at += distance;
            let error = match frame::decode(&self.window[self.at + MARKER.len()..]) {
                Ok((frame, rest)) => {
                    let end = self.window.len() - rest.len();
                    let found = Found {
                        range: self.start + self.at as u64..self.start + end as u64,
                        version: frame.version,
                        payload: frame.payload.to_vec(),
                    };
                    self.at = end;
                    return Some(found);
                }
                Err(error) => error,
            };
            if !(error == FrameError::CutShort && self.read_on()) {
                self.at += 1;
            }
        }
    }
}
