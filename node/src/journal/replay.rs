//! Opening: where the last run left off, from what its database holds and what it had only logged.

use fabric_evidence::Genesis;
use fabric_storage::{Checker, Damage};
use redb::{Database, ReadableDatabase, ReadableTable, TableError};

use super::backlog::Backlog;
use super::disk::{DATABASE, Disk, LOG_FILES};
use super::documents::{FORKED, INCIDENT, Position};
use super::draft::{self, Former};
use super::entry::Group;
use super::log::Log;
use super::salvage::Salvage;
use super::tables::{self, FORMAT_VERSION, STAMP};
use super::{Continuity, Incident, JournalError, Record, Recovered, View, format2, frames};

pub struct Start {
    pub genesis: Genesis,
    /// After the newest group, even if that is only in the backlog.
    pub position: Position,
    pub recovered: Recovered,
    pub incident: Option<Incident>,
    /// The newest group that the database holds. Later ones are in `backlog`.
    pub indexed: u64,
    pub backlog: Backlog,
    /// Absent if the journal is damaged, and the disk has not taken a new one yet.
    pub files: Option<Files>,
}

pub struct Files {
    pub log: Log,
    pub database: Database,
    pub checker: Checker,
}

/// Opens the journal, after creating, migrating or salvaging it if need be. `new` is the genesis of
/// one that is created.
pub fn open(disk: &dyn Disk, new: &Genesis) -> Result<Start, JournalError> {
    draft::finish(disk)?;
    let opened = match open_database(disk) {
        Ok(Some((database, checker))) => replay(disk, database, checker),
        Ok(None) => create(disk, new),
        Err(error) => Err(error),
    };
    match opened {
        Err(JournalError::Damaged(damage)) => salvage(disk, new, &damage),
        opened => opened,
    }
}

/// Opens a journal that has just been decided on.
pub fn open_drafted(disk: &dyn Disk) -> Result<Start, JournalError> {
    draft::finish(disk)?;
    let (database, checker) = disk.open_database()?;
    replay(disk, database, checker)
}

/// The database, in the present format. None if no journal has been begun.
fn open_database(disk: &dyn Disk) -> Result<Option<(Database, Checker)>, JournalError> {
    let mut has_log = false;
    for name in LOG_FILES {
        has_log |= disk.open(name)?.map_or(Ok(0), |file| file.len())? > 0;
    }
    if !has_log && !disk.exists(DATABASE)? {
        return Ok(None);
    }
    let (database, checker) = disk.open_database()?;
    let transaction = database.begin_read()?;
    let stamp: Option<String> = match transaction.open_table(STAMP) {
        Err(TableError::TableDoesNotExist(_)) => None,
        table => table?.get("format")?.map(|it| it.value().to_owned()),
    };
    match stamp.map(|it| serde_json::from_str(&it)).transpose()? {
        None if has_log => Err(checker.report("it holds no journal").into()),
        // An earlier release was cut short in its first start.
        None => Ok(None),
        Some(FORMAT_VERSION) => Ok(Some((database, checker))),
        Some(newer) if newer > FORMAT_VERSION => Err(JournalError::Newer(newer)),
        Some(_) => {
            tracing::info!("the journal is being migrated to format {FORMAT_VERSION}");
            format2::migrate(disk, &transaction)?;
            drop((transaction, database));
            draft::finish(disk)?;
            Ok(Some(disk.open_database()?))
        }
    }
}

fn create(disk: &dyn Disk, genesis: &Genesis) -> Result<Start, JournalError> {
    let position = Position {
        number: 0,
        running_ms: 0,
        head: genesis.head(),
    };
    draft::write(disk, genesis, |_| Ok(position))?;
    draft::decide(disk, Former::Removed)?;
    open_drafted(disk)
}

