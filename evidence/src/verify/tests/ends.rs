//! A part of a chain never passes for the whole.

use fabric_schemas::{Code, Name};

use super::record::{Record, key};
use super::verify;
use crate::{Bundle, BundleSignature, CONTROL_ROLE, End, Signature};

/// The first two of three pages, edited to say that nothing follows.
fn cut_off(record: &Record) -> Vec<Bundle> {
    let mut pages = record.signed_pages(3);
    pages.pop();
    pages[1].fabric.more = false;
    pages
}

#[test]
fn a_pending_bench_makes_an_export_partial_and_cannot_be_edited_out() {
    let record = Record::new();
    let mut page = record.page();
    page.fabric.pending.push(Name::literal("b2"));
    record.sign(&mut page, "c1", CONTROL_ROLE);
    let verified = verify(&record, &[page.clone()]).unwrap();
    assert!(verified.partial && verified.gaps[0].starts_with("b2 could not be asked"));

    page.fabric.pending.clear();
    let error = verify(&record, &[page]).unwrap_err();
    assert_eq!(error.code, Code::SignatureInvalid);
}

#[test]
fn a_cut_off_export_is_not_whole_whichever_signatures_are_removed() {
    let record = Record::new();
    let without = |head: bool, notes: bool| {
        let mut pages = cut_off(&record);
        for page in &mut pages {
            page.bundle_version = "1.0.0".to_owned();
            page.signature.take_if(|_| head);
            page.fabric.signature.take_if(|_| notes);
        }
        let outcome = verify(&record, &pages);
        outcome.map(|it| it.partial).map_err(|it| it.code.clone())
    };
    for (head, notes) in [(false, false), (true, false), (false, true)] {
        assert_eq!(without(head, notes), Err(Code::SignatureInvalid));
    }
    assert_eq!(without(true, true), Ok(true));
}

#[test]
fn the_signed_end_of_one_page_does_not_fit_another() {
    let record = Record::new();
    let (mut pages, last) = (cut_off(&record), record.signed_pages(3).remove(2));
    (pages[1].created_at, pages[1].fabric.signature) = (last.created_at, last.fabric.signature);
    let error = verify(&record, &pages).unwrap_err();
    assert_eq!(error.code, Code::SignatureInvalid);
}

#[test]
fn a_benchs_seal_does_not_pass_for_the_end_of_its_chain() {
    let record = Record::new().kept_by("b1");
    let mut page = record.pages(2).remove(0);
    let seal = page.fabric.seals[0].clone();
    page.fabric.more = false;
    page.signature = Some(BundleSignature {
        signature: seal.signature,
        certificate: seal.certificate,
    });
    let verified = verify(&record, &[page]).unwrap();
    assert_eq!((verified.end, verified.partial), (End::Unsigned, true));
}

#[test]
fn a_members_export_of_version_1_0_0_is_still_whole() {
    let record = Record::new();
    let mut page = record.page();
    page.signature = Some(BundleSignature {
        signature: Signature::sign(&key("c1"), &page.head_digest),
        certificate: record.certify("c1", CONTROL_ROLE, &key("c1")),
    });
    let verified = verify(&record, &[page]).unwrap();
    assert_eq!((verified.end, verified.partial), (End::Stated, false));
}
