//! A receipt as text in cells. Nothing in a cell is invisible or reorders what is shown.

use fabric_schemas::chain::Link;
use fabric_schemas::display::{json_text, plain, word};
use fabric_schemas::json::abridge;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, MhsError, RawJson};
use serde::Serialize;

/// A spreadsheet's cell holds 32,767 UTF-16 units, and a character may take two.
pub const MAX_CELL_CHARS: usize = 16_000;

pub struct Row {
    pub link: Link,
    pub receipt: Receipt,
}

impl Row {
    pub fn of(text: &RawJson) -> Result<Self, MhsError> {
        let unreadable = |cause: &str| {
            let (cause, text) = (abridge(cause, 200), abridge(text.get(), 200));
            let message = format!("a receipt cannot be shown ({cause}): {text}");
            MhsError::new(Code::EvidenceSchemaInvalid, message).remedy("Save it as JSON Lines.")
        };
        let receipt: Receipt =
            serde_json::from_str(text.get()).map_err(|error| unreadable(&error.to_string()))?;
        let link = (receipt.evidence).ok_or_else(|| unreadable("it has no `evidence` link"))?;
        Ok(Self { link, receipt })
    }

    pub fn principal(&self) -> String {
        text(self.receipt.principal.as_ref().map_or("", |it| &it.id))
    }

    pub fn approvers(&self) -> String {
        let approvals = self.receipt.approvals.iter();
        let names: Vec<_> = approvals.map(|it| it.principal.as_str()).collect();
        text(&names.join(", "))
    }

    pub fn input(&self) -> String {
        document(&self.receipt.vendor.fabric.input)
    }

    pub fn output(&self) -> String {
        (self.receipt.output.as_ref().map(document)).unwrap_or_default()
    }

    pub fn error_code(&self) -> String {
        text(&word(&self.receipt.error.as_ref().map(|error| &error.code)))
    }

    pub fn error_message(&self) -> String {
        text(self.receipt.error.as_ref().map_or("", |it| &it.message))
    }

    /// Who resolved or cancelled it, and why.
    pub fn intervention(&self) -> String {
        let resolved = self.receipt.vendor.resolution.as_ref();
        let cancelled = (self.receipt.cancellation.as_ref())
            .map(|it| format!("cancelled by {}: {}", it.requested_by, it.reason));
        text(
            &resolved
                .map(ToString::to_string)
                .or(cancelled)
                .unwrap_or_default(),
        )
    }

    /// The `unknown` receipt that this one settles.
    pub fn settles(&self) -> String {
        let unknown = self.receipt.vendor.reconciles.as_ref();
        word(&unknown.map(|it| it.receipt_id))
    }
}

pub fn text(text: &str) -> String {
    abridge(&plain(text), MAX_CELL_CHARS)
}

pub fn document(value: &impl Serialize) -> String {
    abridge(&json_text(value), MAX_CELL_CHARS)
}
