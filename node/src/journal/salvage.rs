//! Builds a sound journal from whatever can still be read of a damaged one.
//!
//! It does not open the damaged database. It searches the files' bytes for frames, each of which
//! has its own checksum, and derives the indexes anew. Receipts keep their places in the chain, so a
//! lost one leaves a gap, which the facility's record can fill.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use fabric_evidence::Genesis;
use fabric_node_core::{Filing, Intent};
use fabric_schemas::chain::{Head, Link};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Digest, Timestamp};
use fabric_storage::Damage;
use redb::ReadableTable;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::disk::{DATABASE, Disk, File, LOG_FILES};
use super::documents::{Document, FLOOR, FORKED, GENESIS, INCIDENT, Key, Kind, POSITION};
use super::documents::{Position, REVOKED, WITNESSED};
use super::entry::{Group, ReceiptRow};
use super::frames::{self, Framed, Scan};
use super::tables::Tables;
use super::{Filed, Incident, JournalError, Record, draft};

/// The receipts that the facility's record has and the journal lacks, on their way into it.
pub const RECALLED: &str = "journal.recalled";

/// Where a frame is. Only the log's are few enough to be held in memory.
enum Place {
    File(usize, Range<u64>),
    Memory(Vec<u8>),
}

/// What a rebuild came to, in receipts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Counts {
    /// Taken from the facility's record.
    pub restored: u64,
    pub lost: u64,
    /// They followed a lost one, and so have a new place in the chain.
    pub moved: u64,
}

/// What the facility's record holds of the chain.
#[derive(Clone, Copy)]
pub struct RecordedSpan {
    /// It has archived the receipts up to this `seq`.
    pub archived: u64,
    pub end: Head,
}

pub struct Salvage {
    files: Vec<File>,
    genesis: Option<Genesis>,
    /// The furthest that anything shows the journal to have come.
    position: Option<Position>,
    /// The newest copy of each, with the number of its group.
    documents: BTreeMap<Key, (u64, Place)>,
    receipts: BTreeMap<u64, Place>,
}

impl Salvage {
    /// It only reads.
    pub fn scan(disk: &dyn Disk) -> Result<Self, JournalError> {
        let mut salvage = Self {
            files: Vec::new(),
            genesis: None,
            position: None,
            documents: BTreeMap::new(),
            receipts: BTreeMap::new(),
        };
        for name in [DATABASE, LOG_FILES[0], LOG_FILES[1]] {
            if let Some(file) = disk.open(name)? {
                salvage.scan_file(&file)?;
                salvage.files.push(file);
            }
        }
        Ok(salvage)
    }

    fn scan_file(&mut self, file: &File) -> Result<(), JournalError> {
        for found in Scan::of(&**file)? {
            let place = Place::File(self.files.len(), found.range.clone());
            if let Some(row) = found.read::<ReceiptRow>()? {
                self.reach(0, 0, head_of(row.link));
                self.receipts.insert(row.link.seq, place);
            } else if let Some(group) = found.read::<Group>()? {
                self.add_group(&group)?;
            } else if let Some(document) = found.read::<Document>()? {
                if document.key == Key::fact(GENESIS) {
                    let named: Genesis = document.parse()?;
                    // A log's first frame says whose it is.
                    if *self.genesis.get_or_insert_with(|| named.clone()) != named {
                        return Ok(());
                    }
                }
                self.add_document(&document, place)?;
            }
        }
        Ok(())
    }

    pub fn add_group(&mut self, group: &Group) -> Result<(), JournalError> {
        let (links, head) = group.links();
        self.reach(group.number, group.running_ms, head);
        let mut documents = Vec::from_iter(group.ledger_documents());
        for (record, link) in group.records.iter().zip(links) {
            documents.extend(record.documents(group.number));
            if let (Record::Receipt(filed), Some(link)) = (record, link) {
                let row = ReceiptRow {
                    link,
                    filing: Some(filed.filing),
                    body: filed.body.clone(),
                };
                (self.receipts).insert(link.seq, Place::Memory(frames::encode(&row)?));
            }
        }
        for document in documents {
            self.add_document(&document, Place::Memory(frames::encode(&document)?))?;
        }
        Ok(())
    }

    fn add_document(&mut self, document: &Document, place: Place) -> Result<(), JournalError> {
        if document.key == Key::fact(POSITION) {
            let position: Position = document.parse()?;
            self.reach(position.number, position.running_ms, position.head);
        }
        let held = self.documents.get(&document.key);
        if held.is_none_or(|(group, _)| *group <= document.group) {
            (self.documents).insert(document.key.clone(), (document.group, place));
        }
        Ok(())
    }