/// If the disk has no room for a new journal, the bench starts without one, so that it can still
/// read and stop its instruments. The writer tries again.
fn salvage(disk: &dyn Disk, new: &Genesis, damage: &Damage) -> Result<Start, JournalError> {
    let mut salvage = Salvage::scan(disk)?;
    let genesis = salvage.genesis_or(new)?;
    let mut incident = Incident::new(damage, salvage.fact(INCIDENT)?.as_ref());
    let drafted = salvage.draft(disk, &genesis, &mut incident, None);
    let decided = drafted.and_then(|_| draft::decide(disk, Former::SetAside));
    decided.and_then(|()| open_drafted(disk)).or_else(|error| {
        tracing::error!(%error, "what is left of the journal cannot be saved yet");
        let position = salvage.position(&genesis);
        let continuity = match salvage.fact(FORKED)? {
            Some(true) => Continuity::Forked,
            _ => Continuity::Whole,
        };
        Ok(Start {
            recovered: Recovered {
                continuity,
                bench: salvage.recovered()?,
            },
            incident: Some(incident),
            indexed: position.number,
            backlog: Backlog::default(),
            files: None,
            position,
            genesis,
        })
    })
}

/// Gives the database what it lacks. If the disk has no room for that, the bench starts all the
/// same, with those groups as its backlog, so that it can still stop its instruments.
fn replay(disk: &dyn Disk, database: Database, checker: Checker) -> Result<Start, JournalError> {
    let mut start = Start::of(&database)?;
    let mut log = Log::open(disk, &start.genesis)?;
    let groups = log.read(disk, start.indexed)?;
    if (groups.first()).is_some_and(|it| it.after != start.position.head) {
        return Err(checker
            .report("its log continues another copy of it")
            .into());
    }
    match tables::commit(&database, groups.iter()) {
        Ok(forgotten) => {
            forgotten.iter().try_for_each(|name| disk.remove(name))?;
            start = Start::of(&database)?;
            log.wipe(start.position)?;
        }
        Err(JournalError::Store(redb::Error::Io(error))) if !groups.is_empty() => {
            tracing::error!(%error, "the journal's database cannot be written");
            groups.into_iter().try_for_each(|it| start.follow(it))?;
        }
        Err(error) => return Err(checker.damage().map_or(error, Into::into)),
    }
    start.files = Some(Files {
        log,
        database,
        checker,
    });
    Ok(start)
}

impl Start {
    fn of(database: &Database) -> Result<Self, JournalError> {
        let view = View::new(database.begin_read()?);
        let position = view.position()?;
        Ok(Self {
            genesis: view.genesis()?,
            recovered: view.recover()?,
            incident: view.incident()?,
            indexed: position.number,
            backlog: Backlog::new(view.gaps()?),
            files: None,
            position,
        })
    }

    /// Does in memory what [`tables::commit`] does in the database.
    fn follow(&mut self, group: Group) -> Result<(), JournalError> {
        let Recovered {
            continuity,
            bench: recovered,
        } = &mut self.recovered;
        for record in &group.records {
            match record {
                Record::Intent(_, intent) => recovered.apply_intent(serde_json::from_str(intent)?),
                Record::Receipt(filed) => {
                    let (device, command) = &filed.key;
                    recovered.apply_receipt(device, *command, filed.filing, filed.revision);
                }
                Record::Continuity(next) if *continuity != Continuity::Forked => {
                    *continuity = *next;
                }
                Record::Revoked(tokens) => recovered.revoked = serde_json::from_str(tokens)?,
                Record::Witnessed(kept) => recovered.witnessed = serde_json::from_str(kept)?,
                Record::Consent(consent) => {
                    if let Some(incident) = &mut self.incident {
                        incident.accept(serde_json::from_str(consent)?);
                    }
                }
                Record::Continuity(_) | Record::Inherited(_) | Record::Forget(_) => {}
                Record::Checkpoint | Record::Latch(_) => {}
            }
        }
        for (device, ledger) in &group.ledgers {
            (recovered.ledgers).insert(device.clone(), serde_json::from_str(ledger)?);
        }
        let (links, head) = group.links();
        self.position = group.position(head);
        let bytes = frames::encode(&group)?.len();
        self.backlog.push(group, &links, bytes);
        Ok(())
    }
}
