//! Pages of the facility chain, or of one bench's chain, from the record.

use std::collections::BTreeMap;
use std::time::Duration;

use fabric_control_core::state::{Run, State};
use fabric_evidence::Statement;
use fabric_evidence::{Bundle, ExportQuery, Genesis, MAX_PAGE_BYTES, PageNotes, Seal};
use fabric_facade::methods::{TakeCheckpoint, TakenCheckpoint};
use fabric_facade::{AdminRequest, Handler};
use fabric_schemas::chain::Head;
use fabric_schemas::{Code, Digest, MhsError, Name, ReceiptId, Timestamp};
use futures::future::join_all;
use tokio::time::Instant;

use super::{CATCH_UP_WITHIN, Member};
use crate::store::{Record, StoreError};

/// How long an export waits for benches to name their newest receipts and ship them.
const COLLECT_WITHIN: Duration = Duration::from_secs(5);

impl Member {
    pub(super) async fn export_page(&self, query: ExportQuery) -> Result<Bundle, MhsError> {
        let control = self.cluster.endpoint_id.control_device();
        let bench = match query.device_id.as_ref().filter(|id| **id != control) {
            None => None,
            Some(id) => Some(id.bench().ok_or_else(|| {
                MhsError::new(Code::DeviceUnknown, format!("{id} is no bench's device"))
            })?),
        };
        let pending = self.collect_from(bench.as_ref()).await?;
        let (state, now) = (self.cluster.state(), self.cluster.clock.now());
        let source = Source::of(state, bench.as_ref())?;
        let paging =
            move |record: &Record| source.page(record, query.since_receipt, query.limit, now);
        let mut page = self.cluster.with_record(paging).await?.ok_or_else(|| {
            let message = "`since_receipt` names no receipt of this chain";
            MhsError::new(Code::EvidenceUnknown, message)
        })?;
        page.fabric.pending = pending;
        let own = &self.identity;
        page.sign(own.signing_key(), &own.certificate_pem(), query.sign);
        Ok(page)
    }

    /// Brings this member's record up to every receipt that has been given, by one bench or by
    /// all. The result is the benches for which that failed.
    pub(super) async fn collect_from(&self, only: Option<&Name>) -> Result<Vec<Name>, MhsError> {
        // It then holds this member's refusals too. If that fails, so does catching up.
        let _recorded = tokio::time::timeout(CATCH_UP_WITHIN, self.record_notices()).await;
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let benches = self.cluster.state().benches;
        let asked = benches
            .keys()
            .filter(|name| only.is_none_or(|only| only == *name));
        let collected = asked.map(async |name| (!self.collect(name).await).then(|| name.clone()));
        Ok(join_all(collected).await.into_iter().flatten().collect())
    }

    /// Whether this member's record came to hold every receipt that the bench has given.
    pub(super) async fn collect(&self, bench: &Name) -> bool {
        let deadline = Instant::now() + COLLECT_WITHIN;
        let Ok(linked) = self.benches.link_to(bench) else {
            return false;
        };
        let Ok(newest) = linked.link.head(deadline).await else {
            return false;
        };
        let chain = linked.chain;
        let reached = self.cluster.until(deadline, |view| {
            let held = view.state.benches.get(bench);
            let held = held.and_then(|held| held.chain.as_ref());
            held.is_some_and(|held| held.id != chain || held.head.seq >= newest.seq)
        });
        let (is_reached, state) = (reached.await, self.cluster.state());
        let Some(recorded) = state
            .chain_of(bench)
            .filter(|it| is_reached && it.id == chain)
        else {
            return false;
        };
        // A bench that forked has receipts with these numbers, but not the recorded ones.
        let passes = move |record: &Record| record.passes(Some(chain), newest);
        newest.seq == 0
            || newest == recorded.head
            || self.cluster.with_record(passes).await == Ok(true)
    }
}

impl Handler<TakeCheckpoint> for Member {
    async fn handle(
        &self,
        _: &AdminRequest<'_>,
        _: TakeCheckpoint,
    ) -> Result<TakenCheckpoint, MhsError> {
        let pending = self.collect_from(None).await?;
        let (state, own) = (self.cluster.state(), &self.identity);
        let facility = state.facility()?;
        let (endpoint, chain) = (
            facility.genesis.endpoint_id.clone(),
            facility.genesis.digest(),
        );
        let statement = Statement::new(endpoint, chain, facility.head, self.cluster.now());
        let checkpoint = statement.sign(own.signing_key(), own.certificate_pem());
        Ok(TakenCheckpoint {
            checkpoint,
            pending,
        })
    }
}

/// The chain to page through, as far as this member has applied it.
pub(super) struct Source {
    state: State,
    genesis: Genesis,
    /// None for the facility's.
    chain: Option<Digest>,
    pub end: Head,
}

impl Source {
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
                let mut holders = self.state.holders(&span.name);
                let bench =
                    holders.find(|it| it.chain.as_ref().is_some_and(|it| it.id == span.chain));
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
                    certificate: bench
                        .ok_or_else(|| damaged_after(head))?
                        .certificate_pem
                        .clone(),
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
