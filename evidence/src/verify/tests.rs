mod ends;
mod proofs;
mod record;
mod revoked;
mod signatures;

use serde_json::json;
use serde_json::value::RawValue;

use self::record::{Record, key};
use super::*;
use crate::Signature;

fn verify_with(
    record: &Record,
    pages: &[Bundle],
    witness: Option<Witness>,
) -> Result<Verified, MhsError> {
    let mut verifier = Verifier::new(&record.ca_pem()).unwrap();
    if let Some(witness) = witness {
        verifier.witness(witness);
    }
    // Errors are left for `finish`, which must repeat the first.
    for page in pages {
        let _ = verifier.page(page);
    }
    verifier.finish()
}

fn verify(record: &Record, pages: &[Bundle]) -> Result<Verified, MhsError> {
    verify_with(record, pages, None)
}

#[track_caller]
fn assert_fault(result: Result<Verified, MhsError>, code: Code, seq: u64, words: &str) {
    let error = result.unwrap_err();
    let found = (&error.code, error.details["seq"].as_u64());
    assert_eq!(found, (&code, Some(seq)), "{error}");
    assert!(error.message.contains(words), "{error}");
}

fn rewrite(page: &mut Bundle, index: usize, from: &str, to: &str) {
    let text = page.receipts[index].get();
    assert!(text.contains(from));
    page.receipts[index] = RawValue::from_string(text.replacen(from, to, 1)).unwrap();
}

fn kept(page: &Bundle, index: usize) -> Value {
    serde_json::from_str(page.receipts[index].get()).unwrap()
}

#[test]
fn an_honest_record_verifies_at_any_page_size() {
    let record = Record::new();
    for size in 1..=9 {
        let verified = verify(&record, &record.signed_pages(size)).unwrap();
        assert_eq!((verified.receipts, verified.unsealed), (9, 3));
        assert_eq!(verified.sealed.into_values().collect::<Vec<_>>(), [3, 3]);
        assert!(!verified.partial);
    }
    let own = record.kept_by("b1");
    let verified = verify(&own, &own.pages(2)).unwrap();
    assert_eq!(verified.bench, Some(Name::literal("b1")));
}

#[test]
fn an_export_may_start_late_only_where_a_marker_says_that_the_archive_ends() {
    let mut record = Record::new();
    let (seq, digest) = (2, record.pages(2)[0].head_digest);
    let mut marker = record.receipt(None);
    marker["capability_id"] = ARCHIVED.into();
    marker["x-vendor"]["fabric"]["input"] = json!({"first": 1, "through": Head { seq, digest }});
    record.bodies.push(marker);
    let mut pages = record.pages(2);
    pages.iter_mut().for_each(Bundle::follow_archive);
    let verified = verify(&record, &pages[1..]).unwrap();
    assert!(verified.archived && verified.partial);
    assert_fault(
        verify(&record, &pages[2..]),
        Code::EvidenceTruncated,
        1,
        "lacks receipts 1 to 4",
    );
}

#[test]
fn an_edit_is_pinned_to_its_receipt() {
    let record = Record::new();
    let mut page = record.page();
    rewrite(&mut page, 4, "1.5", "2.5");
    rewrite(&mut page, 7, "1.5", "2.5");
    let id = record.bodies[4]["receipt_id"].as_str().unwrap();
    assert_fault(verify(&record, &[page]), Code::ChainBroken, 5, id);
}

#[test]
fn text_that_readers_could_take_differently_is_refused() {
    let record = Record::new();
    for (from, to, words) in [
        ("\"voltage\"", "\"voltage\":48,\"voltage\"", "twice"),
        ("1.5", "1.50000000000000000001", "rounded"),
    ] {
        let mut page = record.page();
        rewrite(&mut page, 1, from, to);
        let result = verify(&record, &[page]);
        assert_fault(result, Code::EvidenceSchemaInvalid, 2, words);
    }
}

#[test]
fn dropped_moved_and_miscounted_receipts_are_caught() {
    type Plant = fn(&mut Bundle);
    let faults: [(Plant, u64, &str); 6] = [
        (|page| drop(page.receipts.remove(3)), 4, "numbered 5"),
        (|page| page.receipts.swap(1, 2), 2, "numbered 3"),
        (|page| drop(page.receipts.pop()), 9, "dropped"),
        (|page| page.count = 8, 9, "holds 9"),
        (|page| page.fabric.seals.clear(), 2, "no seal of b1"),
        (
            |page| page.genesis.genesis_document.instance_salt.push('0'),
            0,
            "genesis",
        ),
    ];
    let record = Record::new();
    for (plant, seq, words) in faults {
        let mut page = record.page();
        plant(&mut page);
        assert_fault(verify(&record, &[page]), Code::ChainBroken, seq, words);
    }
}

