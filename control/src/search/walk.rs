//! One page of a search: down the facility chain, checking each candidate against the record.

use std::collections::BTreeSet;

use fabric_control_core::state::Run;
use fabric_facade::methods::{DEFAULT_SEARCH_LIMIT, SearchEvidence};
use fabric_schemas::chain::Link;
use fabric_schemas::{DeviceId, RawJson};

use super::Runs;
use super::facts::Facts;
use super::filter::IndexFilter;
use super::index::{Index, IndexError, contained};
use crate::store::StoreError;

/// Receipts checked and look-ups in the index, together, after which a page ends.
pub(super) const MAX_STEPS: usize = 4096;
const MAX_READ_BYTES: usize = 32 * 1024 * 1024;
const MAX_FOUND_BYTES: usize = 4 * 1024 * 1024;

/// Whether the caller may see a device's receipts.
pub type Sight<'a> = &'a dyn Fn(&DeviceId) -> bool;

/// Takes a match's `seq` and body, in place of the page.
pub type Visitor<'a> = &'a mut dyn FnMut(u64, &str);

pub struct Page {
    pub receipts: Vec<RawJson>,
    pub cursor: Option<u64>,
    /// None if the record holds no receipt.
    pub first_seq: Option<u64>,
    /// None if there is no index.
    pub indexed_seq: Option<u64>,
    /// How much of [`MAX_STEPS`] it took.
    pub steps: usize,
}

pub fn page(
    runs: &impl Runs,
    index: Option<&Index>,
    query: &SearchEvidence,
    sight: Sight<'_>,
    top: u64,
    mut visitor: Option<Visitor<'_>>,
) -> Result<Page, StoreError> {
    // The mark comes first, so that all that is read later covers at least as much.
    let mark = index.map(Index::mark);
    let mut first_seq = runs.first_seq()?;
    let mut filter =
        index.and_then(|index| trusting(index, || IndexFilter::new(index, query, sight)));
    let (mut reader, mut receipts) = (Reader::default(), Vec::new());
    let (mut seq, mut steps, mut found_bytes) = (top, 0, 0);
    let limit = query.limit.unwrap_or(DEFAULT_SEARCH_LIMIT);
    let is_left = |seq, first_seq: Option<u64>| first_seq.is_some_and(|first| seq >= first);
    while is_left(seq, first_seq)
        && receipts.len() < limit
        && steps < MAX_STEPS
        && found_bytes < MAX_FOUND_BYTES
        && reader.bytes < MAX_READ_BYTES
    {
        if let (Some(index), Some(mark), Some(filtering)) = (index, mark, &mut filter)
            && (mark.first_seq..=mark.last_seq()).contains(&seq)
        {
            let lower = trusting(index, || filtering.lower(seq));
            steps += std::mem::take(&mut filtering.look_ups);
            match lower {
                Some(lower) if lower < seq => {
                    seq = lower.max(mark.first_seq - 1);
                    continue;
                }
                Some(_) => {}
                None => filter = None,
            }
        }
        steps += 1;
        let Some(body) = reader.body(runs, seq)? else {
            first_seq = Some(seq + 1);
            break;
        };
        let facts = Facts::of(body);
        if facts.meet(query) && facts.device_id.as_ref().is_some_and(sight) {
            found_bytes += body.len();
            match &mut visitor {
                Some(visit) => visit(seq, body),
                None => receipts.extend(reader.linked(seq)?),
            }
        }
        seq -= 1;
    }
    // Blocks that were archived and dropped meanwhile have not been searched.
    if index.is_some_and(|index| Some(index.mark().first_seq) > first_seq) {
        first_seq = runs.first_seq()?;
    }
    Ok(Page {
        receipts,
        cursor: is_left(seq, first_seq).then_some(seq),
        first_seq,
        indexed_seq: filter.and(mark).map(|mark| mark.last_seq()),
        steps,
    })
}

/// Visits those of the receipts with these numbers that are still in the record.
pub fn fetch(
    runs: &impl Runs,
    numbers: &BTreeSet<u64>,
    mut visit: impl FnMut(u64, &str),
) -> Result<(), StoreError> {
    let mut reader = Reader::default();
    for &seq in numbers {
        if let Some(body) = reader.body(runs, seq)? {
            visit(seq, body);
        }
    }
    Ok(())
}

/// After a fault the search goes on without the index, and its keeper rebuilds it.
fn trusting<T>(index: &Index, work: impl FnOnce() -> Result<T, IndexError>) -> Option<T> {
    if index.fault.get().is_some() {
        return None;
    }
    let condemn = |error: IndexError| index.fault.get_or_init(|| error.to_string());
    contained(work).map_err(condemn).ok()
}

/// Holds one run at a time.
#[derive(Default)]
struct Reader {
    run: Option<Run>,
    /// Those of the run's first receipts, as far as they were needed.
    links: Vec<Link>,
    bytes: usize,
}

impl Reader {
    /// None if the receipt has left the record.
    fn body(&mut self, runs: &impl Runs, seq: u64) -> Result<Option<&str>, StoreError> {
        if self.held(seq).is_none() {
            self.run = runs.after(seq - 1)?;
            self.links.clear();
            let receipts = self.run.iter().flat_map(|run| &run.receipts);
            self.bytes += receipts.map(|(_, body)| body.len()).sum::<usize>();
        }
        Ok(self.held(seq).map(|(run, place)| &*run.receipts[place].1))
    }

    fn held(&self, seq: u64) -> Option<(&Run, usize)> {
        let run = self.run.as_ref()?;
        let place = usize::try_from(seq.checked_sub(run.after.seq + 1)?).ok()?;
        (place < run.receipts.len()).then_some((run, place))
    }

    /// The receipt whose body was read last, with its link in the facility chain.
    fn linked(&mut self, seq: u64) -> Result<Option<RawJson>, StoreError> {
        let (Some((_, place)), Some(run)) = (self.held(seq), &self.run) else {
            return Ok(None);
        };
        if self.links.len() <= place {
            let mut head = run.after;
            let bodies = run.receipts[..=place].iter();
            self.links = bodies.map(|(_, body)| head.append(body)).collect();
        }
        Ok(Some(self.links[place].attach(&run.receipts[place].1)?))
    }
}
