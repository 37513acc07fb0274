//! A backup: all that a member holds of the facility, from one frozen view, as one stream.
//!
//! After a line that names the format come parts, each a little-endian `u32` length and that many
//! bytes of postcard. The last holds a digest of all before it. One part is in memory at a time.
//! All of that is encrypted with `age` to the root key, and holds no key itself.
//!
//! While members hold the root key, as in the first release, nobody else could open such a file.
//! Their backup is not encrypted, and holds that key.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};

use fabric_control_core::state::{Proposal, Row, RowKey, Run};
use fabric_schemas::chain::Head;
use fabric_schemas::time::FacilityTime;
use fabric_schemas::{Digest, Digester, EndpointId, Name, Timestamp};
use fabric_trust::{Authority, Certificate, RootKey};
use redb::{ReadableDatabase, ReadableTable};
use serde::{Deserialize, Serialize};

use super::machine::{ROWS, load};
use super::record::{RUNS, floor_in, read_run};
use super::{
    FORMAT, FileChecks, FileStore, META, Record, Store, StoreError, StoredFile, check_format,
};

const TITLE: &str = "labfabric backup ";
const AGE_TITLE: &[u8] = b"age-encryption.org/";
/// Room for the largest artifact.
const MAX_PART_BYTES: u64 = 80 * 1024 * 1024;
/// A restore commits runs in groups of about this size.
const GROUP_BYTES: usize = 4 * 1024 * 1024;

/// A summary has a fixed length.
const MAX_PENDING_NAMES: usize = 3;

/// What a backup holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contents {
    pub endpoint_id: EndpointId,
    /// The facility's time at its last change.
    pub as_of: Timestamp,
    /// The end of the facility chain.
    pub head: Head,
    /// The receipts up to here are in archive files.
    pub floor: Head,
    /// Archived receipts whose files the member lacked. It is known only at the backup's end.
    pub archived_missing: u64,
    /// Likewise, artifacts that the member had not copied, or had found damaged.
    pub artifacts_missing: u64,
    /// Likewise, files of history.
    #[serde(skip)]
    pub history_missing: u64,
}

impl Contents {
    /// What it should hold and does not, in words.
    pub fn gaps(&self) -> Option<String> {
        let receipts = self.archived_missing;
        let artifacts = self.artifacts_missing;
        let history = match self.history_missing {
            0 => String::new(),
            files => format!("{files} files of history, "),
        };
        (receipts + artifacts + self.history_missing > 0).then(|| {
            format!(
                "the backup lacks {history}{receipts} archived receipts and {artifacts} artifacts, \
                 which its member did not have"
            )
        })
    }
}

/// What the writer of a backup tells whoever takes it, who cannot read it.
#[derive(Serialize, Deserialize)]
pub struct Summary {
    contents: Contents,
    history_missing: u64,
    /// Of the file.
    pub digest: Digest,
    pub is_encrypted: bool,
    /// The first few of the benches that could not be asked for their newest receipts.
    pub pending: Vec<Name>,
    pub more_pending: usize,
}

impl Summary {
    pub fn lacking(mut self, mut benches: Vec<Name>) -> Self {
        self.more_pending = benches.len().saturating_sub(MAX_PENDING_NAMES);
        benches.truncate(MAX_PENDING_NAMES);
        self.pending = benches;
        self
    }

    pub fn contents(&self) -> Contents {
        Contents {
            history_missing: self.history_missing,
            ..self.contents.clone()
        }
    }
}

/// The CA of the facility that a backup is of.
pub struct Ca {
    pub pem: String,
    /// If the members still held it.
    pub root_key_pem: Option<String>,
}

impl Ca {
    pub fn is_of(&self, root: &RootKey) -> bool {
        Certificate::root_in(&self.pem).is_ok_and(|own| own.der == root.ca().der)
    }
}

#[derive(Serialize, Deserialize)]
enum Part {
    Contents(Contents),
    RootKey {
        certificate_pem: String,
        key_pem: String,
    },
    Row(String, String),
    Run(Box<Run>),
    File(StoredFile, bytes::Bytes),
    ArtifactsMissing(u64),
    End(Digest),
    HistoryMissing(u64),
    Ca(String),
}

