//! Where the last run left off: what its database holds, and what it had only logged.

use fabric_schemas::chain::Head;
use redb::{Database, ReadableDatabase};

use super::backlog::Backlog;
use super::log::{Group, Log};
use super::{Continuity, JournalError, Record, Recovered, View, tables};

pub struct Start {
    pub head: Head,
    pub recovered: Recovered,
    pub running_ms: u64,
    /// The newest group that the database holds. Later ones are in `backlog`.
    pub indexed: u64,
    pub backlog: Backlog,
}

/// Gives the database what it lacks. If the disk has no room for that, the bench starts all the
/// same, with those groups as its backlog, so that it can still stop its instruments.
pub fn replay(log: &mut Log, database: &Database) -> Result<Start, JournalError> {
    let mut start = Start::of(database)?;
    let mut groups = log.read(start.indexed)?;
    let numbers = (start.indexed + 1..).zip(&groups);
    let whole = numbers.take_while(|(next, it)| it.number == *next).count();
    let has_gap = whole < groups.len();
    if has_gap {
        tracing::error!("the journal's log has a gap, or is newer than its database");
        groups.truncate(whole);
        groups.push(Group {
            number: start.indexed + 1 + whole as u64,
            running_ms: groups.last().map_or(start.running_ms, |it| it.running_ms),
            records: vec![Record::Continuity(Continuity::Forked, Vec::new())],
            ledgers: Vec::new(),
        });
    }
    match tables::commit(database, groups.iter()) {
        Ok(()) => {
            log.wipe()?;
            Start::of(database)
        }
        Err(JournalError::Store(redb::Error::Io(error))) if !has_gap && !groups.is_empty() => {
            tracing::error!(%error, "the journal's database cannot be written");
            groups.into_iter().try_for_each(|it| start.follow(it))?;
            Ok(start)
        }
        Err(error) => Err(error),
    }
}

impl Start {
    fn of(database: &Database) -> Result<Self, JournalError> {
        let view = View::new(database.begin_read()?);
        Ok(Self {
            head: view.head()?,
            recovered: view.recover()?,
            running_ms: view.running_ms()?,
            indexed: view.indexed()?,
            backlog: Backlog::new(view.gaps()?),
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
                Record::Intent(_, intent) => recovered.intents.push(serde_json::from_str(intent)?),
                Record::Receipt(filed) => {
                    let (device, command) = &filed.key;
                    recovered.apply_receipt(device, *command, filed.filing, filed.revision);
                }
                Record::Continuity(next, _) if *continuity != Continuity::Forked => {
                    *continuity = *next;
                }
                Record::Revoked(tokens) => recovered.revoked = serde_json::from_str(tokens)?,
                Record::Continuity(..) | Record::Forget(_) => {}
                Record::Checkpoint | Record::Latch(_) => {}
            }
        }
        for (device, ledger) in &group.ledgers {
            (recovered.ledgers).insert(device.clone(), serde_json::from_str(ledger)?);
        }
        self.running_ms = group.running_ms;
        let (links, bytes) = (
            group.links(&mut self.head),
            postcard::to_stdvec(&group)?.len(),
        );
        self.backlog.push(group, &links, bytes);
        Ok(())
    }
}
