//! The record's older end, where runs leave for the archive.

use fabric_control_core::state::Chain;
use fabric_schemas::chain::Head;
use fabric_schemas::{Digest, Timestamp};
use redb::{ReadableDatabase, ReadableTable, WriteTransaction};

use super::{BY_CHAIN, BY_RECEIPT, RUNS, Record, read_run};
use crate::store::{META, StoreError, get_from, put, write};

const FLOOR: &str = "record_floor";

/// The head that the first run follows. Its `seq` is 0 until something has been archived.
pub(in crate::store) fn floor_in(
    meta: &impl ReadableTable<&'static str, &'static [u8]>,
) -> Result<Head, StoreError> {
    let digest = Digest([0; 32]);
    Ok(get_from(meta, FLOOR)?.unwrap_or(Head { seq: 0, digest }))
}

/// Empties a record that is so far behind that the leader has archived all of it. It then starts
/// at the leader's `floor`, and the older receipts arrive as archive files.
pub(super) fn skip_to(transaction: &WriteTransaction, floor: Head) -> Result<(), StoreError> {
    transaction.delete_table(RUNS)?;
    transaction.delete_table(BY_CHAIN)?;
    transaction.delete_table(BY_RECEIPT)?;
    put(transaction, FLOOR, &floor)
}

impl Record {
    pub fn floor(&self) -> Result<Head, StoreError> {
        floor_in(&self.0.begin_read()?.open_table(META)?)
    }

    /// The head that a bench's first retained receipt follows.
    pub fn start_of(&self, chain: &Chain) -> Result<Head, StoreError> {
        let first = self.run_after(Some(chain.id), 0)?;
        Ok(first.map_or(chain.head, |run| run.start(Some(chain.id))))
    }

    /// The head after the last run that was recorded before `time`, if the record has one.
    pub fn head_before(&self, time: Timestamp) -> Result<Option<Head>, StoreError> {
        let (mut low, mut high, mut found) = (self.floor()?.seq, self.len()?, None);
        while low < high
            && let Some(run) = self.run_after(None, low + (high - low) / 2)?
        {
            match run.at < time {
                true => (low, found) = (run.end.seq, Some(run.end)),
                false => high = run.after.seq.min(high - 1),
            }
        }
        Ok(found)
    }

    /// Drops the runs up to `head`, which are in an archive file now. The ids of facility stops
    /// stay, because a bench may offer a stop again after any time.
    pub fn drop_through(&self, head: Head) -> Result<(), StoreError> {
        write(&self.0, |transaction| {
            if floor_in(&transaction.open_table(META)?)?.seq >= head.seq {
                return Ok(());
            }
            let mut runs = transaction.open_table(RUNS)?;
            let mut by_chain = transaction.open_table(BY_CHAIN)?;
            let mut by_receipt = transaction.open_table(BY_RECEIPT)?;
            for row in runs.extract_if(..=head.seq, |_, _| true)? {
                let run = read_run(row?.1.value())?;
                if let Some(span) = run.bench {
                    by_chain.remove((span.chain.0, span.end.seq))?;
                }
                for (id, _) in run.receipts {
                    by_receipt.remove(id.as_u128())?;
                }
            }
            put(transaction, FLOOR, &head)
        })
    }
}
