//! A bench's history: the open samples, in memory and in a [`log`], and the [`closed`] files.
//!
//! It is not part of the journal. Whatever goes wrong here costs samples and raises an alarm, and
//! holds up no command.

mod closed;
mod log;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use fabric_schemas::history::{HistoryFile, MAX_FILE_SPAN_MS, Selection};
use fabric_schemas::manifest::Quality;
use fabric_schemas::time::millis;
use fabric_schemas::{Digest, MhsError, Timestamp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::closed::{ClosedFile, Stage};
use self::log::{Log, Record};
use crate::file::{self, FileError};
use crate::{Cell, Collector, Entry, Series, Table};

/// pandas passes over names that begin with `_`, so it can open the whole folder.
const LOG: &str = "_open";
const LOSS: &str = "_loss";
const DROPPED: &str = "_dropped";
const DRAFT: &str = "_draft";
/// These two bound the memory of the open samples, and the size of a file.
const MAX_OPEN_SAMPLES: u64 = 2_000_000;
const MAX_LOG_BYTES: u64 = 48 * 1024 * 1024;
const TEND_EVERY_MS: u64 = 1000;
const SYNC_EVERY_MS: u64 = 5000;
/// A field has a gap once it has missed a whole sample by this much, the longest that a read takes.
const GAP_AFTER: Duration = Duration::from_secs(10);
const ALARM_FOR: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Of a file that a member has. Others stay for as long as there is room.
    pub keep_for: Duration,
    pub max_bytes: u64,
    pub close_after: Duration,
    /// [`crate::room_in`], except in tests.
    pub room_in: fn(&Path) -> u64,
}

/// One reading of a resource.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub device: String,
    pub resource: String,
    pub at: Timestamp,
    pub fields: Vec<Field>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    pub unit: Option<String>,
    /// Until its next sample.
    pub period_ms: u64,
    pub cell: Cell,
    pub quality: Quality,
}

/// Of a field whose latest sample had a value.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Expectation {
    latest: Timestamp,
    period_ms: u64,
}

/// The times of the files that have been deleted, so that a query can say what it lacks.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Dropped {
    all: Option<(Timestamp, Timestamp)>,
    /// These had no receipt yet, so no member misses them.
    unrecorded: Option<(Timestamp, Timestamp)>,
}

impl Dropped {
    fn add(&mut self, file: &ClosedFile) {
        let widen = |span: &mut Option<(Timestamp, Timestamp)>| {
            let (first, last) = span.unwrap_or((file.first, file.last));
            *span = Some((first.min(file.first), last.max(file.last)));
        };
        widen(&mut self.all);
        if file.stage == Stage::Closed {
            widen(&mut self.unrecorded);
        }
    }
}

pub struct Store {
    folder: PathBuf,
    limits: Limits,
    /// None until the first sample, and while a new one cannot be begun.
    log: Option<Log>,
    open: Table,
    expected: BTreeMap<Series, Expectation>,
    /// Oldest first.
    files: Vec<ClosedFile>,
    dropped: Dropped,
    has_room: bool,
    tended_at: Timestamp,
    synced_at: Timestamp,
    /// The latest loss of samples, and when it was.
    loss: Option<(Timestamp, String)>,
}

impl Store {
    /// Takes up what the last run left, and begins a gap in each field that it was sampling.
    pub fn open(folder: PathBuf, limits: Limits, now: Timestamp) -> Self {
        let mut store = Self {
            loss: read_note(&folder.join(LOSS)),
            dropped: read_note(&folder.join(DROPPED)).unwrap_or_default(),
            has_room: true,
            folder,
            limits,
            log: None,
            open: Table::default(),
            expected: BTreeMap::new(),
            files: Vec::new(),
            tended_at: now,
            synced_at: now,
        };
        if let Err(error) = store.recover() {
            store.note_loss(format!("the stored history cannot be read: {error}"));
        }
        store.make_room();
        store.begin_gaps(|_| true);
        store
    }

