//! Checks the ledger of a `labfabric run` against the pages of an export (CORE-141).

use std::collections::BTreeMap;
use std::io::{BufReader, Read};

use fabric_schemas::receipt::Status;
use fabric_schemas::{CapabilityId, Code, CommandId, DeviceId, EndpointId, MhsError, ReceiptId};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Bundle;

const VERSION: u64 = 1;
/// How many receipts an error names, of each kind.
const MAX_NAMED: usize = 100;

#[derive(Deserialize)]
struct Ledger {
    endpoints: Vec<Endpoint>,
    receipts: Vec<Entry>,
    lost: Vec<Value>,
    outcome: String,
}

#[derive(Deserialize)]
struct Endpoint {
    endpoint_id: Option<EndpointId>,
}

/// What a ledger keeps of a receipt. A whole receipt reads as one too.
#[derive(Deserialize, PartialEq)]
struct Entry {
    receipt_id: ReceiptId,
    command_id: CommandId,
    endpoint_id: EndpointId,
    device_id: DeviceId,
    capability_id: CapabilityId,
    status: Status,
}

/// The result for a ledger that agrees with the export.
#[derive(Serialize)]
pub struct LedgerSummary {
    /// How many of its receipts the export has, with the same content.
    pub checked: usize,
    /// Commands whose end the run did not see.
    pub pending: usize,
    pub outcome: String,
}

pub struct LedgerCheck {
    ledger: Ledger,
    /// For each of the ledger's final receipts, what the export has under that id.
    found: BTreeMap<ReceiptId, Option<Entry>>,
}

impl LedgerCheck {
    /// The error says why `file` is not a ledger that this version reads.
    pub fn read(file: impl Read) -> Result<Self, String> {
        let not_one = |error| format!("it is not a ledger: {error}");
        let document: Value = serde_json::from_reader(BufReader::new(file)).map_err(not_one)?;
        let version = &document["ledger_version"];
        if *version != VERSION {
            let message = format!("its ledger_version is {version}, and only {VERSION} is known");
            return Err(message);
        }
        let ledger: Ledger = serde_json::from_value(document).map_err(not_one)?;
        let found = ledger.ended().map(|it| (it.receipt_id, None)).collect();
        Ok(Self { ledger, found })
    }

    pub fn page(&mut self, page: &Bundle) {
        // A receipt that cannot be read matches nothing, so the ledger's is reported as missing.
        let receipts = (page.receipts.iter())
            .filter_map(|receipt| serde_json::from_str::<Entry>(receipt.get()).ok());
        for receipt in receipts {
            if let Some(place) = self.found.get_mut(&receipt.receipt_id) {
                *place = Some(receipt);
            }
        }
    }

    /// The verdict, once every page of `endpoint`'s export has been seen.
    pub fn finish(&self, endpoint: &EndpointId) -> Result<LedgerSummary, MhsError> {
        let ledger = &self.ledger;
        let (mut checked, mut missing, mut mismatched) = (0, Vec::new(), Vec::new());
        for entry in ledger.ended().filter(|it| it.endpoint_id == *endpoint) {
            checked += 1;
            match self.found.get(&entry.receipt_id).and_then(Option::as_ref) {
                None => missing.push(entry.receipt_id),
                Some(recorded) if recorded != entry => mismatched.push(entry.receipt_id),
                Some(_) => {}
            }
        }

        let mut faults = Vec::new();
        if !(ledger.endpoints.iter()).any(|it| it.endpoint_id.as_ref() == Some(endpoint)) {
            let why = format!("the ledger does not list {endpoint}");
            faults.push(("endpoint_not_in_ledger", why));
        }
        if checked == 0 && !self.found.is_empty() {
            let why = format!("none of the ledger's receipts is from {endpoint}");
            faults.push(("no_receipts_for_endpoint", why));
        }
        if let Some(first) = missing.first() {
            let why = format!("the export lacks the ledger's receipt {first}");
            faults.push(("missing_receipts", why));
        }
        if let Some(first) = mismatched.first() {
            let why = format!("the ledger's receipt {first} differs from the export's");
            faults.push(("mismatched_receipts", why));
        }
        if faults.is_empty() {
            return Ok(LedgerSummary {
                checked,
                pending: ledger.receipts.len() - ledger.ended().count() + ledger.lost.len(),
                outcome: ledger.outcome.clone(),
            });
        }
        let (reasons, whys): (Vec<_>, Vec<_>) = faults.into_iter().unzip();
        missing.truncate(MAX_NAMED);
        mismatched.truncate(MAX_NAMED);
        Err(MhsError::new(Code::EvidenceUnknown, whys.join("; "))
            .detail("reasons", reasons)
            .detail("missing", missing)
            .detail("mismatched", mismatched)
            .remedy("Export this facility's whole record, after the run has ended."))
    }
}

impl Ledger {
    fn ended(&self) -> impl Iterator<Item = &Entry> {
        (self.receipts.iter()).filter(|entry| !entry.status.is_in_progress())
    }
}
