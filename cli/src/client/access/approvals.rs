//! `labfabric approvals`, and a caller's wait for one.

use std::time::Duration;

use fabric_facade::client::Client;
use fabric_facade::methods::{
    ApprovalState, DecideApproval, GetSafetyStatus, GrantedPermit, ListApprovals,
};
use fabric_facade::{Request, parse_param};
use fabric_schemas::{ApprovalId, Code, DeviceId, MhsError, PermitId};

use super::signatures::signing;
use super::{Connection, Context, Outcome, output, word};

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
    pub async fn run(&self, connection: &Connection) -> Outcome {
        let context = &Context::at(connection)?;
        let (Self::Approve { id, reason } | Self::Deny { id, reason }) = self else {
            return list(context).await;
        };
        let approve = matches!(self, Self::Approve { .. });
        let decide = DecideApproval {
            approval_id: id.clone(),
            approve,
            reason: parse_param("reason", reason)?,
        };
        context.show(&signing(context, connection, decide).await?, |decided| {
            let state = match decided.state {
                ApprovalState::Pending => "awaits a second operator".to_owned(),
                state => word(&state),
            };
            output::line(format!("{state}: {}", decided.summary));
        })
    }
}

async fn list(context: &Context) -> Outcome {
    let answer = context.ask(ListApprovals {}).await?;
    if context.json || answer.approvals.is_empty() {
        return context.show(&answer, |_| output::line("Nothing awaits approval."));
    }
    for approval in &answer.approvals {
        let permit_request = &approval.permit_request;
        let subject = &permit_request.subject;
        let so_far: Vec<_> = approval.approved_by.iter().map(|it| &it.by).collect();
        let risk = format!(
            "{} ({})",
            word(&permit_request.risk_class),
            permit_request.mode
        );
        output::line(format!(
            "{}: {}",
            approval.approval_id, permit_request.summary
        ));
        let facts = [
            ("capability", word(&subject.capability_id)),
            ("risk", risk),
            ("hazards", word(&permit_request.hazards)),
            (
                "interlocks",
                interlocks(&context.client, &subject.device_id).await,
            ),
            ("needs", output::count(permit_request.approvers, "operator")),
            ("approved by", word(&so_far)),
            ("not by you", word(&approval.refusal)),
            ("digest", word(&subject.input_digest)),
            ("expires", word(&approval.expires_at)),
        ];
        output::facts(facts.into_iter().filter(|(_, fact)| !fact.is_empty()));
    }
    context.show(&answer, |_| output::not_certified())
}

/// An operator sees every interlock of the device before deciding (SAFE-026).
async fn interlocks(client: &Client, device: &DeviceId) -> String {
    if device.bench().is_none() {
        return String::new();
    }
    match client.send(GetSafetyStatus::of(device)).await {
        Ok(status) => {
            let interlocks = status.interlocks.iter();
            let states = interlocks.map(|it| format!("{} is {}", it.id, word(&it.state)));
            Vec::from_iter(states).join(", ")
        }
        Err(error) => format!("NOT known: {}", error.message),
    }
}

/// Asks for a permit, and waits until operators decide or the request expires. Gives its id.
pub async fn await_permit(
    client: &Client,
    request: Request<GrantedPermit>,
) -> Result<PermitId, MhsError> {
    let mut asked = None;
    loop {
        let waiting = match client.send(request.clone()).await {
            Ok(permit) => return Ok(permit.permit_id),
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
