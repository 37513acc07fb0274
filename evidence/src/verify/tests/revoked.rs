//! What the thief of a revoked key can make of true pages. Here that is the key of `Record::certify`.

use super::*;
use crate::{PageNotes, Statement};

fn rotated_at() -> Timestamp {
    Timestamp::from_ms(1_800_000_000_000)
}

fn current(record: &Record, name: &str, role: &str) -> String {
    record.certify_under(rotated_at(), name, role)
}

fn true_pages(record: &Record, size: usize) -> Vec<Bundle> {
    let (mut pages, certificate) = (record.pages(size), current(record, "c1", CONTROL_ROLE));
    for page in &mut pages {
        page.sign(&key("c1"), &certificate, true);
    }
    pages
}

fn statement(record: &Record, seq: u64) -> Statement {
    let (genesis, digest) = (&record.genesis, record.page().digest_at(seq).unwrap());
    let endpoint = genesis.endpoint_id.clone();
    Statement::new(
        endpoint,
        genesis.digest(),
        Head { seq, digest },
        rotated_at(),
    )
}

/// A last page, signed by the thief.
fn page_after(record: &Record, start: Head, receipts: Vec<Box<RawValue>>, end: Digest) -> Bundle {
    let notes = PageNotes::default();
    let mut page = Bundle::page(&record.genesis, start, receipts, end, notes, rotated_at());
    record.sign(&mut page, "thief", CONTROL_ROLE);
    page
}

fn after_rotation(
    record: &Record,
    pages: &[Bundle],
    witness: Option<Witness>,
) -> Result<Verified, MhsError> {
    let mut verifier = Verifier::new(&record.ca_pem()).unwrap();
    verifier.revoke_before(rotated_at());
    if let Some(witness) = witness {
        verifier.witness(witness);
    }
    pages.iter().try_for_each(|page| verifier.page(page))?;
    verifier.finish()
}

#[test]
fn it_cannot_say_where_the_chain_ends() {
    let record = Record::new();
    let mut pages = true_pages(&record, 3);
    assert!(!after_rotation(&record, &pages, None).unwrap().partial);

    let cut = statement(&record, 6).head;
    pages[2] = page_after(&record, cut, Vec::new(), cut.digest);
    let verified = after_rotation(&record, &pages, None).unwrap();
    assert_eq!((verified.partial, verified.signed_by), (true, None));
}

#[test]
fn it_cannot_number_its_additions_as_receipts_that_a_checkpoint_covers() {
    let record = Record::new();
    let certificate = current(&record, "c1", CONTROL_ROLE);
    let checkpoint = statement(&record, 9).sign(&key("c1"), certificate);
    let witness = Witness::checkpoint(&checkpoint, &record.ca_pem()).unwrap();

    let mut start = checkpoint.statement.head;
    start.seq = 1;
    let (mut end, body) = (start, json::canonical(&record.receipt(None)));
    let added = end.append(&body).attach(&body).unwrap();
    let page = page_after(&record, start, vec![added], end.digest);
    let result = after_rotation(&record, &[page], Some(witness));
    assert_fault(result, Code::EvidenceTruncated, 3, "the witness reached 9");
}

#[test]
fn it_cannot_date_the_history_in_a_benchs_name() {
    let record = Record::new();
    let proofs = |certificate: String| {
        let mut pages = true_pages(&record, 9);
        let checkpoint = statement(&record, 6).sign(&key("b1"), certificate);
        pages[0].fabric.checkpoints.push(checkpoint);
        after_rotation(&record, &pages, None).unwrap().proven.len()
    };
    assert_eq!(proofs(current(&record, "b1", BENCH_ROLE)), 1);
    assert_eq!(proofs(record.certify("b1", BENCH_ROLE, &key("b1"))), 0);
}
