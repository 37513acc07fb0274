//! The write-ahead log. A group is durable after one write and one sync, in a file whose size does
//! not change, and reaches the database later.
//!
//! Two files take turns: one is written from its start again once the database holds all that is in
//! it. The first page of each has the chain's genesis and a mark, and the groups follow.
//!
//! A last frame that fails its check may have been torn by a power cut, and then nobody was told
//! of it. The mark tells that from damage: after each sync it names the group that is now durable.
//! It is written to the file that is not in use, so that it adds nothing to the next sync.
//!
//! Ordinary frames always leave [`RESERVE_BYTES`] of their file unused, with its blocks allocated.
//! So a stop can be logged on a disk that has no room for anything else.

use std::collections::BTreeMap;
use std::ops::Range;

use fabric_evidence::Genesis;
use fabric_storage::Damage;
use redb::StorageBackend;

use super::JournalError;
use super::disk::{Disk, File, LOG_FILES};
use super::documents::{Document, GENESIS, Position};
use super::entry::Group;
use super::frames::{self, Scan};

/// A file that holds this much is due for the database.
const FULL_BYTES: u64 = 1024 * 1024;
/// Enough for a stop of about two hundred devices.
pub const RESERVE_BYTES: u64 = 1024 * 1024;
/// A frame that would reach into the reserve makes the file grow, until its next turn.
const FILE_BYTES: u64 = FULL_BYTES + 256 * 1024 + RESERVE_BYTES;
const PAGE_BYTES: usize = 4096;
/// In a sector of its own, so that no torn write of it harms the genesis.
pub const MARK_OFFSET: u64 = 3584;
pub const GROUPS_OFFSET: u64 = PAGE_BYTES as u64;

pub struct Log {
    files: [File; 2],
    current: usize,
    offset: u64,
    /// How much of the current file has its blocks.
    allocated: u64,
    /// The number of the newest group in each file.
    newest: [u64; 2],
    is_mark_synced: bool,
}

impl Log {
    /// Lays out an empty log, for a database that stands at `position`.
    pub fn create(
        files: [File; 2],
        genesis: &Genesis,
        position: Position,
    ) -> Result<(), JournalError> {
        let header = frames::encode(&Document::fact(GENESIS, 0, genesis))?;
        for file in &files {
            allocate(&**file, 0..GROUPS_OFFSET)?;
            file.write(0, &header)?;
        }
        Self::of(files).wipe(position)
    }

    /// Checks that both files are there, whole, and of this chain.
    pub fn open(disk: &dyn Disk, genesis: &Genesis) -> Result<Self, JournalError> {
        let open = |name| -> Result<File, JournalError> {
            let damage = |problem| JournalError::from(Damage::new(&disk.path(name), problem));
            let file = disk.open(name)?.ok_or_else(|| damage("it is missing"))?;
            if file.len()? < FILE_BYTES {
                return Err(damage("it has been cut short"));
            }
            let mut header = vec![0; MARK_OFFSET as usize];
            let read = file.read(0, &mut header).map_err(JournalError::from);
            match read.and_then(|()| frames::decode::<Document>(&header)?.parse::<Genesis>()) {
                Ok(found) if found == *genesis => Ok(file),
                Ok(_) => Err(damage("it belongs to another journal")),
                Err(newer @ JournalError::NewerFrame(_)) => Err(newer),
                Err(_) => Err(damage("its first page cannot be read")),
            }
        };
        Ok(Self::of([open(LOG_FILES[0])?, open(LOG_FILES[1])?]))
    }

    fn of(files: [File; 2]) -> Self {
        Self {
            files,
            current: 0,
            offset: GROUPS_OFFSET,
            allocated: FILE_BYTES,
            newest: [0; 2],
            is_mark_synced: true,
        }
    }

