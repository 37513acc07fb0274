//! P4 and P5: what a caller was given is in the record once, and the record shows tampering.

use std::collections::{BTreeMap, HashMap};

use fabric_evidence::{Bundle, Verifier, Witness};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{MhsError, RawJson, ReceiptId, json};
use fastrand::Rng;
use serde_json::Value;

use super::{Case, Promise, Verdict, receipts};
use crate::facility::Host;
use crate::jobs::{Granted, Leased};
use crate::recovery::Exports;
use crate::request::Request;

/// A forgery is made among the first receipts, so that refusing it does not take long.
const FORGED_WITHIN: usize = 100;

/// What both chains hash.
fn body(receipt: &Receipt) -> Receipt {
    Receipt {
        evidence: None,
        replayed: false,
        ..receipt.clone()
    }
}

pub fn check_kept(case: &Case, exports: &Exports, verdict: &mut Verdict) {
    let mut recorded = HashMap::<ReceiptId, Vec<Receipt>>::new();
    for receipt in &case.record {
        let copies = recorded.entry(receipt.receipt_id).or_default();
        copies.push(body(receipt));
    }
    let expect_once = |verdict: &mut Verdict, receipt: &Receipt, whose: &dyn Fn() -> String| {
        let id = receipt.receipt_id;
        let copies = recorded.get(&id).map_or(&[][..], Vec::as_slice);
        verdict.expect(Promise::P4, copies == [body(receipt)], || {
            match copies.len() {
                1 => format!("{id}, {}, differs in the record", whose()),
                count => format!("{id}, {}, is {count} times in the record", whose()),
            }
        });
    };
    for call in &case.observed.calls {
        // A stop waits for no disk, and leaves out its link to say that it is not durable yet.
        let is_stop = matches!(call.request, Request::Stop(_));
        let is_promised = |it: &&Receipt| match it.status {
            Status::Accepted | Status::Running => false,
            _ => it.evidence.is_some() || !is_stop,
        };
        if let Some(receipt) = call.receipt.as_ref().filter(is_promised) {
            if !recorded.contains_key(&receipt.receipt_id) && case.loss_of_receipt(call).is_some() {
                verdict.lost += 1;
                continue;
            }
            let whose = || format!("given by {} at {}", call.via, case.time(call.ended));
            expect_once(verdict, receipt, &whose);
        }
    }
    for (bench, pages) in exports.iter().filter(|(host, _)| !host.is_member()) {
        for receipt in receipts(pages) {
            expect_once(verdict, &receipt, &|| format!("of {bench}'s own chain"));
        }
    }
    check_grants_kept(case, verdict);
}

/// The cluster's own receipts, for the permits and leases that it gave out.
fn check_grants_kept(case: &Case, verdict: &mut Verdict) {
    for call in &case.observed.calls {
        let granted = match call.request {
            Request::Permit(..) => (call.result::<Granted>())
                .map(|it| ("safety_permit", "permit_id", it.permit_id.to_string())),
            Request::Acquire(..) => (call.result::<Leased>())
                .map(|it| ("lease_acquired", "lease", it.lease.to_string())),
            _ => None,
        };
        let Some((class, member, id)) = granted else {
            continue;
        };
        let records_it = |receipt: &&Receipt| {
            receipt.vendor.fabric.input[member] == id
                && receipt.capability_id.as_str().contains(class)
        };
        let count = case.record.iter().filter(records_it).count();
        verdict.expect(Promise::P4, count == 1, || {
            format!("the issue of {id} is {count} times in the record")
        });
    }
}

pub fn check_sealed(case: &Case, exports: &Exports, ca_pem: &str, verdict: &mut Verdict) {
    let record = &exports[&Host::Member(1)];
    let texts = |pages: &[Bundle]| -> Vec<String> {
        let receipts = pages.iter().flat_map(|page| &page.receipts);
        receipts.map(|text| text.get().to_owned()).collect()
    };
    for (member, copy) in exports.iter().filter(|(host, _)| host.is_member()).skip(1) {
        verdict.expect(Promise::P5, texts(copy) == texts(record), || {
            format!("{member}'s copy of the record differs from c1's")
        });
    }
    let verified = verify(record, ca_pem, &witnesses(case));
    let complaint = verified.as_ref().err().map(MhsError::to_string);
    verdict.expect(Promise::P5, verified.is_ok(), || {
        format!(
            "the record does not verify: {}",
            complaint.unwrap_or_default()
        )
    });

    let mut rng = Rng::with_seed(case.record.len() as u64);
    for (forgery, forge) in FORGERIES {
        let mut forged = record.clone();
        let Some(page) = forged.first_mut().filter(|page| page.receipts.len() > 1) else {
            continue;
        };
        let place = rng.usize(..FORGED_WITHIN.min(page.receipts.len() - 1));
        forge(&mut page.receipts, place);
        page.count = page.receipts.len();
        verdict.expect(Promise::P5, verify(&forged, ca_pem, &[]).is_err(), || {
            format!("the record verifies with receipt {} {forgery}", place + 1)
        });
    }
}

type Forge = fn(&mut Vec<RawJson>, usize);

const FORGERIES: [(&str, Forge); 3] = [
    ("dropped", |receipts, place| drop(receipts.remove(place))),
    ("moved", |receipts, place| receipts.swap(place, place + 1)),
    ("altered", |receipts, place| {
        let mut receipt: Value = serde_json::from_str(receipts[place].get()).unwrap_or_default();
        receipt["accepted_at"] = "2001-01-01T00:00:00.000Z".into();
        receipts[place] = json::to_raw(&receipt);
    }),
];

/// The newest receipt that a caller got from each bench's chain. It vouches for all before it.
fn witnesses<'a>(case: &Case<'a>) -> Vec<&'a Value> {
    let mut given: Vec<_> = (case.observed.calls.iter())
        .filter_map(|call| {
            let receipt = call
                .receipt
                .as_ref()
                .filter(|_| case.loss_of_receipt(call).is_none())?;
            Some((
                receipt.evidence?.seq,
                receipt.vendor.fabric.chain?,
                call.answer.as_ref().ok()?,
            ))
        })
        .collect();
    given.sort_by_key(|(seq, ..)| *seq);
    let newest: BTreeMap<_, _> = given
        .into_iter()
        .map(|(_, chain, it)| (chain, it))
        .collect();
    newest.into_values().collect()
}

fn verify(pages: &[Bundle], ca_pem: &str, witnesses: &[&Value]) -> Result<(), MhsError> {
    let mut verifier = Verifier::new(ca_pem)?;
    for witness in witnesses {
        verifier.witness(Witness::receipt(Value::clone(witness))?);
    }
    pages.iter().try_for_each(|page| verifier.page(page))?;
    verifier.finish().map(drop)
}