#[test]
fn recomputing_every_digest_does_not_get_past_the_seal() {
    let mut record = Record::new();
    let honest = record.page().fabric.seals;
    record.bodies[5]["principal"]["id"] = "agent:other".into();
    let mut page = record.page();
    page.fabric.seals[1].signature = honest[1].signature.clone();
    let result = verify(&record, &[page.clone()]);
    assert_fault(
        result,
        Code::SignatureInvalid,
        3,
        "b2 from here to receipt 9",
    );
    page.fabric.seals = honest;
    assert_fault(verify(&record, &[page]), Code::ChainBroken, 3, "altered");
}

#[test]
fn a_seal_cannot_skip_the_start_of_its_chain() {
    let mut record = Record::new();
    let skipped = json::canonical(&record.bodies[1]);
    let mut seals = record.page().fabric.seals;
    seals[0].start_digest = seals[0].chain.chained(&skipped);
    record.bodies.remove(1);
    let mut page = record.page();
    page.fabric.seals = seals;
    let result = verify(&record, &[page]);
    assert_fault(result, Code::ChainBroken, 4, "does not start where");
}

#[test]
fn only_that_benchs_certificate_from_the_trusted_ca_seals() {
    let (record, forger) = (Record::new(), key("forger"));
    for (certificate, words) in [
        (Record::new().certify("b1", "bench", &forger), "trusted CA"),
        (record.certify("b2", "bench", &forger), "that of bench b2"),
        (record.certify("b1", "control", &forger), "of control b1"),
        (record.ca_pem(), "one name and one role"),
        (String::new(), "not PEM"),
    ] {
        let mut page = record.page();
        let seal = &mut page.fabric.seals[0];
        seal.signature = Signature::sign(&forger, &seal.head_digest);
        seal.certificate = certificate;
        assert_fault(verify(&record, &[page]), Code::SignatureInvalid, 2, words);
    }
    let leaf = record.certify("b1", "bench", &forger);
    assert!(Verifier::new(&leaf).is_err());
}

#[test]
fn a_benchs_own_chain_takes_only_the_key_and_receipts_of_its_genesis() {
    let (mut own, forger) = (Record::new().kept_by("b1"), key("forger"));
    let mut page = own.page();
    let seal = &mut page.fabric.seals[0];
    seal.signature = Signature::sign(&forger, &seal.head_digest);
    seal.certificate = own.certify("b1", "bench", &forger);
    assert_fault(verify(&own, &[page]), Code::SignatureInvalid, 1, "genesis");
    for (writer, words) in [(Some("b2"), "another bench"), (None, "no bench's seal")] {
        own.bodies[2] = own.receipt(writer);
        assert_fault(verify(&own, &own.pages(9)), Code::ChainBroken, 3, words);
    }
}

#[test]
fn a_well_hashed_receipt_must_still_be_its_writers_to_write() {
    type Plant = fn(&mut Vec<Value>);
    let faults: [(Plant, Code, &str); 6] = [
        (
            |all| all[7]["x-vendor"]["fabric"] = json!({"input": {}}),
            Code::ChainBroken,
            "under no bench's seal",
        ),
        (
            |all| all[7]["device_id"] = "mhs://lab/b10/psu".into(),
            Code::ChainBroken,
            "b1 wrote it, but does not own",
        ),
        (
            |all| all[7]["endpoint_id"] = "mhs://other".into(),
            Code::ChainBroken,
            "belongs to mhs://other",
        ),
        (|all| all[7] = all[0].clone(), Code::ChainBroken, "twice"),
        (
            |all| all[7]["status"] = "running".into(),
            Code::EvidenceSchemaInvalid,
            "receipt",
        ),
        (
            |all| all[7]["extra"] = 1.into(),
            Code::EvidenceSchemaInvalid,
            "extra",
        ),
    ];
    for (plant, code, words) in faults {
        let mut record = Record::new();
        plant(&mut record.bodies);
        assert_fault(verify(&record, &record.pages(9)), code, 8, words);
    }
}

#[test]
fn a_pages_signature_must_be_its_keepers() {
    let record = Record::new();
    let mut page = record.page();
    record.sign(&mut page, "c1", "control");
    let verified = verify(&record, &[page.clone()]).unwrap();
    assert_eq!(verified.signed_by, Some(Name::literal("c1")));

    let mut borrowed = record.pages(3).remove(0);
    borrowed.signature = page.signature.clone();
    record.sign(&mut page, "b1", "bench");
    for page in [borrowed, page] {
        let error = verify(&record, &[page]).unwrap_err();
        assert_eq!(error.code, Code::SignatureInvalid);
    }
}