    fn recover(&mut self) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        self.files = ClosedFile::list(&self.folder)?;
        let path = self.folder.join(LOG);
        let Some((log, is_damaged)) = Log::open(&path, |record| self.apply(record))? else {
            return Ok(());
        };
        self.log = Some(log);
        if is_damaged {
            self.note_loss(format!(
                "{} was damaged, and some of its samples are lost",
                path.display()
            ));
        }
        // A crash came between writing these samples' file and beginning the next log.
        if (self.files.iter()).any(|it| self.open.span() == Some((it.first, it.last))) {
            self.open = Table::default();
            self.log = None;
        }
        Ok(())
    }

    pub fn record(&mut self, row: Row) {
        self.tend(row.at);
        if !self.has_room {
            return self.note_loss("the disk is nearly full, so samples are being dropped");
        }
        if let Err(error) = self.append(row) {
            self.note_loss(format!("samples are being dropped: {error}"));
        }
    }

    /// Does what is due by now. It must be called about once a second, if no row comes.
    pub fn tend(&mut self, now: Timestamp) {
        if now.as_ms().abs_diff(self.tended_at.as_ms()) < TEND_EVERY_MS {
            return;
        }
        self.tended_at = now;
        self.make_room();
        self.begin_gaps(|it| {
            let patience = 2 * Duration::from_millis(it.period_ms) + GAP_AFTER;
            now.since(it.latest) > patience || it.latest.since(now) > GAP_AFTER
        });
        if self.span_with(now) >= millis(self.limits.close_after) {
            let _tried_again_and_told_once_a_row_is_dropped = self.close();
        }
        if now.as_ms().abs_diff(self.synced_at.as_ms()) >= SYNC_EVERY_MS {
            self.synced_at = now;
            self.sync();
        }
    }

    pub fn sync(&mut self) {
        if let Some(Err(error)) = self.log.as_mut().map(Log::sync) {
            self.note_loss(format!(
                "the newest samples may not be on the disk: {error}"
            ));
        }
    }

    /// How far apart the open samples would lie with one more at that time.
    fn span_with(&self, at: Timestamp) -> u64 {
        let (first, last) = self.open.span().unwrap_or((at, at));
        last.max(at).as_ms() - first.min(at).as_ms()
    }

    fn append(&mut self, row: Row) -> Result<(), FileError> {
        let log_bytes = self.log.as_ref().map_or(0, Log::bytes);
        if self.open.samples() >= MAX_OPEN_SAMPLES
            || log_bytes >= MAX_LOG_BYTES.min(self.limits.max_bytes / 4)
            || self.span_with(row.at) > MAX_FILE_SPAN_MS
        {
            self.close()?;
        }
        let record = Record::Samples(row);
        self.log()?.append(&record.to_frame()?)?;
        self.apply(record);
        Ok(())
    }

    fn log(&mut self) -> io::Result<&mut Log> {
        let log = match self.log.take() {
            Some(log) => log,
            None => {
                let expected = Record::Expected(self.expected.clone().into_iter().collect());
                Log::create(&self.folder.join(LOG), &expected.to_frame()?)?
            }
        };
        Ok(self.log.insert(log))
    }

    fn apply(&mut self, record: Record) {
        let row = match record {
            Record::Expected(fields) => return self.expected.extend(fields),
            Record::Samples(row) => row,
        };
        for field in row.fields {
            let series = Series {
                device: row.device.clone(),
                field: field.name,
                resource: row.resource.clone(),
                unit: field.unit,
            };
            // A late read and the next one can end in the same millisecond. A time names one sample.
            let at = match self.expected.get(&series) {
                Some(it) if it.latest == row.at => row.at.plus(Duration::from_millis(1)),
                _ => row.at,
            };
            let expectation = Expectation {
                latest: at,
                period_ms: field.period_ms,
            };
            let previous = match field.cell {
                Cell::Null => self.expected.remove(&series),
                _ => self.expected.insert(series.clone(), expectation),
            };
            let entry = Entry {
                at,
                since: previous.map_or(at, |it| it.latest),
                cell: field.cell,
                quality: field.quality,
            };
            self.open.extend(series, [entry]);
        }
    }

    /// Gives each field that `has_stopped` a null sample, where the next one should have been.
    fn begin_gaps(&mut self, has_stopped: impl Fn(&Expectation) -> bool) {
        let stopped = self
            .expected
            .iter()
            .filter(|(_, it)| self.has_room && has_stopped(it));
        let gap = |(series, expected): (&Series, &Expectation)| {
            let due = expected
                .latest
                .plus(Duration::from_millis(expected.period_ms));
            Row {
                device: series.device.clone(),
                resource: series.resource.clone(),
                at: (due.min(self.tended_at)).max(expected.latest.plus(Duration::from_millis(1))),
                fields: vec![Field {
                    name: series.field.clone(),
                    unit: series.unit.clone(),
                    period_ms: expected.period_ms,
                    cell: Cell::Null,
                    quality: Quality::Bad,
                }],
            }
        };
        let gaps = Vec::from_iter(stopped.map(gap));
        let _the_rest_stay_expected = gaps.into_iter().try_for_each(|row| self.append(row));
    }

    /// Makes a file of the open samples, if there are any.
    pub fn close(&mut self) -> Result<(), FileError> {
        let Some((first, last)) = self.open.span() else {
            return Ok(());
        };
        let bytes = file::encode(&self.open)?;
        let closed = ClosedFile {
            first,
            last,
            digest: Digest::of_bytes(&bytes),
            size_bytes: bytes.len() as u64,
            stage: Stage::Closed,
        };
        put(&closed.path(&self.folder), &bytes)?;
        self.files
            .insert(self.files.partition_point(|it| it.first <= first), closed);
        self.open = Table::default();
        self.log = None;
        self.log()?;
        Ok(())
    }

    /// Copies go first. A file that no member has goes only for the budget: if something else is
    /// filling the disk, history stops growing, and keeps what nobody else has.
    fn make_room(&mut self) {
        let kept_from = self.tended_at.minus(self.limits.keep_for);
        loop {
            let stored = self.files.iter().map(|it| it.size_bytes).sum::<u64>();
            let is_over_budget =
                stored + self.log.as_ref().map_or(0, Log::bytes) > self.limits.max_bytes;
            self.has_room = (self.limits.room_in)(&self.folder) > 0;
            let copy = self.files.iter().find(|it| it.stage == Stage::Shipped);
            let copy = copy.filter(|it| is_over_budget || !self.has_room || it.last < kept_from);
            let Some(file) = copy
                .or(self.files.first().filter(|_| is_over_budget))
                .copied()
            else {
                return;
            };
            let _gone_or_stuck = fs::remove_file(file.find(&self.folder));
            self.dropped.add(&file);
            write_note(&self.folder.join(DROPPED), &self.dropped);
            self.files.retain(|it| it.digest != file.digest);
            if file.stage != Stage::Shipped {
                self.note_loss(format!(
                    "history is over its budget, so samples until {} were dropped before a member had them",
                    file.last
                ));
            }
        }
    }

    pub fn note_loss(&mut self, message: impl Display) {
        let (now, message) = (self.tended_at, message.to_string());
        let is_news = |(at, known): &(Timestamp, String)| {
            *known != message || now.since(*at) > ALARM_FOR / 24
        };
        if self.loss.as_ref().is_none_or(is_news) {
            let loss = (now, message);
            write_note(&self.folder.join(LOSS), &loss);
            self.loss = Some(loss);
        }
    }

    /// What was last lost, for a day after that.
    pub fn recent_loss(&self) -> Option<&str> {
        let loss = self
            .loss
            .as_ref()
            .filter(|(at, _)| self.tended_at.since(*at) < ALARM_FOR);
        loss.map(|(_, message)| message.as_str())
    }

    /// A closed file. None if it is not here, or is damaged and has been set aside.
    pub fn read(&mut self, digest: Digest) -> Result<Option<(HistoryFile, Bytes)>, FileError> {
        let Some(file) = self.files.iter().find(|it| it.digest == digest).copied() else {
            return Ok(None);
        };
        match file.read(&self.folder) {
            Err(FileError::Mismatch) => {
                let path = file.find(&self.folder);
                let aside = self.folder.join(format!("_{}.damaged", digest.hex()));
                let _unless_it_is_missing = fs::rename(&path, aside);
                self.files.retain(|it| it.digest != digest);
                self.note_loss(format!("{} is damaged or missing", path.display()));
                Ok(None)
            }
            read => read.map(Some),
        }
    }

    fn at_stage(&self, stage: Stage) -> Vec<Digest> {
        let files = self.files.iter().filter(|it| it.stage == stage);
        files.map(|it| it.digest).collect()
    }

    /// The files that need a receipt, oldest first.
    pub fn unrecorded(&self) -> Vec<Digest> {
        self.at_stage(Stage::Closed)
    }

    /// The files that have a receipt and that no member is known to have, oldest first.
    pub fn unshipped(&self) -> Vec<Digest> {
        self.at_stage(Stage::Recorded)
    }

    pub fn note_recorded(&mut self, digest: Digest) {
        self.advance(digest, Stage::Closed, Stage::Recorded);
    }

    pub fn note_shipped(&mut self, digest: Digest) {
        self.advance(digest, Stage::Recorded, Stage::Shipped);
    }

    /// The file's move may fail, or a power cut undo it. The step is then taken once more after the
    /// next start, which is harmless. Taking it until the move works would fill the journal.
    fn advance(&mut self, digest: Digest, from: Stage, to: Stage) {
        for file in (self.files.iter_mut()).filter(|it| it.digest == digest && it.stage == from) {
            file.stage = to;
            let path = file.path(&self.folder);
            let _or_it_stays_where_it_is = fs::create_dir_all(path.with_file_name(""))
                .and_then(|()| fs::rename(file.find(&self.folder), &path));
        }
    }

    /// What a query needs of this moment. Its files are read afterwards, while sampling goes on.
    pub fn snapshot(&self, selection: Selection, with_shipped: bool) -> Snapshot {
        let open = self.open.select(&selection);
        let mut collector = Collector::new(selection);
        let (dropped, consequence) = match with_shipped {
            true => (self.dropped.all, "a member may have them"),
            false => (self.dropped.unrecorded, "no member had them"),
        };
        if let Some((first, last)) = dropped.filter(|it| collector.wants(it.0, it.1)) {
            collector.note_incomplete(format!(
                "the bench has deleted samples from between {first} and {last}; {consequence}"
            ));
        }
        let files = (self.files.iter())
            .filter(|it| with_shipped || it.stage != Stage::Shipped)
            .filter(|it| collector.wants(it.first, it.last));
        Snapshot {
            folder: self.folder.clone(),
            files: files.copied().collect(),
            open,
            collector,
        }
    }
}

