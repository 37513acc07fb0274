//! An evidence file, as `labfabric evidence verify` reads it.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use fabric_evidence::{Bundle, Verifier, read_pages};
use fabric_schemas::{MhsError, json};

use super::assert_brief;

/// The facility that wrote the seeds. Its keys are gone, so nothing else can be sealed for it.
const CA: &str = include_str!("../seeds/evidence-ca.pem");
const EXPORT: &[u8] = include_bytes!("../seeds/evidence/export.jsonl");

static GENUINE: LazyLock<BTreeSet<String>> = LazyLock::new(|| sealed_in(EXPORT).unwrap());

pub fn accepts(input: &[u8]) -> bool {
    sealed_in(input)
        .inspect(|sealed| assert!(sealed.is_subset(&GENUINE), "a forged receipt verifies"))
        .inspect_err(|error| assert_brief(&error.message))
        .is_ok()
}

/// The bodies of the benches' receipts, if the file verifies.
fn sealed_in(file: &[u8]) -> Result<BTreeSet<String>, MhsError> {
    let (mut verifier, mut sealed) = (Verifier::new(CA).unwrap(), BTreeSet::new());
    for page in read_pages(file) {
        let page: Bundle = page?;
        verifier.page(&page)?;
        for receipt in &page.receipts {
            let mut body = json::parse(receipt.get().as_bytes()).unwrap();
            body.as_object_mut().unwrap().remove("evidence");
            if body["x-vendor"]["fabric"]["bench"].is_string() {
                sealed.insert(json::canonical(&body));
            }
        }
    }
    verifier.finish().map(|_| sealed)
}
