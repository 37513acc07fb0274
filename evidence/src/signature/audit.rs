//! Checks the signatures of runs in an export.
//!
//! A signature comes after what it covers, so the pages are read twice. Memory then grows with the
//! signatures, and not with the receipts or their labels.

use std::collections::BTreeMap;

use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, Digest, MhsError, Timestamp, json};

use super::{CheckedSignature, RUN_SIGNED, SignatureCheck, SignatureState, is_signable};
use crate::{Bundle, RESTORED};

/// It checks no chain and no seal, so it is for pages that the verifier has passed.
#[derive(Default)]
pub struct SignatureAudit {
    /// Each under the first of its labels.
    checks: BTreeMap<(String, String), Vec<SignatureCheck>>,
    restored_at: Option<Timestamp>,
}

impl SignatureAudit {
    /// The first reading.
    pub fn find_signatures(&mut self, page: &Bundle) {
        let texts = page.receipts.iter().map(|raw| raw.get());
        let wanted = texts.filter(|text| text.contains(RUN_SIGNED) || text.contains(RESTORED));
        for receipt in wanted.filter_map(|text| serde_json::from_str::<Receipt>(text).ok()) {
            if receipt.capability_id == RESTORED && receipt.vendor.fabric.bench.is_none() {
                self.restored_at = self.restored_at.max(Some(receipt.accepted_at));
            }
            if let Some(check) = SignatureCheck::of(&receipt) {
                let first = owned(check.labels().iter().next().unwrap_or_default());
                self.checks.entry(first).or_default().push(check);
            }
        }
    }

    pub fn has_signatures(&self) -> bool {
        !self.checks.is_empty()
    }

    /// The second reading.
    pub fn compare(&mut self, page: &Bundle) {
        for text in page.receipts.iter().map(|raw| raw.get()) {
            let receipt = serde_json::from_str::<Receipt>(text).ok();
            if let Some(receipt) = receipt.filter(is_signable) {
                self.compare_receipt(&receipt, text);
            }
        }
    }

    fn compare_receipt(&mut self, receipt: &Receipt, text: &str) -> Option<()> {
        let origin = &receipt.vendor.fabric;
        let mut labels = Vec::from_iter(origin.labels.iter().map(owned));
        // A step belongs to its plan even if its caller's labels left no room for that one.
        let plan = (origin.step.as_ref()).map(|it| ("plan".to_owned(), it.plan_id.to_string()));
        if let Some(plan) = plan.filter(|plan| !labels.contains(plan)) {
            labels.push(plan);
        }
        labels.iter().find(|it| self.checks.contains_key(*it))?;
        let body = Digest::of_bytes(json::canonical_without(text, "evidence")?.as_bytes());
        for label in &labels {
            for check in self.checks.get_mut(label).into_iter().flatten() {
                if (check.labels().iter()).all(|it| labels.contains(&owned(it))) {
                    check.see(receipt.evidence?.seq, body);
                }
            }
        }
        Some(())
    }

    /// The signatures by their time, for pages that began with the receipt `first_seq`.
    pub fn finish(self, first_seq: u64) -> Result<Vec<CheckedSignature>, MhsError> {
        let checks = self.checks.into_values().flatten();
        let mut checked = Vec::from_iter(checks.map(|it| it.finish(first_seq, self.restored_at)));
        checked.sort_by_key(|it| it.signed.signature.at);
        if let Some(wrong) = (checked.iter()).find(|it| it.state == SignatureState::Differs) {
            let message = format!("the signature of {} is wrong: {wrong}", wrong.signed.labels);
            let error = MhsError::new(Code::ChainBroken, message).reason("signature_differs");
            return Err(error.detail("receipt_id", wrong.receipt_id));
        }
        Ok(checked)
    }
}

fn owned((key, value): (&str, &str)) -> (String, String) {
    (key.to_owned(), value.to_owned())
}
