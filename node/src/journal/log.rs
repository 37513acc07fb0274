//! The write-ahead log. A group is durable after one write and one sync, in a file whose size does
//! not change, and reaches the database later.
//!
//! A frame is a little-endian length and CRC-32, and then a [`Group`] in postcard. The checksum
//! also covers the chain's digest, so another journal's frames do not count. Two files take
//! turns: one is written from its start again once the database holds all that is in it.
//!
//! Ordinary frames always leave [`RESERVE_BYTES`] of their file unused, with its blocks allocated.
//! So a stop can be logged on a disk that has no room for anything else.

use std::collections::BTreeMap;
use std::ops::Range;

use fabric_schemas::chain::{Head, Link};
use fabric_schemas::{DeviceId, Digest};
use redb::StorageBackend;
use serde::{Deserialize, Serialize};

use super::{JournalError, Record};

/// A file that holds this much is due for the database.
const FULL_BYTES: u64 = 1024 * 1024;
/// Enough for a stop of about two hundred devices.
pub const RESERVE_BYTES: u64 = 1024 * 1024;
/// A frame that would reach into the reserve makes the file grow, until its next turn.
const FILE_BYTES: u64 = FULL_BYTES + 256 * 1024 + RESERVE_BYTES;
const HEADER_BYTES: usize = 8;
const PAGE_BYTES: usize = 4096;

pub type Segments = [Box<dyn StorageBackend>; 2];

/// What one sync makes durable.
#[derive(Serialize, Deserialize)]
pub struct Group {
    /// From 1, through all of the journal's runs.
    pub number: u64,
    pub running_ms: u64,
    pub records: Vec<Record>,
    /// As JSON.
    pub ledgers: Vec<(DeviceId, String)>,
}

impl Group {
    /// Chains its receipts after `head`. The result has a place for each record.
    pub fn links(&self, head: &mut Head) -> Vec<Option<Link>> {
        let links = self.records.iter().map(|record| match record {
            Record::Receipt(filed) => Some(head.append(&filed.body)),
            _ => None,
        });
        links.collect()
    }
}

pub struct Log {
    segments: Segments,
    chain: Digest,
    current: usize,
    offset: u64,
    /// How much of the current file has its blocks.
    allocated: u64,
    /// The number of the newest group in each file.
    newest: [u64; 2],
}

impl Log {
    pub fn new(segments: Segments, chain: Digest) -> Self {
        Self {
            segments,
            chain,
            current: 0,
            offset: 0,
            allocated: 0,
            newest: [0; 2],
        }
    }

    /// The whole groups after the one numbered `indexed`, in order. The next frame follows them.
    pub fn read(&mut self, indexed: u64) -> Result<Vec<Group>, JournalError> {
        let mut groups = BTreeMap::new();
        for (file, segment) in self.segments.iter().enumerate() {
            let mut bytes = vec![0; segment.len()? as usize];
            segment.read(0, &mut bytes)?;
            let mut rest = bytes.as_slice();
            while let Some(payload) = self.take_frame(&mut rest) {
                let group: Group = postcard::from_bytes(payload)?;
                if group.number > self.newest[self.current] {
                    (self.current, self.allocated) = (file, bytes.len() as u64);
                    self.offset = (bytes.len() - rest.len()) as u64;
                }
                self.newest[file] = self.newest[file].max(group.number);
                groups.insert(group.number, group);
            }
        }
        Ok(groups.split_off(&(indexed + 1)).into_values().collect())
    }

    fn take_frame<'a>(&self, rest: &mut &'a [u8]) -> Option<&'a [u8]> {
        let (length, after) = rest.split_first_chunk()?;
        let (checksum, after) = after.split_first_chunk()?;
        let (payload, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        *rest = after;
        (!payload.is_empty() && *checksum == self.checksum(payload)).then_some(payload)
    }

    fn checksum(&self, payload: &[u8]) -> [u8; 4] {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&self.chain.0);
        hasher.update(payload);
        hasher.finalize().to_le_bytes()
    }

    /// Fills both files with zeros, so that no later sync has to allocate their blocks.
    pub fn wipe(&mut self) -> Result<(), JournalError> {
        for segment in &self.segments {
            allocate(&**segment, 0..FILE_BYTES)?;
            segment.sync_data()?;
        }
        (self.current, self.offset, self.newest) = (0, 0, [0; 2]);
        self.allocated = FILE_BYTES;
        Ok(())
    }

    /// How many bytes can be logged without a new block.
    pub fn room(&self) -> u64 {
        self.allocated - self.offset
    }

    /// Returns the frame's size once it is durable, with `leaving` bytes of room behind it.
    /// After an error the next frame takes its place.
    pub fn append(&mut self, group: &Group, leaving: u64) -> Result<usize, JournalError> {
        let mut frame = postcard::to_io(group, vec![0; HEADER_BYTES])?;
        let (header, payload) = frame.split_at_mut(HEADER_BYTES);
        let length = u32::try_from(payload.len()).map_err(|_| JournalError::Behind)?;
        header.copy_from_slice(&[length.to_le_bytes(), self.checksum(payload)].concat());

        let (segment, end) = (
            &self.segments[self.current],
            self.offset + frame.len() as u64,
        );
        if end + leaving > self.allocated {
            let grown = allocate(&**segment, self.allocated..end + leaving);
            // The next run would take the hole that is left for room.
            grown.inspect_err(|_| drop(segment.set_len(self.allocated)))?;
            self.allocated = end + leaving;
        } else if self.offset == 0 {
            // It gives back what it grew by in its last turn.
            segment.set_len(self.allocated)?;
        }
        segment.write(self.offset, &frame)?;
        segment.sync_data()?;
        (self.offset, self.newest[self.current]) = (end, group.number);
        Ok(frame.len())
    }

    /// For right after an append that succeeded, or one number could stand in both files.
    /// True if the file is full. If the database holds the other's groups, that one is next.
    pub fn turn_over(&mut self, indexed: u64) -> bool {
        let (is_full, other) = (self.offset >= FULL_BYTES, 1 - self.current);
        if is_full && self.newest[other] <= indexed {
            (self.current, self.offset, self.allocated) = (other, 0, FILE_BYTES);
        }
        is_full
    }
}

/// Has the file end with `range`, as zeros. A longer length alone would leave a hole, with no blocks.
fn allocate(file: &dyn StorageBackend, range: Range<u64>) -> Result<(), JournalError> {
    file.set_len(range.end)?;
    // Linux caches one large write as large folios, and every later sync walks a whole one.
    for offset in range.clone().step_by(PAGE_BYTES) {
        let length = (range.end - offset).min(PAGE_BYTES as u64) as usize;
        file.write(offset, &[0; PAGE_BYTES][..length])?;
    }
    Ok(())
}
