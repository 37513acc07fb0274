//! The unit of the index: a fixed stretch of the facility chain, summed up.
//!
//! Neighbouring receipts share most of their terms, so a block costs a few keys and not a few
//! for each receipt. Only whole blocks are stored, so no entry is ever written twice.

use std::collections::{BTreeMap, BTreeSet};

use fabric_schemas::DeviceId;
use fabric_schemas::chain::Head;
use serde::{Deserialize, Serialize};

use super::Runs;
use super::facts::{Facts, Term, fingerprint};
use crate::store::StoreError;

pub const BLOCK_RECEIPTS: u64 = 256;

/// The block that holds the receipt `seq`, and the receipt's place in it.
pub fn locate(seq: u64) -> (u64, usize) {
    let before = seq.saturating_sub(1);
    (before / BLOCK_RECEIPTS, (before % BLOCK_RECEIPTS) as usize)
}

/// The `seq` of the receipt just before a block.
pub fn seq_before(block: u64) -> u64 {
    block * BLOCK_RECEIPTS
}

/// Some of a block's receipts, a bit for each.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Places([u8; BLOCK_RECEIPTS as usize / 8]);

impl Places {
    pub const ALL: Self = Self([u8::MAX; _]);

    pub fn add(&mut self, place: usize) {
        self.0[place / 8] |= 1 << (place % 8);
    }

    pub fn has(&self, place: usize) -> bool {
        self.0[place / 8] & (1 << (place % 8)) != 0
    }

    pub fn and(self, other: Self) -> Self {
        Self(std::array::from_fn(|n| self.0[n] & other.0[n]))
    }

    pub fn or(self, other: Self) -> Self {
        Self(std::array::from_fn(|n| self.0[n] | other.0[n]))
    }
}

/// The earliest and the latest time in some blocks. A bench that was away ships its receipts
/// late, so times do not rise with `seq`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Span {
    pub earliest_ms: u64,
    pub latest_ms: u64,
}

impl Span {
    pub fn with(self, other: Self) -> Self {
        Self {
            earliest_ms: self.earliest_ms.min(other.earliest_ms),
            latest_ms: self.latest_ms.max(other.latest_ms),
        }
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.earliest_ms <= other.latest_ms && other.earliest_ms <= self.latest_ms
    }
}

/// What differs from one receipt to the next, in the order of their places.
#[derive(Serialize, Deserialize)]
pub struct Columns {
    pub earliest_ms: u64,
    /// Milliseconds after `earliest_ms`, and the command id's fingerprint.
    pub rows: Vec<(u64, u16)>,
}

pub struct Block {
    pub number: u64,
    pub postings: BTreeMap<Term, Places>,
    pub devices: BTreeSet<DeviceId>,
    pub span: Span,
    pub columns: Columns,
    /// The end of the run that holds its last receipt. Only this record passes through there.
    pub witness: Head,
}

impl Block {
    /// None unless the record holds the block's last receipt. Its first may have been archived.
    pub fn read(runs: &impl Runs, number: u64) -> Result<Option<Self>, StoreError> {
        let (mut postings, mut devices) = (BTreeMap::<_, Places>::new(), BTreeSet::new());
        let mut rows = vec![None; BLOCK_RECEIPTS as usize];
        let (mut done, end) = (seq_before(number), seq_before(number + 1));
        let witness = loop {
            let Some(run) = runs.after(done)?.filter(|run| run.after.seq < end) else {
                return Ok(None);
            };
            let numbered = (run.after.seq + 1..=end).zip(&run.receipts);
            for (seq, (_, body)) in numbered.filter(|(seq, _)| *seq > done) {
                let (facts, (_, place)) = (Facts::of(body), locate(seq));
                (facts.terms()).for_each(|term| postings.entry(term).or_default().add(place));
                let command = facts.command_id.map_or(0, fingerprint);
                rows[place] = Some((facts.accepted_at.as_ms(), command));
                devices.extend(facts.device_id);
            }
            done = run.end.seq.max(done + 1);
            if done >= end {
                break run.end;
            }
        };
        let times = || rows.iter().flatten().map(|(at_ms, _)| *at_ms);
        let earliest_ms = times().min().unwrap_or_default();
        let span = Span {
            earliest_ms,
            latest_ms: times().max().unwrap_or_default(),
        };
        let rows = rows.into_iter().map(|row| row.unwrap_or((earliest_ms, 0)));
        let rows = rows.map(|(at_ms, command)| (at_ms - earliest_ms, command));
        let columns = Columns {
            earliest_ms,
            rows: rows.collect(),
        };
        Ok(Some(Self {
            number,
            postings,
            devices,
            span,
            columns,
            witness,
        }))
    }
}