    /// Notes that the journal had come at least this far.
    pub fn reach(&mut self, number: u64, running_ms: u64, head: Head) {
        let position = self.position.get_or_insert(Position {
            number,
            running_ms,
            head,
        });
        position.number = position.number.max(number);
        position.running_ms = position.running_ms.max(running_ms);
        if head.seq > position.head.seq {
            position.head = head;
        }
    }

    /// The chain's genesis. If no copy is left, the chain cannot go on: `new` begins another, which
    /// is a fork. Call this before anything that follows.
    pub fn genesis_or(&mut self, new: &Genesis) -> Result<Genesis, JournalError> {
        if self.genesis.is_none() {
            let forked = Document::fact(FORKED, 0, &true);
            self.add_document(&forked, Place::Memory(frames::encode(&forked)?))?;
        }
        Ok(self.genesis.get_or_insert_with(|| new.clone()).clone())
    }

    pub fn position(&self, genesis: &Genesis) -> Position {
        let newest = self.documents.values().map(|(group, _)| *group).max();
        let mut position = self.position.unwrap_or(Position {
            number: 0,
            running_ms: 0,
            head: genesis.head(),
        });
        position.number = position.number.max(newest.unwrap_or(0));
        position
    }

    fn load<T: Framed>(&self, place: &Place) -> Result<T, JournalError> {
        match place {
            Place::Memory(frame) => frames::decode(frame),
            Place::File(file, range) => {
                let mut frame = vec![0; (range.end - range.start) as usize];
                self.files[*file].read(range.start, &mut frame)?;
                frames::decode(&frame)
            }
        }
    }

    pub fn fact<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, JournalError> {
        let found = self.documents.get(&Key::fact(name));
        let parse = |(_, place): &(u64, Place)| self.load::<Document>(place)?.parse();
        found.map(parse).transpose()
    }

    fn documents_of(&self, kind: Kind) -> impl Iterator<Item = Result<Document, JournalError>> {
        let found = self.documents.iter().filter(move |it| it.0.kind == kind);
        found.map(|(_, (_, place))| self.load(place))
    }

    /// What a bench starts from while its disk takes no new journal.
    pub fn recovered(&self) -> Result<fabric_node_core::Recovered, JournalError> {
        let mut recovered = fabric_node_core::Recovered {
            revoked: self.fact(REVOKED)?.unwrap_or_default(),
            witnessed: self.fact(WITNESSED)?,
            ..Default::default()
        };
        for ledger in self.documents_of(Kind::Ledger) {
            let ledger = ledger?;
            (recovered.ledgers).insert(ledger.key.device()?, ledger.parse()?);
        }
        Ok(recovered)
    }

    /// Writes the new journal's drafts. With `recorded`, it takes in [`RECALLED`] and continues the
    /// facility's record with no gap.
    pub fn draft(
        &mut self,
        disk: &dyn Disk,
        genesis: &Genesis,
        incident: &mut Incident,
        recorded: Option<RecordedSpan>,
    ) -> Result<(Position, Counts), JournalError> {
        let before = self.position(genesis);
        let floor = self.fact(FLOOR)?.unwrap_or_else(|| genesis.head());
        let mut counts = Counts::default();
        let unrecorded = match recorded {
            Some(recorded) => self.merge_record(disk, recorded.end, &mut counts)?,
            None => Vec::new(),
        };
        let position = draft::write(disk, genesis, |tables| {
            for kind in [Kind::Fact, Kind::Ledger, Kind::Kept] {
                (self.documents_of(kind)).try_for_each(|document| tables.put(document?))?;
            }
            let mut chain = Chain::from(floor, genesis.created_at);
            for place in self.receipts.range(floor.seq + 1..).map(|(_, place)| place) {
                chain.file(self.load(place)?, tables)?;
            }
            chain.skip_to(recorded.map_or(before.head, |it| it.end));
            if let Some(recorded) = recorded {
                // The only gaps that may be left are of receipts that the facility has archived.
                if chain.unbroken_from.seq > recorded.archived.max(floor.seq) {
                    let problem = "it has lost receipts during the recovery";
                    return Err(Damage::new(&disk.path(DATABASE), problem).into());
                }
                tables.put(Document::fact(FLOOR, before.number, &chain.unbroken_from))?;
                incident.whole_until = chain.newest_at;
                for place in &unrecorded {
                    let mut row: ReceiptRow = self.load(place)?;
                    let link = { chain.head }.append(&row.body);
                    counts.moved += u64::from(link != std::mem::replace(&mut row.link, link));
                    chain.file(row, tables)?;
                }
                counts.lost = before.head.seq.saturating_sub(chain.head.seq);
            } else {
                incident.whole_until = chain.first_gap_at.unwrap_or(chain.newest_at);
                incident.ended_at = chain.newest_at;
            }
            self.put_open_intents(tables)?;
            tables.put(Document::fact(INCIDENT, before.number, incident))?;
            Ok(Position {
                head: chain.head,
                ..before
            })
        })?;
        Ok((position, counts))
    }

