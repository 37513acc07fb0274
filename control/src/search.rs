//! Searching the record, with the help of an index that is derived from it.
//!
//! The index only rules receipts out. Whatever it leaves, and whatever it does not cover, is read
//! from the record and checked there. So a missing or broken index costs time, never a result.
//!
//! `facts` says what matches. `block` sums up 256 receipts, `index` stores such blocks in sled,
//! and `keeper` adds them behind raft. `filter` reads the index, and `walk` reads the record.

mod block;
mod facts;
mod filter;
mod index;
mod keeper;
#[cfg(test)]
mod tests;
mod walk;

use std::sync::Arc;

use fabric_control_core::state::Run;
use fabric_facade::methods::SearchEvidence;
use parking_lot::RwLock;

use self::index::Index;
pub use self::keeper::Keeper;
pub use self::walk::{Page, Sight, Visitor, fetch};
use crate::store::{MachineStore, Record, StoreError};

/// What searching needs of the record.
pub trait Runs {
    /// The run with the receipt that follows `seq`, or the oldest run if that has been archived.
    fn after(&self, seq: u64) -> Result<Option<Run>, StoreError>;

    fn last_seq(&self) -> Result<u64, StoreError>;

    /// The last that a crash would leave. An index that went further would have to be rebuilt.
    fn synced_seq(&self) -> Result<u64, StoreError> {
        self.last_seq()
    }

    /// None if it holds no receipt.
    fn first_seq(&self) -> Result<Option<u64>, StoreError> {
        Ok(self.after(0)?.map(|run| run.after.seq + 1))
    }
}

impl Runs for Record {
    fn after(&self, seq: u64) -> Result<Option<Run>, StoreError> {
        self.run_after(None, seq)
    }

    fn last_seq(&self) -> Result<u64, StoreError> {
        self.len()
    }
}

impl Runs for MachineStore {
    fn after(&self, seq: u64) -> Result<Option<Run>, StoreError> {
        self.record().after(seq)
    }

    fn last_seq(&self) -> Result<u64, StoreError> {
        self.record().last_seq()
    }

    fn synced_seq(&self) -> Result<u64, StoreError> {
        let facility = self.synced_views().borrow().state.facility.clone();
        Ok(facility.map_or(0, |it| it.head.seq))
    }
}

/// The index, while there is one. Only its [`Keeper`] changes it.
#[derive(Clone, Default)]
pub struct Search(Arc<RwLock<Option<Index>>>);

impl Search {
    /// The matches from `top` downwards, as far as one call's work reaches. It reads the disk.
    pub fn page(
        &self,
        runs: &impl Runs,
        query: &SearchEvidence,
        sight: Sight<'_>,
        top: u64,
    ) -> Result<Page, StoreError> {
        walk::page(runs, self.0.read().as_ref(), query, sight, top, None)
    }

    /// As [`Self::page`], but the matches go to `visitor`, and the page holds none.
    pub fn walk(
        &self,
        runs: &impl Runs,
        query: &SearchEvidence,
        sight: Sight<'_>,
        top: u64,
        visitor: Visitor<'_>,
    ) -> Result<Page, StoreError> {
        walk::page(
            runs,
            self.0.read().as_ref(),
            query,
            sight,
            top,
            Some(visitor),
        )
    }
}
