//! A member's record as the pages of an export.

use std::collections::BTreeMap;

use anyhow::Context;
use fabric_evidence::{Bundle, PageNotes, Seal};
use fabric_schemas::Timestamp;

use super::store::Store;

const RUNS_PER_PAGE: usize = 32;

/// The pages are not yet signed.
pub fn pages(store: &Store, now: Timestamp) -> anyhow::Result<Vec<Bundle>> {
    let (state, record) = (store.state(), store.record());
    let facility = state.facility()?;
    let mut head = facility.genesis.head();
    let mut pages = Vec::new();
    for runs in record.chunks(RUNS_PER_PAGE) {
        let start = head;
        let mut receipts = Vec::new();
        for (_, body) in runs.iter().flat_map(|run| &run.receipts) {
            receipts.push(head.append(body).attach(body)?);
        }
        let mut seals = BTreeMap::<_, Seal>::new();
        for span in runs.iter().filter_map(|run| run.bench.as_ref()) {
            let earlier = seals.get(&span.chain).map(|seal| seal.start_digest);
            let holder = state.holder_of(&span.name, span.chain);
            let (holder, _) = holder.context("a chain has no holder")?;
            let seal = Seal {
                bench: span.name.clone(),
                chain: span.chain,
                start_digest: earlier.unwrap_or(span.after.digest),
                head_digest: span.end.digest,
                signature: span.signature.clone(),
                certificate: holder.certificate_pem.clone(),
            };
            seals.insert(span.chain, seal);
        }
        let notes = PageNotes {
            more: head != facility.head,
            seals: seals.into_values().collect(),
            ..PageNotes::default()
        };
        pages.push(Bundle::page(
            &facility.genesis,
            start,
            receipts,
            head.digest,
            notes,
            now,
        ));
    }
    Ok(pages)
}
