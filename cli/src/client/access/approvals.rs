//! `labfabric approvals`, and a caller's wait for one.

use std::time::Duration;

use fabric_facade::client::Client;
use fabric_schemas::{ApprovalId, Code, MhsError};
use serde_json::{Value, json};

use super::{Desk, Outcome, items, output, word};
use crate::client::DEADLINE_MS;

const ASK_EVERY: Duration = Duration::from_millis(500);

#[derive(clap::Subcommand)]
pub enum Approvals {
    /// Show what awaits a decision: everything for an operator, else your own requests
    List,
    /// Approve exactly what `approvals list` shows under this id
    Approve {
        id: ApprovalId,
        /// Why, for the record
        #[arg(long)]
        reason: Option<String>,
    },
    /// Deny a request
    Deny {
        id: ApprovalId,
        /// Why: the record keeps it, and whoever asked is told
        #[arg(long)]
        reason: Option<String>,
    },
}

impl Approvals {
    pub async fn run(&self, desk: &Desk) -> Outcome {
        let (Self::Approve { id, reason } | Self::Deny { id, reason }) = self else {
            return list(desk).await;
        };
        let approve = matches!(self, Self::Approve { .. });
        let params = json!({"approval_id": id, "approve": approve, "reason": reason});
        desk.show(&desk.ask("approvals.decide", params).await?, |decided| {
            let state = match word(&decided["state"]) {
                state if state == "pending" => "awaits a second operator".to_owned(),
                state => state,
            };
            output::line(format!("{state}: {}", word(&decided["summary"])));
        })
    }
}

async fn list(desk: &Desk) -> Outcome {
    let answer = desk.ask("approvals.list", json!({})).await?;
    let approvals = items(&answer["approvals"]);
    if desk.json || approvals.is_empty() {
        return desk.show(&answer, |_| output::line("Nothing awaits approval."));
    }
    for approval in approvals {
        let field = |name: &str| word(&approval[name]);
        let so_far: Vec<_> = items(&approval["approved_by"])
            .iter()
            .map(|it| &it["by"])
            .collect();
        output::line(format!("{}: {}", field("approval_id"), field("summary")));
        let facts = [
            ("capability", field("capability_id")),
            (
                "risk",
                format!("{} ({})", field("risk_class"), field("mode")),
            ),
            ("hazards", field("hazards")),
            (
                "interlocks",
                interlocks(&desk.client, &approval["device_id"]).await,
            ),
            (
                "needs",
                output::count(approval["approvers"].as_u64().unwrap_or(1), "operator"),
            ),
            ("approved by", word(&so_far)),
            ("digest", field("input_digest")),
            ("expires", field("expires_at")),
        ];
        output::facts(facts.into_iter().filter(|(_, fact)| !fact.is_empty()));
    }
    desk.show(&answer, |_| output::not_certified())
}

/// An operator sees every interlock of the device before deciding (SAFE-026).
async fn interlocks(client: &Client, device: &Value) -> String {
    let params = json!({"device_id": device, "deadline_ms": DEADLINE_MS});
    match client.call("mhs.safety.status", params).await {
        Ok(status) => {
            let state = |it: &Value| format!("{} is {}", word(&it["id"]), word(&it["state"]));
            word(
                &items(&status["interlocks"])
                    .iter()
                    .map(state)
                    .collect::<Vec<_>>(),
            )
        }
        Err(error) => format!("NOT known: {}", error.message),
    }
}

/// Asks for a permit, and waits until operators decide or the request expires. Gives its id.
pub async fn await_permit(client: &Client, params: Value) -> Result<Value, MhsError> {
    let mut asked = None;
    loop {
        let waiting = match client.call("mhs.safety.permit", params.clone()).await {
            Ok(mut permit) => return Ok(permit["permit_id"].take()),
            Err(error) if error.code == Code::ApprovalRequired => error,
            Err(error) => return Err(error),
        };
        let id = waiting.details.get("approval_id").cloned();
        match &asked {
            None => output::note(format!("Waiting: {}", waiting.message)),
            Some(first) if *first == id => {}
            Some(_) => {
                let message =
                    "the request expired, or the device was stopped, before it was approved";
                return Err(MhsError::new(Code::ApprovalRequired, message));
            }
        }
        asked = Some(id);
        tokio::time::sleep(ASK_EVERY).await;
    }
}
