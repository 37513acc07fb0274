//! Results and errors as a host gets them (TPT-037 to TPT-039, TPT-047).

use fabric_schemas::plan::CLASS;
use fabric_schemas::receipt::{ArtifactRef, Status};
use fabric_schemas::{Code, DeviceId, MhsError, json};
use rmcp::ErrorData;
use rmcp::model::{CallToolResult, ContentBlock, ErrorCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::advice::{Plan, in_words};
use super::resources::artifact_uri;

/// 4 MiB, less room for what surrounds a result.
const MAX_RESULT_BYTES: usize = 4 * 1024 * 1024 - 4096;

pub type Answer = Result<Reply, MhsError>;

pub struct Reply {
    /// Many hosts show a model nothing else, so it has all that `structured` has.
    text: String,
    structured: Value,
}

/// What is read of a receipt. The receipt itself is passed on whole.
#[derive(Deserialize)]
pub struct Gist {
    pub status: Status,
    pub operation_id: Option<String>,
    device_id: Option<DeviceId>,
    #[serde(default)]
    capability_id: String,
    #[serde(default)]
    replayed: bool,
    #[serde(default)]
    artifacts: Vec<ArtifactRef>,
    error: Option<MhsError>,
}

impl Reply {
    /// `result` is a JSON object.
    pub fn of(result: impl Serialize) -> Self {
        let structured = json::to_value(&result);
        let text = structured.to_string();
        Self { text, structured }
    }

    pub fn receipt(receipt: Value) -> Answer {
        let gist: Gist = crate::client::decode(&receipt)?;
        let plan = (gist.capability_id == CLASS).then(|| Plan::deserialize(&receipt["output"]));
        let mut text = format!("{receipt}\n{}", gist.summary(plan.and_then(Result::ok)));
        let mut structured = json!({"receipt": receipt, "mhs_error": null});
        if let Some(id) = &gist.operation_id {
            structured["operation"] = json!({"operation_id": id, "status": gist.status});
        }
        if let (Some(device), [_, ..]) = (&gist.device_id, &gist.artifacts[..]) {
            let uris = gist
                .artifacts
                .iter()
                .map(|it| artifact_uri(device, it.digest));
            structured["artifacts"] = uris.collect();
            text += &format!(
                " Its artifacts are the resources {}.",
                structured["artifacts"]
            );
        }
        Ok(Self { text, structured })
    }
}

impl Gist {
    fn summary(&self, plan: Option<Plan>) -> String {
        let device = self.device_id.as_ref().map_or("", DeviceId::path);
        let mut line = match &plan {
            Some(plan) => plan.heading(),
            None => format!("{}: {} on {device}.", self.status, self.capability_id),
        };
        if self.replayed {
            line +=
                " This is the receipt of an earlier call with this command_id; nothing acted now.";
        }
        match (plan.as_ref().and_then(Plan::next), &self.error) {
            (Some(next), _) => line += &format!(" {next}"),
            (None, Some(error)) => line += &format!(" {}", in_words(error)),
            (None, None) => {}
        }
        let is_overdue = |error: &MhsError| error.code == Code::OutcomeTimeout;
        line += match (self.status.is_in_progress(), plan) {
            (true, Some(_)) => " Follow it with mhs__plans and its plan_id. Do not send it again.",
            (true, None) => {
                " Follow it with mhs__operations and its operation_id. Do not send it again."
            }
            _ if self.status == Status::Unknown && self.error.as_ref().is_some_and(is_overdue) => {
                " mhs__outcome gives its end, by the command_id."
            }
            _ => "",
        };
        line.replace(char::is_control, " ")
    }
}

pub fn tool_result(answer: Answer) -> CallToolResult {
    let result = answer.and_then(|reply| {
        let mut result = CallToolResult::success(vec![ContentBlock::text(reply.text)]);
        result.structured_content = Some(reply.structured);
        bounded(result)
    });
    result.unwrap_or_else(|error| {
        let error = error.redacted();
        let text = format!("{}\n{}", in_words(&error), json::to_value(&error));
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
    ErrorData::new(code, in_words(&error), Some(json::to_value(&error)))
}