pub struct Snapshot {
    folder: PathBuf,
    files: Vec<ClosedFile>,
    open: Table,
    collector: Collector,
}

impl Snapshot {
    /// Gives the answer so far, the files that it stands for, and those that could not be read.
    pub fn collect(self) -> Result<(Collector, Vec<Digest>, Vec<Digest>), MhsError> {
        let (mut collector, mut covered, mut unread) = (self.collector, Vec::new(), Vec::new());
        for closed in self.files {
            if collector.wants(closed.first, closed.last) {
                let whole = closed.read(&self.folder);
                match whole.and_then(|(it, bytes)| file::read(&bytes, &it, collector.selection())) {
                    Ok(table) => collector.add(&table)?,
                    Err(_) => {
                        unread.push(closed.digest);
                        continue;
                    }
                }
            }
            covered.push(closed.digest);
        }
        collector.add(&self.open)?;
        Ok((collector, covered, unread))
    }
}

fn read_note<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn write_note(path: &Path, note: &impl Serialize) {
    let _known_until_a_restart_anyway = put(path, &serde_json::to_vec(note).unwrap_or_default());
}

/// The file is whole and durable on return.
fn put(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let (folder, draft) = (path.with_file_name(""), path.with_file_name(DRAFT));
    fs::create_dir_all(&folder)?;
    let written = File::create(&draft).and_then(|mut file| {
        file.write_all(bytes)?;
        file.sync_all()
    });
    if let Err(error) = written {
        // On a full disk, what was written of it would keep smaller things out.
        let _unless_it_was_never_made = fs::remove_file(&draft);
        return Err(error);
    }
    fs::rename(draft, path)?;
    File::open(&folder)?.sync_all()?;
    File::open(folder.join(".."))?.sync_all()
}
