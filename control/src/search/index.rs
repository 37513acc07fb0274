//! Blocks in sled. Each change is one atomic batch, together with the mark that describes it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::OnceLock;

use fabric_schemas::DeviceId;
use fabric_schemas::chain::Head;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::block::{Block, Columns, Places, Span, locate, seq_before};
use super::facts::{Term, short_hash};
use crate::store::StoreError;

/// Changes with the keys, the values or the terms. Any other format is rebuilt, even a newer one.
const FORMAT: u32 = 2;
const CACHE_BYTES: u64 = 4 * 1024 * 1024;
/// sled syncs the disk that raft uses at this pace. What a crash loses is indexed again.
const FLUSH_EVERY_MS: u64 = 10_000;

/// Spans form a tree: at each level above the blocks, a node covers 16 of the level below.
pub const SPAN_LEVELS: u8 = 5;
pub const SPAN_LEVEL_BITS: u8 = 4;

pub(super) const MARK_KEY: &[u8] = b"m";
const DEVICE_PREFIX: &[u8] = b"d";

#[derive(Debug, thiserror::Error)]
pub enum IndexError {
    #[error("it {0}")]
    Unfit(&'static str),
    #[error(transparent)]
    Sled(#[from] sled::Error),
    #[error("an entry cannot be read: {0}")]
    Entry(#[from] postcard::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("the record cannot be read: {0}")]
    Record(#[from] StoreError),
}

/// sled panics on some damage, and that must end nothing but the use of the index.
pub fn contained<T>(work: impl FnOnce() -> Result<T, IndexError>) -> Result<T, IndexError> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(IndexError::Unfit("made sled panic")))
}

/// What the index holds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Mark {
    format: u32,
    /// It covers the receipts from here to the end of the block before `next_block`.
    pub first_seq: u64,
    pub next_block: u64,
    /// That of the latest block.
    pub witness: Option<Head>,
    /// Over all other entries. sled passes over damage in silence, and a search would then too.
    checksum: u64,
}

impl Mark {
    pub fn last_seq(&self) -> u64 {
        seq_before(self.next_block)
    }
}

pub struct Index {
    tree: sled::Db,
    mark: Mutex<Mark>,
    /// Why a search gave up on it.
    pub fault: OnceLock<String>,
}

/// Newest block first, because sled seeks forwards more cheaply.
fn posting_key(Term(kind, hash): Term, block: u64) -> Vec<u8> {
    [&[b'p', kind][..], &hash, &(!block).to_be_bytes()].concat()
}

fn columns_key(block: u64) -> Vec<u8> {
    [&b"c"[..], &block.to_be_bytes()].concat()
}

/// A block's terms are listed, so that it can be dropped once its receipts are gone.
fn terms_key(block: u64) -> Vec<u8> {
    [&b"t"[..], &block.to_be_bytes()].concat()
}

fn span_key(level: u8, block: u64) -> Vec<u8> {
    let node = block >> (level * SPAN_LEVEL_BITS);
    [&[b's', level][..], &node.to_be_bytes()].concat()
}

fn weight(key: &[u8], value: &[u8]) -> u64 {
    u64::from_be_bytes(short_hash(&[key, value].concat()))
}

impl Index {
    /// Opens it and checks every entry. An empty one will begin at `first_seq`.
    pub fn open(folder: &Path, first_seq: u64) -> Result<Self, IndexError> {
        let config = (sled::Config::new().path(folder))
            .cache_capacity(CACHE_BYTES)
            .flush_every_ms(Some(FLUSH_EVERY_MS));
        let tree = config.open()?;
        let mark = match tree.get(MARK_KEY)? {
            Some(mark) if postcard::from_bytes(&mark) == Ok(FORMAT) => postcard::from_bytes(&mark)?,
            Some(_) => return Err(IndexError::Unfit("has another format")),
            None => Mark {
                format: FORMAT,
                first_seq,
                next_block: locate(first_seq).0,
                witness: None,
                checksum: 0,
            },
        };
        let mut checksum = 0;
        for entry in tree.iter() {
            let (key, value) = entry?;
            if key != MARK_KEY {
                checksum ^= weight(&key, &value);
            }
        }
        if checksum != mark.checksum {
            return Err(IndexError::Unfit("is damaged"));
        }
        Ok(Self {
            tree,
            mark: Mutex::new(mark),
            fault: OnceLock::new(),
        })
    }

