//! Tells a commit that a crash cut short from one that was damaged afterwards.
//!
//! redb cannot: if its newest commit does not verify, it opens the one before in silence. That
//! would undo a vote or an intent. So after each sync, the id of the synced commit is noted in the
//! part of the first page that redb leaves unused. The note needs no sync of its own. If a power
//! cut loses it, an older note stands, which claims less.
//!
//! The offsets are those of "Database super-header" in redb's `docs/design.md`.

use crate::frame;

pub const HEADER_BYTES: usize = 320;
/// In a later sector than the header.
pub const NOTE_OFFSET: u64 = 2048;
pub const NOTE_BYTES: usize = frame::OVERHEAD + size_of::<u64>();
const NOTE_VERSION: u8 = 1;

/// Its lowest bit says which slot holds the current commit.
const FLAGS_OFFSET: usize = 9;
const SLOT_OFFSETS: [usize; 2] = [64, 192];
const ID_OFFSET_IN_SLOT: usize = 104;

/// The id of the commit that a header makes current. Ids rise with each commit.
pub fn current_commit(header: &[u8]) -> Option<u64> {
    let slot = SLOT_OFFSETS[usize::from(header.get(FLAGS_OFFSET)? & 1)];
    let id = header.get(slot + ID_OFFSET_IN_SLOT..)?.first_chunk()?;
    Some(u64::from_le_bytes(*id))
}

pub fn write_note(synced_commit: u64) -> Vec<u8> {
    frame::encode(NOTE_VERSION, &synced_commit.to_le_bytes())
}

/// None in a file that the first release wrote, or if the note itself is damaged.
pub fn read_note(bytes: &[u8]) -> Option<u64> {
    let (note, _) = frame::decode(bytes).ok()?;
    let id = note.payload.try_into().ok()?;
    (note.version == NOTE_VERSION).then_some(u64::from_le_bytes(id))
}