    /// The groups after the one numbered `indexed`, in order. The next frame follows them.
    /// It is damage if one is missing that a later group or a mark shows to have been durable.
    pub fn read(&mut self, disk: &dyn Disk, indexed: u64) -> Result<Vec<Group>, JournalError> {
        let mut groups = BTreeMap::new();
        // The newest group that is known to have been durable, and the file that it was in.
        let mut durable = (indexed, 0);
        for (index, file) in self.files.iter().enumerate() {
            for found in Scan::of(&**file)? {
                if let Some(group) = found.read::<Group>()? {
                    if group.number > self.newest[self.current] {
                        self.current = index;
                        (self.offset, self.allocated) = (found.range.end, file.len()?);
                    }
                    self.newest[index] = self.newest[index].max(group.number);
                    durable = durable.max((group.number, index));
                    groups.insert(group.number, (index, group));
                } else if let Some(mark) = found.read::<Document>()?
                    && mark.group > durable.0
                {
                    durable = (mark.group, 1 - index);
                }
            }
        }
        let groups = groups.split_off(&(indexed + 1));
        if let Some(lost) = (indexed + 1..=durable.0).find(|it| !groups.contains_key(it)) {
            let neighbour = (groups.get(&(lost - 1))).or(groups.values().next());
            let name = LOG_FILES[neighbour.map_or(durable.1, |(index, _)| *index)];
            let problem = format!("frame {lost} was synced, and is not in the database or the log");
            return Err(Damage::new(&disk.path(name), problem).into());
        }
        Ok(groups.into_values().map(|(_, group)| group).collect())
    }

    /// Fills both files with zeros, so that no later sync has to allocate their blocks. The
    /// database must hold all groups up to `position`.
    pub fn wipe(&mut self, position: Position) -> Result<(), JournalError> {
        let mark = frames::encode(&position.document())?;
        for file in &self.files {
            allocate(&**file, GROUPS_OFFSET..FILE_BYTES)?;
            file.write(MARK_OFFSET, &mark)?;
            file.sync_data()?;
        }
        (self.current, self.offset, self.newest) = (0, GROUPS_OFFSET, [0; 2]);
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
        let frame = frames::encode(group)?;
        let (file, end) = (&self.files[self.current], self.offset + frame.len() as u64);
        if end + leaving > self.allocated {
            let grown = allocate(&**file, self.allocated..end + leaving);
            // The next run would take the hole that is left for room.
            grown.inspect_err(|_| drop(file.set_len(self.allocated)))?;
            self.allocated = end + leaving;
        } else if self.offset == GROUPS_OFFSET {
            // It gives back what it grew by in its last turn.
            file.set_len(self.allocated)?;
        }
        file.write(self.offset, &frame)?;
        file.sync_data()?;
        (self.offset, self.newest[self.current]) = (end, group.number);
        Ok(frame.len())
    }

    /// Notes that the groups up to `position` are durable. If this fails, or a power cut undoes it,
    /// an older mark stands, which claims less.
    pub fn mark(&mut self, position: Position) {
        if let Ok(mark) = frames::encode(&position.document()) {
            let _or_the_older_stands = self.files[1 - self.current].write(MARK_OFFSET, &mark);
            self.is_mark_synced = false;
        }
    }

    pub fn sync_mark(&mut self) {
        if !std::mem::replace(&mut self.is_mark_synced, true) {
            let _or_the_older_stands = self.files[1 - self.current].sync_data();
        }
    }

    /// For right after an append that succeeded, or one number could stand in both files.
    /// True if the file is full. If the database holds the other's groups, that one is next.
    pub fn turn_over(&mut self, indexed: u64) -> bool {
        let (is_full, other) = (self.offset >= FULL_BYTES, 1 - self.current);
        if is_full && self.newest[other] <= indexed {
            // The mark of the full file's last group is in the other one.
            self.sync_mark();
            (self.current, self.offset, self.allocated) = (other, GROUPS_OFFSET, FILE_BYTES);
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
