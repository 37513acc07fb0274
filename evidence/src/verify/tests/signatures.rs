//! Signatures of runs, in records whose chains are sound.

use fabric_schemas::Timestamp;

use super::*;
use crate::RESTORED;
use crate::signature::{CheckedSignature, Covered, RUN_SIGNED, SignatureAudit, SignatureState};

fn label(body: &mut Value, labels: Value) {
    body["x-vendor"]["fabric"]["labels"] = labels;
}

/// Receipts 2, 4 and 6 are of the run, and 10 signs them.
fn signed_record() -> Record {
    let (mut record, mut covers) = (Record::new(), None);
    label(&mut record.bodies[2], json!({"run": "8", "well": "A1"}));
    for seq in [2, 4, 6] {
        let body = &mut record.bodies[seq - 1];
        label(body, json!({"run": "7", "well": "A1"}));
        covers = Some(Covered::extend(covers, seq as u64, Digest::of_json(body)));
    }
    let mut signing = record.receipt(None);
    signing["capability_id"] = RUN_SIGNED.into();
    label(&mut signing, json!({"run": "7", "well": "A1"}));
    signing["x-vendor"]["fabric"]["input"] = json!({
        "labels": {"run": "7", "well": "A1"}, "covers": covers, "gaps": [],
        "signature": {"name": "operator:o", "at": Timestamp::now(), "meaning": "review"},
    });
    record.bodies.push(signing);
    record
}

/// Of the pages after the first `skipped` receipts.
fn audit(record: &Record, skipped: usize) -> Result<Vec<CheckedSignature>, MhsError> {
    let (pages, mut audit) = (record.signed_pages(1), SignatureAudit::default());
    verify(record, &pages).unwrap();
    (pages[skipped..].iter()).for_each(|page| audit.find_signatures(page));
    pages[skipped..].iter().for_each(|page| audit.compare(page));
    audit.finish(skipped as u64 + 1)
}

#[test]
fn a_signature_covers_its_runs_receipts_and_counts_those_that_came_later() {
    let mut record = signed_record();
    // As when a receipt reaches the record while its run is being signed.
    label(&mut record.bodies[7], json!({"run": "7", "well": "A1"}));
    let checked = audit(&record, 0).unwrap().remove(0);
    assert_eq!((checked.state, checked.later), (SignatureState::Matches, 1));
    assert_eq!(audit(&record, 1).unwrap()[0].state, SignatureState::Matches);
    assert_eq!(
        audit(&record, 2).unwrap()[0].state,
        SignatureState::Unchecked
    );
}

#[test]
fn a_signature_fits_no_other_receipts_even_in_a_chain_that_was_made_anew() {
    let plants: [fn(&mut Vec<Value>); 4] = [
        |bodies| bodies[3]["x-vendor"]["fabric"]["input"]["voltage"] = 2.into(),
        |bodies| label(&mut bodies[3], json!({"run": "8"})),
        |bodies| label(&mut bodies[4], json!({"run": "7", "well": "A1"})),
        |bodies| bodies[9]["x-vendor"]["fabric"]["input"]["labels"]["run"] = "8".into(),
    ];
    for plant in plants {
        let mut record = signed_record();
        plant(&mut record.bodies);
        assert!(
            audit(&record, 0)
                .unwrap_err()
                .has_reason("signature_differs")
        );
    }
}

#[test]
fn a_restore_may_reorder_what_was_signed_and_a_bench_signs_for_nobody() {
    let mut record = signed_record();
    let mut restored = record.receipt(None);
    restored["capability_id"] = RESTORED.into();
    record.bodies.insert(0, restored);
    let mut of_bench = record.receipt(Some("b1"));
    of_bench["capability_id"] = RUN_SIGNED.into();
    let input = record.bodies[10]["x-vendor"]["fabric"]["input"].clone();
    of_bench["x-vendor"]["fabric"]["input"] = input;
    record.bodies.push(of_bench);
    let states = Vec::from_iter(audit(&record, 0).unwrap().iter().map(|it| it.state));
    assert_eq!(states, [SignatureState::Unchecked]);
}