    pub fn mark(&self) -> Mark {
        *self.mark.lock()
    }

    /// Adds the block that is next.
    pub fn add(&self, block: &Block) -> Result<(), IndexError> {
        let (mut change, number) = (self.change(), block.number);
        for (term, places) in &block.postings {
            change.put(posting_key(*term, number), places)?;
        }
        let terms: Vec<_> = block.postings.keys().collect();
        change.put(terms_key(number), &terms)?;
        change.put(columns_key(number), &block.columns)?;
        for level in 0..SPAN_LEVELS {
            let earlier = self.span(level, number)?.unwrap_or(block.span);
            change.put(span_key(level, number), &earlier.with(block.span))?;
        }
        for device in &block.devices {
            change.put([DEVICE_PREFIX, device.as_str().as_bytes()].concat(), device)?;
        }
        (change.mark.next_block, change.mark.witness) = (number + 1, Some(block.witness));
        change.apply()
    }

    pub fn drop_oldest_block(&self) -> Result<(), IndexError> {
        let mut change = self.change();
        let (number, _) = locate(change.mark.first_seq);
        let terms: Vec<Term> = self.get(&terms_key(number))?.unwrap_or_default();
        let postings = terms.into_iter().map(|term| posting_key(term, number));
        let ends_node = |level: &u8| span_key(*level, number) != span_key(*level, number + 1);
        let spans = ((0..SPAN_LEVELS).filter(ends_node)).map(|level| span_key(level, number));
        for key in (postings.chain(spans)).chain([terms_key(number), columns_key(number)]) {
            change.set(key, None)?;
        }
        change.mark.first_seq = seq_before(number + 1) + 1;
        change.apply()
    }

    /// The latest block up to `block` that has the term, and where it has it.
    pub fn posting(&self, term: Term, block: u64) -> Result<Option<(u64, Places)>, IndexError> {
        let mut older = (self.tree).range(posting_key(term, block)..=posting_key(term, 0));
        let Some((key, places)) = older.next().transpose()? else {
            return Ok(None);
        };
        let number = key.last_chunk().ok_or(IndexError::Unfit("is damaged"))?;
        let number = !u64::from_be_bytes(*number);
        Ok(Some((number, postcard::from_bytes(&places)?)))
    }

    /// Of the node at `level` that covers `block`.
    pub fn span(&self, level: u8, block: u64) -> Result<Option<Span>, IndexError> {
        self.get(&span_key(level, block))
    }

    pub fn columns(&self, block: u64) -> Result<Option<Columns>, IndexError> {
        self.get(&columns_key(block))
    }

    /// Every device that it has seen, those of retired benches too.
    pub fn devices(&self) -> Result<Vec<DeviceId>, IndexError> {
        let values = self.tree.scan_prefix(DEVICE_PREFIX).values();
        values.map(|id| Ok(postcard::from_bytes(&id?)?)).collect()
    }

    fn get<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>, IndexError> {
        let value = self.tree.get(key)?;
        Ok(value.map(|it| postcard::from_bytes(&it)).transpose()?)
    }

    fn change(&self) -> Change<'_> {
        Change {
            index: self,
            batch: sled::Batch::default(),
            mark: self.mark(),
        }
    }
}

/// It may set each key once.
struct Change<'a> {
    index: &'a Index,
    batch: sled::Batch,
    mark: Mark,
}

impl Change<'_> {
    fn put(&mut self, key: Vec<u8>, value: &impl Serialize) -> Result<(), IndexError> {
        self.set(key, Some(postcard::to_stdvec(value)?))
    }

    fn set(&mut self, key: Vec<u8>, value: Option<Vec<u8>>) -> Result<(), IndexError> {
        let old = self.index.tree.get(&key)?;
        if old.as_deref() == value.as_deref() {
            return Ok(());
        }
        for value in [old.as_deref(), value.as_deref()].into_iter().flatten() {
            self.mark.checksum ^= weight(&key, value);
        }
        match value {
            Some(value) => self.batch.insert(key, value),
            None => self.batch.remove(key),
        }
        Ok(())
    }

    fn apply(mut self) -> Result<(), IndexError> {
        (self.batch).insert(MARK_KEY, postcard::to_stdvec(&self.mark)?);
        self.index.tree.apply_batch(self.batch)?;
        *self.index.mark.lock() = self.mark;
        Ok(())
    }
}
