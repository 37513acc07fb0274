//! Up to when a history is proven, and by whom.

use fabric_schemas::Timestamp;

use super::*;
use crate::{Checkpoint, Statement, TIME_STAMPED, TimeStamped};

const NOON: u64 = 1_800_000_000_000;

/// Of the record as it was after `seq` receipts, signed with the key of `holder` in the name of `b1`.
fn checkpoint(record: &Record, seq: u64, holder: &str) -> Checkpoint {
    let digest = record.page().digest_at(seq).unwrap();
    let (genesis, at) = (&record.genesis, Timestamp::from_ms(NOON));
    let endpoint = genesis.endpoint_id.clone();
    let statement = Statement::new(endpoint, genesis.digest(), Head { seq, digest }, at);
    statement.sign(&key(holder), record.certify("b1", BENCH_ROLE, &key(holder)))
}

fn proven(record: &Record, carried: Checkpoint) -> Vec<Proof> {
    let mut pages = record.signed_pages(4);
    pages[1].fabric.checkpoints.push(carried);
    verify(record, &pages).unwrap().proven
}

#[test]
fn a_benchs_checkpoint_proves_the_history_up_to_its_head() {
    let record = Record::new();
    let proof = Proof {
        kind: ProofKind::Bench,
        by: "b1".to_owned(),
        seq: 6,
        at: Timestamp::from_ms(NOON),
    };
    assert_eq!(proven(&record, checkpoint(&record, 6, "b1")), [proof]);
}

#[test]
fn a_checkpoint_proves_nothing_if_it_is_redated_of_another_history_or_by_another_key() {
    let mut record = Record::new();
    let (genuine, by_the_issuer) = (checkpoint(&record, 6, "b1"), checkpoint(&record, 6, "new"));
    let mut redated = genuine.clone();
    redated.statement.created_at = Timestamp::from_ms(0);
    assert_eq!(proven(&record, redated), []);
    assert_eq!(proven(&record, by_the_issuer), []);
    record.bodies[0] = record.receipt(None);
    assert_eq!(proven(&record, genuine), []);
}

#[test]
fn a_stamp_counts_for_nothing_without_a_root_and_a_root_demands_one_that_holds() {
    let mut record = Record::new();
    let digest = record.page().head_digest;
    let stamps = [
        (Head { seq: 9, digest }, "not an RFC 3161 time stamp"),
        (Head { seq: 8, digest }, "not among these receipts"),
    ];
    for (head, fault) in stamps {
        let mut receipt = record.receipt(None);
        receipt["capability_id"] = TIME_STAMPED.into();
        receipt["x-vendor"]["fabric"]["input"] = json!(TimeStamped::new(head, b"forged"));
        record.bodies.truncate(9);
        record.bodies.push(receipt);

        let verified = verify(&record, &record.signed_pages(4)).unwrap();
        let counts = (verified.stamps.found, verified.stamps.verified);
        assert_eq!((counts, verified.proven), ((1, 0), Vec::new()));

        let mut verifier = Verifier::new(&record.ca_pem()).unwrap();
        verifier.trust_authorities(&record.ca_pem()).unwrap();
        verifier.page(&record.page()).unwrap();
        let error = verifier.finish().unwrap_err();
        assert!(error.message.contains(fault), "{error}");
    }
}

#[test]
fn a_restore_is_reported_and_explains_a_witness_of_what_it_dropped() {
    let mut record = Record::new();
    let witness = Witness::checkpoint(&checkpoint(&record, 9, "b1"), &record.ca_pem()).unwrap();
    let digest = record.page().digest_at(6).unwrap();
    let mut receipt = record.receipt(None);
    receipt["capability_id"] = crate::RESTORED.into();
    receipt["accepted_at"] = json!(Timestamp::from_ms(NOON + 1));
    receipt["x-vendor"]["fabric"]["input"] = json!({"cut_after": Head { seq: 6, digest }});
    record.bodies.truncate(6);
    record.bodies.push(receipt);

    let warnings = verify(&record, &record.signed_pages(4)).unwrap().warnings;
    let found = Vec::from_iter(warnings.iter().map(|it| (it.kind, it.seq)));
    assert_eq!(found, [(WarningKind::Restored, 7)]);

    let mut verifier = Verifier::new(&record.ca_pem()).unwrap();
    verifier.witness(witness);
    verifier.page(&record.page()).unwrap();
    let error = verifier.finish().unwrap_err();
    assert!(error.message.contains("restored from a backup"), "{error}");
    assert_eq!(error.details["cut_after"], 6);
}
