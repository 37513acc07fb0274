//! The write-ahead log. A group is durable after one write and one sync, in a file whose size does
//! not change, and reaches the database later.
//!
//! A frame is a little-endian length and CRC-32, and then a [`Group`] in postcard. The checksum
//! also covers the chain's digest, so another journal's frames do not count. Two files take
//! turns: one is written from its start again once the database holds all that is in it.

use std::collections::BTreeMap;

use fabric_schemas::{DeviceId, Digest};
use redb::StorageBackend;
use serde::{Deserialize, Serialize};

use super::{JournalError, Record};

/// A file that holds this much is due for the database.
const FULL_BYTES: u64 = 1024 * 1024;
/// A frame that goes beyond it makes the file grow, until its next turn.
const FILE_BYTES: u64 = FULL_BYTES + 256 * 1024;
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

pub struct Log {
    segments: Segments,
    chain: Digest,
    current: usize,
    offset: u64,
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
            newest: [0; 2],
        }
    }

    /// The whole groups after the one numbered `indexed`, in order.
    pub fn after(&self, indexed: u64) -> Result<Vec<Group>, JournalError> {
        let mut groups = BTreeMap::new();
        for segment in &self.segments {
            let mut bytes = vec![0; segment.len()? as usize];
            segment.read(0, &mut bytes)?;
            let mut rest = bytes.as_slice();
            while let Some(payload) = self.take_frame(&mut rest) {
                let group: Group = postcard::from_bytes(payload)?;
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
    pub fn wipe(&self) -> Result<(), JournalError> {
        for segment in &self.segments {
            segment.set_len(FILE_BYTES)?;
            // Linux caches one large write as large folios, and every later sync walks a whole one.
            for offset in (0..FILE_BYTES).step_by(PAGE_BYTES) {
                segment.write(offset, &[0; PAGE_BYTES])?;
            }
            segment.sync_data()?;
        }
        Ok(())
    }

    /// Returns the frame's size once it is durable. After an error the next frame takes its place.
    pub fn append(&mut self, group: &Group) -> Result<usize, JournalError> {
        let mut frame = postcard::to_io(group, vec![0; HEADER_BYTES])?;
        let (header, payload) = frame.split_at_mut(HEADER_BYTES);
        let length = u32::try_from(payload.len()).map_err(|_| JournalError::Behind)?;
        header.copy_from_slice(&[length.to_le_bytes(), self.checksum(payload)].concat());

        let (segment, end) = (
            &self.segments[self.current],
            self.offset + frame.len() as u64,
        );
        if self.offset == 0 || end > FILE_BYTES {
            segment.set_len(end.max(FILE_BYTES))?;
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
            (self.current, self.offset) = (other, 0);
        }
        is_full
    }
}
