//! Exporting and verifying the record.

use std::time::Duration;

use fabric_evidence::{Bundle, ExportQuery, Verified, Verifier};
use fabric_evidence::{DEFAULT_PAGE_RECEIPTS, MAX_PAGE_RECEIPTS};
use fabric_facade::invalid_param;
use fabric_facade::methods::{ExportEvidence, VerifyEvidence, VerifyFault, VerifyReport};
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, DeviceId, Digest, MhsError, RawJson, ReceiptId, Timestamp, json};
use serde::Deserialize;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::{Answer, Call, Serve};

/// How long the endpoint spends on verifying its own record for one call.
const VERIFY_BUDGET: Duration = Duration::from_secs(45);

impl Serve for ExportEvidence {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let limit = self.limit.unwrap_or(DEFAULT_PAGE_RECEIPTS);
        if !(1..=MAX_PAGE_RECEIPTS).contains(&limit) {
            return Err(invalid_param(
                "limit",
                &format!("from 1 to {MAX_PAGE_RECEIPTS} receipts"),
            ));
        }
        let query = ExportQuery {
            device_id: permitted_chain(call, self.device_id).await?,
            since_receipt: self.since_receipt,
            limit,
            sign: self.sign,
        };
        Ok(call.endpoint.export(query).await?.into())
    }
}

impl Serve for VerifyEvidence {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        if call.params.contains_key("bundle_ref") {
            let message = "this endpoint fetches no bundle by reference";
            return Err(MhsError::new(Code::UnsupportedFeature, message)
                .remedy("Send `bundle`, or run `labfabric evidence verify` on the file."));
        }
        let mut verifier = Verifier::new(call.endpoint.ca_pem())?;
        let report = match self.bundle.map(Bundle::deserialize) {
            None => verify_own(call, self.device_id, verifier).await?,
            Some(Ok(bundle)) => {
                let revoked_before = call.endpoint.revoked_before();
                if revoked_before > Timestamp::default() && !is_recorded(call, &bundle).await {
                    verifier.revoke_before(revoked_before);
                }
                let tally = Tally::starting_with(&bundle);
                tally.report(check(verifier, bundle).await?.0.finish())
            }
            Some(Err(error)) => {
                let cause = json::abridge(&error.to_string(), 300);
                let message = format!("`bundle` is not a result of mhs.evidence.export: {cause}");
                return Err(MhsError::new(Code::EvidenceSchemaInvalid, message));
            }
        };
        Ok(report.into())
    }
}

/// Whether the endpoint's own record passes through the end of this page. If so, the page is
/// genuine even if the key that signed it has been revoked since.
async fn is_recorded(call: &Call<'_>, page: &Bundle) -> bool {
    let read = |receipt: &RawJson| serde_json::from_str::<Receipt>(receipt.get()).ok();
    let Some(last) = page.receipts.last().and_then(read) else {
        return false;
    };
    let is_of_bench = page.genesis.genesis_document.bench.is_some();
    let query = ExportQuery {
        device_id: is_of_bench.then_some(last.device_id),
        since_receipt: Some(last.receipt_id),
        limit: 1,
        sign: false,
    };
    let Ok(next) = call.endpoint.export(query).await else {
        return false;
    };
    let link = next.receipts.first().and_then(|it| read(it)?.evidence);
    link.map_or(next.head_digest, |link| link.prev_digest) == page.head_digest
}

async fn verify_own(
    call: &Call<'_>,
    device: Option<DeviceId>,
    mut verifier: Verifier,
) -> Result<VerifyReport, MhsError> {
    let give_up = Instant::now() + VERIFY_BUDGET;
    let mut query = ExportQuery {
        device_id: permitted_chain(call, device).await?,
        since_receipt: None,
        limit: DEFAULT_PAGE_RECEIPTS,
        sign: false,
    };
    while Instant::now() < give_up {
        let page = call.endpoint.export(query.clone()).await?;
        let tally = Tally {
            first_seq: 1,
            head_digest: page.head_digest,
        };
        query.since_receipt = page.receipts.last().and_then(receipt_id);
        let more = page.fabric.more && query.since_receipt.is_some();
        let holds;
        (verifier, holds) = check(verifier, page).await?;
        if !(holds && more) {
            return Ok(tally.report(verifier.finish()));
        }
    }
    let message = "the record is too long to verify within one call";
    Err(MhsError::new(Code::OutcomeTimeout, message)
        .remedy("Run `labfabric evidence export`, then `labfabric evidence verify`."))
}

/// Hashing a page takes long enough to keep it off the threads that serve stops.
async fn check(mut verifier: Verifier, page: Bundle) -> Result<(Verifier, bool), MhsError> {
    let checked = spawn_blocking(move || {
        let holds = verifier.page(&page).is_ok();
        (verifier, holds)
    });
    let failed = |error| MhsError::new(Code::Internal, format!("the verifier failed: {error}"));
    checked.await.map_err(failed)
}

/// What the pages claim, for a report that cannot vouch for them.
struct Tally {
    first_seq: u64,
    head_digest: Digest,
}

impl Tally {
    fn starting_with(page: &Bundle) -> Self {
        Self {
            first_seq: page
                .truncation
                .as_ref()
                .map_or(1, |cut| cut.first_retained_seq),
            head_digest: page.head_digest,
        }
    }

    fn report(self, outcome: Result<Verified, MhsError>) -> VerifyReport {
        let finding = outcome.as_ref().err().map(|error| VerifyFault {
            seq: error.details.get("seq").and_then(|seq| seq.as_u64()),
            mhs_code: error.code.clone(),
            detail: error.message.clone(),
        });
        let bad_seq = finding
            .as_ref()
            .and_then(|finding| finding.seq)
            .unwrap_or(0);
        let before_fault = bad_seq.saturating_sub(self.first_seq);
        VerifyReport {
            valid: outcome.is_ok(),
            checked: outcome
                .as_ref()
                .map_or(before_fault, |verified| verified.receipts),
            head_digest: self.head_digest,
            errors: finding.into_iter().collect(),
            verified: outcome.ok(),
        }
    }
}

/// The device whose bench's chain is meant, if any. A chain cannot be filtered and still be
/// verified, so the caller must be allowed to read every device in it.
async fn permitted_chain(
    call: &Call<'_>,
    device: Option<DeviceId>,
) -> Result<Option<DeviceId>, MhsError> {
    call.named_session().await?;
    let bench = match &device {
        Some(id) => call.readable_device(id)?.device_id.bench(),
        None => None,
    };
    let (directory, control) = (
        call.endpoint.devices(),
        call.endpoint.endpoint_id().control_device(),
    );
    let mut scope = directory
        .keys()
        .filter(|id| bench.is_none() || id.bench() == bench);
    // Retired benches are in the facility's chain too, so a grant on today's benches will not do.
    let permitted = scope.all(|id| call.caller.may_read(id))
        && (bench.is_some() || call.caller.may_read(&control));
    if permitted {
        return Ok(device);
    }
    let whole = bench.map_or("the endpoint".to_owned(), |bench| format!("bench {bench}"));
    let message = format!("this chain needs the right to read every device of {whole}");
    Err(MhsError::new(Code::Forbidden, message))
}

fn receipt_id(receipt: &RawJson) -> Option<ReceiptId> {
    #[derive(Deserialize)]
    struct Identified {
        receipt_id: ReceiptId,
    }
    let identified: Identified = serde_json::from_str(receipt.get()).ok()?;
    Some(identified.receipt_id)
}
