//! The facility's record on disk: runs of receipts, from the end of the archive on.
//!
//! It may reach past the applied state while a member is being sent a snapshot. Everything in
//! it is committed, so applying those entries later finds the same runs in place.

mod attachments;
mod history;
mod labels;
mod retention;

use std::sync::Arc;

use fabric_control_core::state::Run;
use fabric_evidence::packed;
use fabric_schemas::chain::Head;
use fabric_schemas::{Digest, ReceiptId, StopId};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};

pub use self::history::ListedFile;
pub(super) use self::retention::floor_in;
use super::{META, StoreError, write};

/// By the facility `seq` of the run's last receipt, to which the other tables point.
pub(super) const RUNS: TableDefinition<u64, &[u8]> = TableDefinition::new("runs");
/// By a bench's chain, and the `seq` there of the run's last receipt.
const BY_CHAIN: TableDefinition<([u8; 32], u64), u64> = TableDefinition::new("runs_by_chain");
const BY_RECEIPT: TableDefinition<u128, u64> = TableDefinition::new("runs_by_receipt");
const BY_STOP: TableDefinition<u128, u64> = TableDefinition::new("runs_by_stop");

/// Every stored run begins with this, to say that the rest is compressed.
const PACKED: &[u8] = &[0, 0];
/// Far above any run, so only damage meets it.
const MAX_RUN_BYTES: usize = 64 * 1024 * 1024;

/// From a row of [`RUNS`].
pub(super) fn read_run(stored: &[u8]) -> Result<Run, StoreError> {
    let run = stored.strip_prefix(PACKED);
    let run = run.ok_or_else(|| StoreError::Damaged("a run has no header".to_owned()))?;
    packed::unpack(run, MAX_RUN_BYTES).map_err(StoreError::Damaged)
}

/// Adds the runs that continue the record, and passes over those that it has.
/// Returns the `seq` of its last receipt.
pub(super) fn extend(transaction: &WriteTransaction, runs: &[Run]) -> Result<u64, StoreError> {
    let mut table = transaction.open_table(RUNS)?;
    let mut by_chain = transaction.open_table(BY_CHAIN)?;
    let mut by_receipt = transaction.open_table(BY_RECEIPT)?;
    let mut by_stop = transaction.open_table(BY_STOP)?;
    let floor = floor_in(&transaction.open_table(META)?)?;
    let mut last = table.last()?.map_or(floor.seq, |(seq, _)| seq.value());
    attachments::note(transaction, runs.iter().flat_map(|run| &run.attachments))?;
    let of_benches = runs.iter().filter(|run| run.bench.is_some());
    let bodies =
        of_benches.flat_map(|run| run.receipts.iter().map(|it| (it.1.as_str(), Some(run.at))));
    history::note(transaction, bodies)?;
    for run in runs {
        if run.after.seq != last {
            continue;
        }
        last = run.end.seq;
        table.insert(last, &*[PACKED, &packed::pack(run)].concat())?;
        if let Some(span) = &run.bench {
            by_chain.insert((span.chain.0, span.end.seq), last)?;
        }
        if let Some(stop) = run.stop_id {
            by_stop.insert(stop.as_u128(), last)?;
        }
        for (id, _) in &run.receipts {
            // A bench cannot redirect the id of a receipt that is in the record already.
            if by_receipt.get(id.as_u128())?.is_none() {
                by_receipt.insert(id.as_u128(), last)?;
            }
        }
    }
    Ok(last)
}

#[derive(Clone)]
pub struct Record(pub(super) Arc<Database>);

impl Record {
    /// Takes committed runs from a record that starts at `floor`. Returns the `seq` of this
    /// record's last receipt.
    pub fn backfill(&self, floor: Head, runs: &[Run]) -> Result<u64, StoreError> {
        write(&self.0, |transaction| {
            if extend(transaction, &[])? < floor.seq {
                retention::skip_to(transaction, floor)?;
            }
            extend(transaction, runs)
        })
    }

    /// The run with the receipt that follows `seq` in the facility chain, or in a bench's `chain`.
    /// If that receipt has been archived, the first run that has not.
    pub fn run_after(&self, chain: Option<Digest>, seq: u64) -> Result<Option<Run>, StoreError> {
        let transaction = self.0.begin_read()?;
        let next = seq.saturating_add(1);
        let key = match chain {
            None => next,
            Some(Digest(chain)) => {
                let table = transaction.open_table(BY_CHAIN)?;
                let first = table.range((chain, next)..=(chain, u64::MAX))?.next();
                match first.transpose()? {
                    Some((_, key)) => key.value(),
                    None => return Ok(None),
                }
            }
        };
        let table = transaction.open_table(RUNS)?;
        let first = table.range(key..)?.next().transpose()?;
        first.map(|(_, run)| read_run(run.value())).transpose()
    }

    /// The `seq` of its last receipt.
    pub fn len(&self) -> Result<u64, StoreError> {
        let transaction = self.0.begin_read()?;
        let (table, floor) = (
            transaction.open_table(RUNS)?,
            floor_in(&transaction.open_table(META)?)?,
        );
        let last = table.last()?;
        Ok(last.map_or(floor.seq, |(seq, _)| seq.value()))
    }

    /// The runs that follow `seq`, until they fill `max_bytes`.
    pub fn runs_after(&self, mut seq: u64, max_bytes: usize) -> Result<Vec<Run>, StoreError> {
        let (mut runs, mut bytes) = (Vec::new(), 0);
        while bytes < max_bytes
            && let Some(run) = self.run_after(None, seq)?
        {
            bytes += run
                .receipts
                .iter()
                .map(|(_, body)| body.len())
                .sum::<usize>();
            seq = run.end.seq;
            runs.push(run);
        }
        Ok(runs)
    }

    /// The run that holds a receipt, and the receipt's position in it.
    pub fn find(&self, id: ReceiptId) -> Result<Option<(Run, usize)>, StoreError> {
        let Some(last) = self.look_up(BY_RECEIPT, id.as_u128())? else {
            return Ok(None);
        };
        Ok(self.run_after(None, last - 1)?.and_then(|run| {
            let position = run.receipts.iter().position(|(held, _)| *held == id)?;
            Some((run, position))
        }))
    }

    /// The place of the latest of the cluster's own receipts that names this stop.
    pub fn seq_of_stop(&self, id: StopId) -> Result<Option<u64>, StoreError> {
        self.look_up(BY_STOP, id.as_u128())
    }

    /// Whether the facility chain, or a bench's `chain`, passes through `head`.
    pub fn passes(&self, chain: Option<Digest>, head: Head) -> Result<bool, StoreError> {
        Ok(self.digest_at(chain, head.seq)? == Some(head.digest))
    }

    /// The digest that the facility chain, or a bench's `chain`, has at `seq`.
    pub fn digest_at(&self, chain: Option<Digest>, seq: u64) -> Result<Option<Digest>, StoreError> {
        let Some(run) = self.run_after(chain, seq.saturating_sub(1))? else {
            return Ok(None);
        };
        let mut at = run.start(chain);
        for (_, body) in &run.receipts {
            if at.seq < seq {
                at.append(body);
            }
        }
        Ok((at.seq == seq).then_some(at.digest))
    }

    fn look_up(
        &self,
        index: TableDefinition<u128, u64>,
        id: u128,
    ) -> Result<Option<u64>, StoreError> {
        let table = self.0.begin_read()?.open_table(index)?;
        let found = table.get(id)?;
        Ok(found.map(|last| last.value()))
    }
}