#[test]
fn one_page_is_partial_but_several_must_be_whole() {
    let record = Record::new();
    let pages = record.pages(3);
    for (index, page) in pages.chunks(1).enumerate() {
        let verified = verify(&record, page).unwrap();
        assert!(verified.partial);
        assert_eq!(verified.start.seq, 3 * index as u64);
    }
    let cut = Code::EvidenceTruncated;
    assert_fault(verify(&record, &pages[..2]), cut.clone(), 7, "cut off");
    assert_fault(verify(&record, &pages[1..]), cut, 1, "lacks");
    for (second, words) in [
        (pages[2].clone(), "starts at receipt 7"),
        (pages[0].clone(), "starts at receipt 1"),
        (Record::new().pages(3).remove(1), "another chain"),
    ] {
        let result = verify(&record, &[pages[0].clone(), second]);
        assert_fault(result, Code::ChainBroken, 4, words);
    }
    assert!(verify(&record, &[]).is_err());
}

#[test]
fn an_earlier_export_exposes_a_cut_tail_and_a_rewrite_with_every_key() {
    let mut record = Record::new();
    let witness = Some(Witness::export(&verify(&record, &record.pages(9)).unwrap()));
    let check = |record: &Record| verify_with(record, &record.pages(4), witness.clone());
    record.bodies.push(record.receipt(Some("b1")));
    assert_eq!(check(&record).unwrap().witnesses, 1);
    record.bodies[1]["principal"]["id"] = "agent:other".into();
    assert!(verify(&record, &record.pages(4)).is_ok());
    assert_fault(check(&record), Code::ChainBroken, 9, "witness saw");
    record.bodies.truncate(6);
    assert_fault(check(&record), Code::EvidenceTruncated, 7, "reached 9");
    assert_fault(check(&Record::new()), Code::ChainBroken, 0, "genesis");
}

#[test]
fn a_callers_receipt_vouches_for_itself_and_its_benchs_past() {
    let mut record = Record::new();
    let mut own = Record::new();
    (own.chains, own.bodies) = (record.chains.clone(), record.bodies.clone());
    let mut given = kept(&own.kept_by("b1").page(), 1);
    given["replayed"] = true.into();
    let witness = Witness::receipt(given.clone()).ok();
    let check = |record: &Record| verify_with(record, &record.pages(4), witness.clone());
    assert_eq!(check(&record).unwrap().witnesses, 1);
    let from_a_page = Witness::receipt(kept(&record.page(), 3)).unwrap();
    assert!(verify_with(&record, &record.pages(4), Some(from_a_page)).is_ok());

    record.bodies[1]["principal"]["id"] = "agent:other".into();
    assert_fault(check(&record), Code::ChainBroken, 5, "different history");
    record.bodies[4]["principal"]["id"] = "agent:other".into();
    assert_fault(check(&record), Code::ChainBroken, 5, "differs");
    record.bodies.truncate(4);
    assert_eq!(check(&record).unwrap_err().code, Code::EvidenceTruncated);
    given["mode"] = "hardware".into();
    assert!(Witness::receipt(given).is_err());
}

fn read(text: &[u8]) -> Result<Vec<Bundle>, MhsError> {
    read_pages(text).collect()
}

#[test]
fn a_file_reads_however_it_was_saved() {
    let record = Record::new();
    let line = |page: &Bundle| json::to_raw(page).get().to_owned();
    let lines: Vec<_> = record.pages(4).iter().map(line).collect();
    let whole = json::to_value(&record.page());
    for text in [
        lines.join("\n"),
        format!("\u{feff}{} \r\n\r\n", lines.join("\r\n")),
        format!("{whole:#}"),
        json!({"jsonrpc": "2.0", "id": 1, "result": whole}).to_string(),
    ] {
        let pages = read(text.as_bytes()).unwrap();
        assert_eq!(verify(&record, &pages).unwrap().receipts, 9);
    }
}

#[test]
fn a_file_that_is_not_evidence_is_told_why() {
    let page = json::to_raw(&Record::new().page()).get().to_owned();
    let twice = page.replacen("\"count\"", "\"count\":1,\"count\"", 1);
    let trailing = format!("{page}\nnotes");
    for (text, words) in [
        (&page.as_bytes()[..page.len() / 2], "cut off in the middle"),
        (twice.as_bytes(), "duplicate field `count`"),
        (trailing.as_bytes(), "page 2 is not a JSON object"),
        (b"\xff\xfe{\0", "UTF-16"),
        (b"{}", "missing field"),
        (
            br#"{"bundle_version": "2.0.0"}"#,
            "bundle_version \"2.0.0\"",
        ),
    ] {
        let error = read(text).unwrap_err();
        assert!(error.message.contains(words), "{error}");
    }
}