    /// Gives the record's receipts their places. Returns the journal's own that the record lacks.
    fn merge_record(
        &mut self,
        disk: &dyn Disk,
        recorded: Head,
        counts: &mut Counts,
    ) -> Result<Vec<Place>, JournalError> {
        let file = disk.open(RECALLED)?.ok_or(JournalError::Closed)?;
        let (mut own, mut recalled) = (Vec::new(), HashSet::new());
        for found in Scan::of(&*file)? {
            if let Some(row) = found.read::<ReceiptRow>()? {
                counts.restored += 1;
                recalled.insert(Digest::of_bytes(row.body.as_bytes()));
                let place = Place::File(self.files.len(), found.range);
                // If the journal had lost its end, it has gone on from too early a place.
                own.extend(self.receipts.insert(row.link.seq, place));
            }
        }
        self.files.push(file);
        own.extend(self.receipts.split_off(&(recorded.seq + 1)).into_values());
        let mut unrecorded = Vec::new();
        for place in own {
            let row: ReceiptRow = self.load(&place)?;
            if !recalled.contains(&Digest::of_bytes(row.body.as_bytes())) {
                unrecorded.push(place);
            }
        }
        Ok(unrecorded)
    }

    /// The files also hold intents that were closed long ago. If such an intent's receipt is lost,
    /// it is open again, and its command's outcome becomes unknown.
    fn put_open_intents(&self, tables: &mut Tables) -> Result<(), JournalError> {
        for document in self.documents_of(Kind::Intent) {
            let document = document?;
            let Key { name, command, .. } = &document.key;
            let receipt_id = document.parse::<Intent>()?.receipt.receipt_id;
            let is_closed = tables.outcomes.get((name.as_str(), *command))?.is_some()
                || tables.receipt_ids.get(receipt_id.as_u128())?.is_some();
            if !is_closed {
                tables.put(document)?;
            }
        }
        Ok(())
    }
}

fn head_of(link: Link) -> Head {
    Head {
        seq: link.seq,
        digest: link.digest,
    }
}

/// The chain as far as it has been filed, and its gaps.
struct Chain {
    head: Head,
    /// The head after the last gap.
    unbroken_from: Head,
    newest_at: Timestamp,
    /// `newest_at` as it was at the first gap.
    first_gap_at: Option<Timestamp>,
}

impl Chain {
    fn from(floor: Head, began_at: Timestamp) -> Self {
        Self {
            head: floor,
            unbroken_from: floor,
            newest_at: began_at,
            first_gap_at: None,
        }
    }

    fn skip_to(&mut self, head: Head) {
        if head != self.head {
            (self.head, self.unbroken_from) = (head, head);
            self.first_gap_at.get_or_insert(self.newest_at);
        }
    }

    fn file(&mut self, row: ReceiptRow, tables: &mut Tables) -> Result<(), JournalError> {
        self.skip_to(Head {
            seq: row.link.seq - 1,
            digest: row.link.prev_digest,
        });
        let receipt: Receipt = serde_json::from_str(row.link.attach(&row.body)?.get())?;
        self.head = head_of(row.link);
        self.newest_at = self.newest_at.max(receipt.accepted_at);
        let filing = row.filing.unwrap_or_else(|| presumed_filing(&receipt));
        tables.file(&Filed::new(&receipt, row.body, filing), row.link)
    }
}

/// As a new chain does with earlier ones, it takes each receipt but a refusal to hold its command id.
fn presumed_filing(receipt: &Receipt) -> Filing {
    match receipt.status {
        Status::Rejected => Filing::Refusal,
        _ if receipt.vendor.fabric.stop_id.is_some() => Filing::Stop,
        _ => Filing::Outcome,
    }
}