/// Follows the parts of a backup, as it is written and as it is read. It checks the record's chain,
/// and counts what is missing.
struct Tally {
    contents: Contents,
    head: Option<Head>,
}

impl Tally {
    fn new(contents: Contents) -> Self {
        let head = (contents.floor.seq > 0).then_some(contents.floor);
        Self { contents, head }
    }

    fn add(&mut self, part: &Part) -> Result<(), StoreError> {
        let contents = &mut self.contents;
        match part {
            Part::End(_) if self.head != Some(contents.head) => {
                return Err(damaged("its record does not reach its end"));
            }
            Part::Run(run) => {
                let head = self.head.get_or_insert(run.after);
                for (_, body) in &run.receipts {
                    head.append(body);
                }
                if *head != run.end {
                    let after = run.after.seq;
                    return Err(damaged(format!(
                        "the record is broken after receipt {after}"
                    )));
                }
            }
            Part::File(StoredFile::Archive { first, last }, _) => {
                let held = last.saturating_add(1).saturating_sub(*first);
                contents.archived_missing = contents.archived_missing.saturating_sub(held);
            }
            Part::ArtifactsMissing(count) => contents.artifacts_missing = *count,
            Part::HistoryMissing(count) => contents.history_missing = *count,
            _ => {}
        }
        Ok(())
    }
}

/// Passes bytes on, and keeps their digest.
struct Outlet<F>(F, Digester);

