//! Results and errors as a host gets them (TPT-037 to TPT-039, TPT-047).

use fabric_facade::Document;
use fabric_plan::CLASS;
use fabric_schemas::receipt::{Receipt, Status, Verification};
use fabric_schemas::{CapabilityId, Code, MhsError, json};
use rmcp::ErrorData;
use rmcp::model::{CallToolResult, ContentBlock, ErrorCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::advice::{Plan, describe_error};
use super::fixed;
use super::resources::artifact_uri;
use super::summary::{brief_receipt, summarise_arrays};

/// 4 MiB, less room for what surrounds a result.
const MAX_RESULT_BYTES: usize = 4 * 1024 * 1024 - 4096;

/// The words repeat no more of a receipt's output.
const MAX_OUTPUT_CHARS: usize = 400;

const NOT_DONE: &str = "Nothing was done. ";
const NOT_KNOWN: &str = "It is not known whether it acted. ";
const NOT_SAFE: &str = "The safe state is NOT confirmed, so an output may still be on. ";

pub type Answer = Result<Reply, MhsError>;

/// Many hosts show a model nothing but the text, so that has all that `structured` has.
pub struct Reply {
    /// The receipt or the result.
    document: Value,
    /// What happened and what to do next, on one line.
    words: String,
    /// The receipt's `output`, until the words have it.
    output: Option<String>,
    structured: Value,
    is_error: bool,
}

impl Reply {
    /// `result` is a JSON object.
    pub fn of(result: impl Serialize) -> Self {
        let structured = json::to_value(&result);
        Self {
            document: structured.clone(),
            words: String::new(),
            output: None,
            structured,
            is_error: false,
        }
    }

    /// What a model needs of a receipt.
    pub fn receipt(receipt: &Document<Receipt>) -> Self {
        Self::receipt_with_output(receipt, receipt.output.clone())
    }

    /// `output` stands in for the receipt's own.
    pub fn receipt_with_output(receipt: &Document<Receipt>, mut output: Option<Value>) -> Self {
        let mut shown = brief_receipt(&receipt.json, receipt.status == Status::Completed);
        let is_summarised = output.as_mut().is_some_and(summarise_arrays);
        shown.extend(output.map(|it| ("output".to_owned(), it)));
        // The words name these two.
        let mut in_text = shown.clone();
        in_text.retain(|name, _| name != "device_id" && name != "capability_id");
        let reply = Self::showing(receipt, shown.into(), &in_text.into());
        match is_summarised {
            true => reply.and("Long arrays are summarised; mhs__outcome has the whole receipt."),
            false => reply,
        }
    }

    pub fn whole_receipt(receipt: &Document<Receipt>) -> Self {
        Self::showing(receipt, receipt.json.clone(), &receipt.json)
    }

    fn showing(receipt: &Receipt, shown: Value, in_text: &Value) -> Self {
        let plan = (receipt.output.as_ref())
            .filter(|_| receipt.capability_id == CLASS)
            .and_then(|it| Plan::deserialize(it).ok());
        let is_error = receipt.status != Status::Completed && !receipt.status.is_in_progress();
        let error = receipt.error.as_ref().filter(|_| is_error);
        let operation_id = shown.get("operation_id").cloned();
        let mut reply = Self {
            document: in_text.clone(),
            words: heading(receipt, plan.as_ref()),
            output: (shown.get("output"))
                .filter(|_| plan.is_none())
                .map(|it| json::abridge(&it.to_string(), MAX_OUTPUT_CHARS)),
            structured: json!({"receipt": shown, "mhs_error": error}),
            is_error,
        };
        if is_error {
            reply = reply.with_output();
        }
        reply = reply.and(&advice(receipt, plan.as_ref()));
        if let Some(id) = operation_id {
            reply = reply.with(
                "operation",
                json!({"operation_id": id, "status": receipt.status}),
            );
        }
        if !receipt.artifacts.is_empty() {
            let uris: Value = (receipt.artifacts.iter())
                .map(|it| artifact_uri(&receipt.device_id, it.digest))
                .collect();
            reply = reply
                .and(&format!("Its artifacts are the resources {uris}."))
                .with("artifacts", uris);
        }
        reply
    }

    pub fn and(mut self, sentence: &str) -> Self {
        self.words = format!("{} {sentence}", self.words).trim().to_owned();
        self
    }

    pub fn prefixed_with(mut self, sentence: &str) -> Self {
        self.words = format!("{sentence} {}", self.words);
        self
    }

    /// Says how much was done, such as the volume that went in.
    pub fn with_output(mut self) -> Self {
        match self.output.take() {
            Some(output) => self.and(&format!("It reported {output}.")),
            None => self,
        }
    }

    pub fn with(mut self, name: &str, member: Value) -> Self {
        self.structured[name] = member;
        self
    }

    /// Adds a member that the text has too.
    pub fn showing_also(mut self, name: &str, member: Value) -> Self {
        self.document[name] = member.clone();
        self.with(name, member)
    }

    pub fn error_if(self, is_error: bool) -> Self {
        Self { is_error, ..self }
    }

    /// An error leads with its words, because some hosts cut an error's text short.
    fn text(&self) -> String {
        let words = self.words.replace(char::is_control, " ");
        match (words.is_empty(), self.is_error) {
            (true, _) => self.document.to_string(),
            (false, true) => format!("{words}\n{}", self.document),
            (false, false) => format!("{}\n{words}", self.document),
        }
    }
}

/// What did and did not happen.
fn heading(receipt: &Receipt, plan: Option<&Plan>) -> String {
    if let Some(plan) = plan {
        return plan.heading(receipt.status);
    }
    let makes_safe =
        [CapabilityId::ESTOP, CapabilityId::SAFE_STATE].contains(&receipt.capability_id.as_str());
    let lead = match receipt.status {
        Status::Accepted | Status::Running | Status::Completed => "",
        _ if makes_safe => NOT_SAFE,
        Status::Rejected => NOT_DONE,
        Status::Failed | Status::Cancelled => "It did not finish, and may have acted in part. ",
        Status::Unknown => NOT_KNOWN,
    };
    let device = receipt.device_id.path();
    format!(
        "{lead}{}: {} on {device}.",
        receipt.status, receipt.capability_id
    )
}

fn advice(receipt: &Receipt, plan: Option<&Plan>) -> String {
    let mut said = Vec::new();
    if receipt.vendor.fabric.verification == Some(Verification::Unverifiable) {
        said.push("Not read back.".to_owned());
    }
    if let Some(cancel) = &receipt.cancellation {
        let state = if cancel.safe_state_achieved {
            "was"
        } else {
            "was NOT"
        };
        said.push(format!(
            "Cancelled by {} ({}). The safe state {state} reached.",
            cancel.requested_by, cancel.reason
        ));
    }
    said.extend(
        plan.and_then(Plan::next)
            .or(receipt.error.as_ref().map(describe_error)),
    );
    let next = match (receipt.status.is_in_progress(), plan) {
        (true, Some(_)) => Some("Follow it with mhs__plans and its plan_id. Do not send it again."),
        (true, None) => {
            Some("Follow it with mhs__operations and its operation_id. Do not send it again.")
        }
        _ => is_overdue(receipt).then_some("mhs__outcome gives its end, by the command_id."),
    };
    said.extend(next.map(str::to_owned));
    said.join(" ")
}

/// A short command that has outlasted its deadline, and goes on.
pub fn is_overdue(receipt: &Receipt) -> bool {
    let is_timeout = |error: &MhsError| error.code == Code::OutcomeTimeout;
    receipt.status == Status::Unknown && receipt.error.as_ref().is_some_and(is_timeout)
}

/// Whether a command that was answered with `error`, and no receipt, may have acted.
pub fn may_have_acted(error: &MhsError) -> bool {
    use Code::{Internal, OutcomeTimeout, OutcomeUnknown, TransportProtocol};
    matches!(
        error.code,
        OutcomeUnknown | OutcomeTimeout | TransportProtocol | Internal
    )
}

pub fn tool_result(answer: Answer, tool: &str) -> CallToolResult {
    let lead = match &answer {
        Err(_) if [fixed::STOP, fixed::SAFE].contains(&tool) => NOT_SAFE,
        Err(error) if fixed::commands(tool) && may_have_acted(error) => NOT_KNOWN,
        Err(_) if fixed::commands(tool) => NOT_DONE,
        _ => "",
    };
    let result = answer.and_then(|reply| {
        let mut result = CallToolResult::success(vec![ContentBlock::text(reply.text())]);
        result.is_error = Some(reply.is_error);
        result.structured_content = Some(reply.structured);
        bounded(result)
    });
    result.unwrap_or_else(|error| {
        let error = error.redacted();
        // The code stays first (TPT-039).
        let words = describe_error(&error).replacen(": ", &format!(": {lead}"), 1);
        let text = format!("{words}\n{}", json::to_value(&error));
        let mut result = CallToolResult::error(vec![ContentBlock::text(text)]);
        result.structured_content = Some(json!({"receipt": null, "mhs_error": error}));
        result
    })
}

/// A receipt always fits: its input is at most 1 MiB, and a large output is an artifact.
pub fn bounded<T: Serialize>(result: T) -> Result<T, MhsError> {
    if json::to_raw(&result).get().len() <= MAX_RESULT_BYTES {
        return Ok(result);
    }
    let error = MhsError::new(
        Code::PayloadTooLarge,
        "the answer is over MCP's limit of 4 MiB",
    );
    Err(error.remedy("Ask for less: one device, or fewer receipts."))
}

/// For the requests that have no `isError`.
pub fn protocol_error(error: MhsError) -> ErrorData {
    let error = error.redacted();
    let code = match error.code {
        Code::DeviceUnknown | Code::ResourceUnknown | Code::EvidenceUnknown => {
            ErrorCode::RESOURCE_NOT_FOUND
        }
        Code::InvalidParams => ErrorCode::INVALID_PARAMS,
        _ => ErrorCode::INTERNAL_ERROR,
    };
    ErrorData::new(code, describe_error(&error), Some(json::to_value(&error)))
}
