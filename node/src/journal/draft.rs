//! Puts a whole journal in the place of the present one: a new, a migrated or a salvaged one.
//!
//! All three files are written and synced under other names. Then one rename decides, and the
//! files take their places. After a power cut before that rename the old journal is untouched.
//! After one behind it, [`finish`] does the rest.

use fabric_evidence::Genesis;
use fabric_schemas::Timestamp;

use super::JournalError;
use super::disk::{CACHE_BYTES, DATABASE, Disk, LOG_FILES};
use super::documents::{Document, GENESIS, Position};
use super::log::Log;
use super::tables::{FORMAT_VERSION, STAMP, Tables};

/// What becomes of the files that are replaced.
#[derive(Clone, Copy, PartialEq)]
pub enum Former {
    Removed,
    /// They move to `damaged-…/`.
    SetAside,
}

impl Former {
    /// The name that the last draft gets in the deciding rename.
    pub const fn marker(self) -> &'static str {
        match self {
            Self::Removed => "journal.next",
            Self::SetAside => "journal.salvaged",
        }
    }
}

/// The database goes first, so that an older release finds the new format and refuses it.
const FILES: [&str; 3] = [DATABASE, LOG_FILES[0], LOG_FILES[1]];
const LAST: &str = FILES[2];

fn draft_of(name: &str) -> String {
    format!("{name}.draft")
}

/// Writes the drafts. `fill` gives the database its rows, and returns where it then stands.
pub fn write(
    disk: &dyn Disk,
    genesis: &Genesis,
    fill: impl FnOnce(&mut Tables) -> Result<Position, JournalError>,
) -> Result<Position, JournalError> {
    let write = || {
        let name = draft_of(DATABASE);
        let (database, _) =
            fabric_storage::open_backend(CACHE_BYTES, &disk.path(&name), disk.create(&name)?)?;
        let mut transaction = database.begin_write()?;
        transaction.set_two_phase_commit(true);
        let mut tables = Tables::open(&transaction)?;
        let position = fill(&mut tables)?;
        tables.put(Document::fact(GENESIS, 0, genesis))?;
        tables.put(position.document())?;
        tables.close()?;
        let version = FORMAT_VERSION.to_string();
        (transaction.open_table(STAMP)?).insert("format", version.as_str())?;
        transaction.commit()?;
        let [first, second] = LOG_FILES.map(|name| disk.create(&draft_of(name)));
        Log::create([first?, second?], genesis, position)?;
        Ok(position)
    };
    write().inspect_err(|_| {
        for name in FILES {
            let _to_free_its_room = disk.remove(&draft_of(name));
        }
    })
}

/// From here on, the drafts are the journal.
pub fn decide(disk: &dyn Disk, former: Former) -> Result<(), JournalError> {
    Ok(disk.rename(&draft_of(LAST), former.marker())?)
}

/// Gives the drafts their names, if that has been decided.
pub fn finish(disk: &dyn Disk) -> Result<(), JournalError> {
    for former in [Former::Removed, Former::SetAside] {
        if !disk.exists(former.marker())? {
            continue;
        }
        let mut stamp = Timestamp::now().as_ms();
        while disk.exists(&format!("damaged-{stamp}"))? {
            stamp += 1;
        }
        for name in FILES {
            let draft = match name {
                LAST => former.marker().to_owned(),
                _ => draft_of(name),
            };
            if disk.exists(&draft)? {
                if former == Former::SetAside && disk.exists(name)? {
                    disk.rename(name, &format!("damaged-{stamp}/{name}"))?;
                }
                disk.rename(&draft, name)?;
            }
        }
    }
    Ok(())
}
