//! Pages of the facility chain, or of one bench's chain, from the record.

use std::collections::BTreeMap;

use fabric_control_core::state::{Run, State};
use fabric_evidence::{Bundle, Genesis, MAX_PAGE_BYTES, PageNotes, Seal};
use fabric_schemas::chain::Head;
use fabric_schemas::{Code, Digest, MhsError, Name, ReceiptId, Timestamp};

use crate::store::{Record, StoreError};

/// The chain to page through, as far as this member has applied it.
pub struct Pager {
    state: State,
    genesis: Genesis,
    /// None for the facility's.
    chain: Option<Digest>,
    pub end: Head,
}

impl Pager {
    pub fn of(state: State, bench: Option<&Name>) -> Result<Self, MhsError> {
        let (genesis, chain, end) = match bench {
            None => {
                let facility = state.facility()?;
                (facility.genesis.clone(), None, facility.head)
            }
            Some(name) => {
                let chain = state.bench(name)?.chain.as_ref().ok_or_else(|| {
                    let message = format!("the bench {name} has never linked");
                    MhsError::new(Code::DeviceOffline, message)
                })?;
                (chain.genesis.clone(), Some(chain.id), chain.head)
            }
        };
        Ok(Self {
            state,
            genesis,
            chain,
            end,
        })
    }

    /// The head just after a receipt, if it is in this chain.
    fn after(&self, record: &Record, id: ReceiptId) -> Result<Option<Head>, StoreError> {
        let Some((run, position)) = record.find(id)? else {
            return Ok(None);
        };
        let is_ours =
            self.chain.is_none() || self.chain == run.bench.as_ref().map(|span| span.chain);
        let head = past(run.start(self.chain), &run, position + 1);
        Ok((is_ours && head.seq <= self.end.seq).then_some(head))
    }

    /// A page ends only where a run does, because only there is a bench's chain signed.
    pub fn page(
        &self,
        record: &Record,
        since: Option<ReceiptId>,
        limit: usize,
        now: Timestamp,
    ) -> Result<Option<Bundle>, StoreError> {
        let first = record.run_after(self.chain, 0)?;
        let first = first.map_or(self.end, |run| run.start(self.chain));
        let start = match since {
            None => Some(first),
            Some(id) => self.after(record, id)?,
        };
        let Some(start) = start else {
            return Ok(None);
        };
        let (mut head, mut receipts, mut bytes) = (start, Vec::new(), 0);
        let mut seals = BTreeMap::new();
        while head.seq < self.end.seq && receipts.len() < limit && bytes < MAX_PAGE_BYTES {
            let run = record.run_after(self.chain, head.seq)?;
            let run = run.filter(|run| run.start(self.chain).seq <= head.seq);
            let run = run.ok_or_else(|| damaged_after(head))?;
            let skipped = (head.seq - run.start(self.chain).seq) as usize;
            for (_, body) in run.receipts.iter().skip(skipped) {
                receipts.push(head.append(body).attach(body)?);
                bytes += body.len();
            }
            let sealed = run.bench.as_ref().filter(|_| self.chain.is_some());
            if head != sealed.map_or(run.end, |span| span.end) {
                return Err(damaged_after(run.start(self.chain)));
            }
            if let Some(span) = &run.bench {
                let bench = self.state.holder_of(&span.name, span.chain);
                let (bench, _) = bench.ok_or_else(|| damaged_after(head))?;
                let earlier: Option<Seal> = seals.remove(&span.chain);
                let seal = Seal {
                    bench: span.name.clone(),
                    chain: span.chain,
                    start_digest: match earlier {
                        Some(earlier) => earlier.start_digest,
                        None => past(span.after, &run, skipped).digest,
                    },
                    head_digest: span.end.digest,
                    signature: span.signature.clone(),
                    certificate: bench.certificate_pem.clone(),
                };
                seals.insert(span.chain, seal);
            }
        }
        let notes = PageNotes {
            more: head.seq < self.end.seq,
            seals: seals.into_values().collect(),
            ..PageNotes::default()
        };
        let mut page = Bundle::page(&self.genesis, start, receipts, head.digest, notes, now);
        if since.is_none() {
            page.follow_archive();
        }
        Ok(Some(page))
    }
}

/// `head`, moved past the run's first `count` receipts.
fn past(mut head: Head, run: &Run, count: usize) -> Head {
    for (_, body) in run.receipts.iter().take(count) {
        head.append(body);
    }
    head
}

fn damaged_after(head: Head) -> StoreError {
    StoreError::Damaged(format!("the record is broken after receipt {}", head.seq))
}