impl<F: FnMut(Vec<u8>) -> io::Result<()>> Write for Outlet<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.add(bytes);
        (self.0)(bytes.to_vec()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn digest_with(earlier: Digest, part: &[u8]) -> Digest {
    Digest::of_bytes(&[earlier.0, Digest::of_bytes(part).0].concat())
}

fn damaged(why: impl Into<String>) -> StoreError {
    StoreError::Damaged(why.into())
}

/// `logged` is evidence that follows the applied state. It is applied to the backup alone.
pub fn write(
    record: &Record,
    logged: Vec<(Proposal, FacilityTime)>,
    file_store: &FileStore,
    authority: &Authority,
    send: impl FnMut(Vec<u8>) -> io::Result<()>,
) -> Result<Summary, StoreError> {
    let mut outlet = Outlet(send, Digester::default());
    let contents = match authority.backup_recipient() {
        Some(recipient) => {
            let mut encrypted = recipient.encrypt(&mut outlet)?;
            let contents = write_parts(record, logged, file_store, authority, &mut encrypted)?;
            encrypted.finish().map(|_| contents)?
        }
        None => write_parts(record, logged, file_store, authority, &mut outlet)?,
    };
    Ok(Summary {
        history_missing: contents.history_missing,
        contents,
        digest: outlet.1.finish(),
        is_encrypted: !authority.is_root(),
        pending: Vec::new(),
        more_pending: 0,
    })
}

fn write_parts(
    record: &Record,
    logged: Vec<(Proposal, FacilityTime)>,
    file_store: &FileStore,
    authority: &Authority,
    out: &mut dyn Write,
) -> Result<Contents, StoreError> {
    let view = record.0.begin_read()?;
    let rows = view.open_table(ROWS)?;
    let floor = floor_in(&view.open_table(META)?)?;
    let mut machine = load(&rows)?;
    let mut changed = BTreeMap::new();
    let mut runs = Vec::new();
    let stored = machine.state.facility.as_ref().map_or(0, |it| it.head.seq);
    for (batch, at) in logged {
        let effects = machine.apply(batch, at).effects;
        for key in effects.changed {
            changed.insert(serde_json::to_string(&key)?, key);
        }
        runs.extend(effects.runs);
    }
    let state = &machine.state;
    let facility = state
        .facility
        .as_ref()
        .filter(|facility| facility.head.seq > floor.seq);
    let facility =
        facility.ok_or_else(|| io::Error::other("the member has not finished joining"))?;

    let title = format!("{TITLE}{FORMAT}\n").into_bytes();
    let mut digest = Digest::of_bytes(&title);
    out.write_all(&title)?;
    let contents = Contents {
        endpoint_id: facility.genesis.endpoint_id.clone(),
        as_of: state.time,
        head: facility.head,
        floor,
        archived_missing: floor.seq,
        artifacts_missing: 0,
        history_missing: 0,
    };
    let mut tally = Tally::new(contents.clone());
    // Sends one part, and returns the digest of everything sent so far.
    let mut put = |part: Part| -> Result<Digest, StoreError> {
        tally.add(&part)?;
        let bytes = postcard::to_stdvec(&part)?;
        digest = digest_with(digest, &bytes);
        let length = u32::try_from(bytes.len()).map_err(StoreError::of_decoder)?;
        out.write_all(&[&length.to_le_bytes(), &bytes[..]].concat())?;
        Ok(digest)
    };
    put(Part::Contents(contents))?;
    let certificate_pem = authority.ca_pem().to_owned();
    put(match authority.is_root() {
        true => Part::RootKey {
            certificate_pem,
            key_pem: authority.key_pem(),
        },
        false => Part::Ca(certificate_pem),
    })?;
    for row in rows.iter()? {
        let (key, row) = row?;
        if !changed.contains_key(key.value()) {
            put(Part::Row(key.value().to_owned(), row.value().to_owned()))?;
        }
    }
    for (name, key) in changed {
        if let Some(row) = machine.row(&key) {
            put(Part::Row(name, serde_json::to_string(&row)?))?;
        }
    }
    for row in view.open_table(RUNS)?.range(..=stored)? {
        put(Part::Run(Box::new(read_run(row?.1.value())?)))?;
    }
    for run in runs {
        put(Part::Run(Box::new(run)))?;
    }
    // The files are listed after the record was frozen. An archive file is written before its runs
    // leave the record, so every receipt is in the one or the other.
    let checks = FileChecks::new(record, file_store, authority.ca_pem());
    for file in file_store.archives()?.chain(file_store.artifacts()?) {
        let file = file?;
        if !matches!(file, StoredFile::Archive { last, .. } if last > floor.seq)
            && let Some(bytes) = checks.read_whole(file)?
        {
            put(Part::File(file, bytes.into()))?;
        }
    }
    let (mut history_missing, mut has_older) = (0, false);
    for listed in record.history_files()? {
        // Not counted: what has gone for the budget, and losses that have had their own alarm.
        let is_expected = has_older && file_store.lost_for(listed.stored()).is_none();
        let was_here = file_store.has(listed.stored());
        has_older |= was_here;
        match checks.read_whole(listed.stored())? {
            Some(bytes) => put(Part::File(listed.stored(), bytes.into())).map(drop)?,
            None => history_missing += u64::from(was_here || is_expected),
        }
    }
    put(Part::HistoryMissing(history_missing))?;
    let sent = put(Part::ArtifactsMissing(record.count_wanted()?))?;
    put(Part::End(sent))?;
    Ok(tally.contents)
}

/// Checks a backup, and gives the time of its last change. That orders the backups of a facility
/// even if its time has been set back between them.
pub fn last_change(file: impl BufRead, root: Option<&RootKey>) -> Result<FacilityTime, StoreError> {
    let (era_key, mut era) = (serde_json::to_string(&RowKey::Era)?, 0);
    let contents = read(file, root, |_, part| {
        if let Part::Row(key, row) = part
            && key == era_key
            && let Row::Era(stated) = serde_json::from_str::<Row>(&row)?
        {
            era = stated;
        }
        Ok(())
    })?;
    let time = contents.as_of;
    Ok(FacilityTime { era, time })
}

/// Fills an empty store. After an error it holds a part, and must be thrown away.
pub fn load_into(
    store: &Store,
    file: impl BufRead,
    root: Option<&RootKey>,
) -> Result<(Contents, Ca), StoreError> {
    let record = store.machine.record();
    let mut ca = None;
    let mut rows = Vec::new();
    let mut runs = Vec::new();
    let mut held_bytes = 0;
    let contents = read(file, root, |contents, part| {
        match part {
            Part::RootKey {
                certificate_pem: pem,
                key_pem,
            } => {
                let root_key_pem = Some(key_pem);
                ca = Some(Ca { pem, root_key_pem });
            }
            Part::Ca(pem) => {
                let root_key_pem = None;
                ca = Some(Ca { pem, root_key_pem });
            }
            Part::Row(key, row) => rows.push((key, row)),
            Part::Run(run) => {
                held_bytes += run
                    .receipts
                    .iter()
                    .map(|(_, body)| body.len())
                    .sum::<usize>();
                runs.push(*run);
                if held_bytes >= GROUP_BYTES {
                    record.backfill(contents.floor, &std::mem::take(&mut runs))?;
                    held_bytes = 0;
                }
            }
            Part::File(file, bytes) => store_file(&record, &store.file_store, file, &bytes)?,
            Part::Contents(_)
            | Part::ArtifactsMissing(_)
            | Part::HistoryMissing(_)
            | Part::End(_) => {}
        }
        Ok(())
    })?;
    record.backfill(contents.floor, &runs)?;
    store.machine.adopt(&rows)?;
    Ok((
        contents,
        ca.ok_or_else(|| damaged("it lacks the facility's CA"))?,
    ))
}

/// Keeps a sound file from elsewhere.
pub fn store_file(
    record: &Record,
    file_store: &FileStore,
    file: StoredFile,
    bytes: &[u8],
) -> Result<(), StoreError> {
    file_store.put(file, bytes)?;
    record.note_archive(file, bytes)
}

/// It also reads what the `age` program has decrypted.
fn read(
    mut file: impl BufRead,
    root: Option<&RootKey>,
    take: impl FnMut(&Contents, Part) -> Result<(), StoreError>,
) -> Result<Contents, StoreError> {
    if !file.fill_buf()?.starts_with(AGE_TITLE) {
        return read_parts(file, take);
    }
    let needs_key = "it is encrypted; name the facility's root.key with --root-key";
    let root = root.ok_or_else(|| io::Error::other(needs_key))?;
    let plain = root.decrypt(file).map_err(unreadable)?;
    read_parts(BufReader::new(plain), take)
}

fn unreadable(error: io::Error) -> StoreError {
    match error.kind() {
        ErrorKind::InvalidData | ErrorKind::UnexpectedEof => damaged("it is altered or cut short"),
        _ => error.into(),
    }
}

fn read_parts(
    mut file: impl BufRead,
    mut take: impl FnMut(&Contents, Part) -> Result<(), StoreError>,
) -> Result<Contents, StoreError> {
    let mut title = Vec::new();
    file.by_ref()
        .take(32)
        .read_until(b'\n', &mut title)
        .map_err(unreadable)?;
    let format = str::from_utf8(&title).ok();
    let format = format.and_then(|line| line.strip_prefix(TITLE)?.trim_end().parse().ok());
    check_format(
        "the backup",
        format.ok_or_else(|| damaged("`labfabric backup` did not write this"))?,
    )?;

    let mut digest = Digest::of_bytes(&title);
    let Part::Contents(contents) = next_part(&mut file, &mut digest)? else {
        return Err(damaged("it does not begin with its contents"));
    };
    let mut tally = Tally::new(contents);
    loop {
        let before = digest;
        let part = next_part(&mut file, &mut digest)?;
        tally.add(&part)?;
        match part {
            Part::End(stated) if stated == before => return Ok(tally.contents),
            Part::End(_) => return Err(damaged("its content does not match its digest")),
            part => take(&tally.contents, part)?,
        }
    }
}

fn next_part(file: &mut impl Read, digest: &mut Digest) -> Result<Part, StoreError> {
    let mut exactly = |length: u64| {
        let mut bytes = Vec::new();
        file.by_ref()
            .take(length.min(MAX_PART_BYTES))
            .read_to_end(&mut bytes)
            .map_err(unreadable)?;
        (bytes.len() as u64 == length)
            .then_some(bytes)
            .ok_or_else(|| damaged("it is cut short"))
    };
    let length = exactly(4)?
        .into_iter()
        .rfold(0, |length, byte| length << 8 | u64::from(byte));
    let bytes = exactly(length)?;
    *digest = digest_with(*digest, &bytes);
    Ok(postcard::from_bytes(&bytes)?)
}
