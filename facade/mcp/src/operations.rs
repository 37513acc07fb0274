//! The tools for commands that outlast their answer, or whose outcome nobody knows.

use std::cmp::Reverse;

use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{MhsError, OperationId, SessionId};
use futures::{StreamExt, stream};
use serde::Deserialize;
use serde_json::json;

use super::Projection;
use super::command::chosen_id;
use super::host::{Host, WaitArgument};
use super::reply::{Answer, Reply};
use super::sessions::has_lapsed;
use fabric_facade::invalid_param;
use fabric_facade::methods::{CancelOperation, GetOperation, ListOperations, ReconcileCommand};
use fabric_facade::{Document, IntoRequest};

/// The newest operations that are listed, beside all that still run.
const MAX_ENDED: usize = 50;
const SESSIONS_AT_ONCE: usize = 8;

#[derive(Deserialize)]
pub struct WhichOperation {
    operation_id: Option<String>,
    cancel_operation_id: Option<String>,
}

#[derive(Deserialize)]
pub struct WhichCommand {
    device_id: String,
    command_id: String,
}

impl Projection {
    pub(super) async fn operations(
        &self,
        which: WhichOperation,
        patience: WaitArgument,
        host: &Host,
    ) -> Answer {
        match (which.operation_id, which.cancel_operation_id) {
            (None, None) => self.list_operations().await,
            (Some(id), None) => self.follow(&id, patience, host).await,
            (Some(one), Some(other)) if one != other => Err(invalid_param(
                "operation_id",
                "leave it out when you cancel",
            )),
            (_, Some(id)) => self.cancel_operation(&id).await,
        }
    }

    /// Here a cancellation is what was asked for, so it is an error only if the device is not safe.
    async fn cancel_operation(&self, id: &str) -> Answer {
        let receipt = self.about(CancelOperation::new(id, None)).await?;
        let reply = self.reply(&receipt).await;
        Ok(match (receipt.status, &receipt.cancellation) {
            (Status::Cancelled, Some(cancel)) => reply.error_if(!cancel.safe_state_achieved),
            (Status::Completed, _) => reply
                .prefixed_with("Nothing was cancelled: it had already ended.")
                .with_output(),
            _ => reply,
        })
    }

    pub(super) async fn outcome(&self, command: WhichCommand) -> Answer {
        let device_id = self.device_id(&command.device_id)?;
        let command_id = chosen_id(&command.command_id);
        let receipt = if device_id == self.endpoint_id.control_device() {
            let operation_id = OperationId::of_plan(command_id).to_string();
            self.about(GetOperation { operation_id }).await?
        } else {
            let reconcile = ReconcileCommand {
                device_id,
                command_id,
            };
            self.call(reconcile.verbatim()).await?
        };
        Ok(Reply::whole_receipt(&receipt))
    }

    /// An operation is its principal's, so any session will do. One that is open already needs no quorum.
    async fn about(
        &self,
        request: impl IntoRequest<Result = Receipt>,
    ) -> Result<Document<Receipt>, MhsError> {
        let request = request.verbatim();
        if self.memory.sessions.is_empty()
            && let Some(session) = self.session_elsewhere(None, None).await
        {
            match self.call_in(&session, request.clone()).await {
                Err(error) if has_lapsed(&error) => {}
                outcome => return outcome,
            }
        }
        self.call_within(&self.any_scope(true).await?, request)
            .await
    }

    async fn follow(&self, id: &str, patience: WaitArgument, host: &Host) -> Answer {
        let poll = || async {
            let operation_id = id.to_owned();
            let receipt = self.about(GetOperation { operation_id }).await?;
            host.report_receipt(&receipt).await;
            let is_over = !receipt.status.is_in_progress();
            Ok::<_, MhsError>((receipt, is_over))
        };
        let (first, is_over) = poll().await?;
        if is_over {
            return Ok(self.reply(&first).await);
        }
        // A plan's operation is of no instrument.
        let Ok(device) = self.manifest(first.device_id.as_str()).await else {
            return Ok(self.reply(&host.wait(&patience, poll).await?).await);
        };
        let receipt = tokio::select! {
            never = self.feed_watchdog(&device, &first.session_id) => match never {},
            receipt = host.wait(&patience, poll) => receipt?,
        };
        Ok(self.with_term(self.reply(&receipt).await, &device).await)
    }

    /// Whether none of the session's work is still running.
    pub(super) async fn is_idle(&self, session: &SessionId) -> Result<bool, MhsError> {
        let listed = self.call_in(session, ListOperations::default()).await?;
        Ok(!listed.operations.iter().any(|it| it.state.is_in_progress()))
    }

    async fn list_operations(&self) -> Answer {
        let ask = |session: SessionId| async move {
            self.call_in(&session, ListOperations::default()).await
        };
        let mut answers =
            (stream::iter(self.memory.sessions.commanding()).map(ask)).buffered(SESSIONS_AT_ONCE);
        let (mut operations, mut errors) = (Vec::new(), Vec::new());
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(listed) => operations.extend(listed.operations),
                Err(error) if has_lapsed(&error) => {}
                Err(error) => errors.push(error),
            }
        }
        operations.sort_by_key(|it| (!it.state.is_in_progress(), Reverse(it.accepted_at)));
        let running = operations.partition_point(|it| it.state.is_in_progress());
        operations.truncate(running + MAX_ENDED);
        Ok(Reply::of(
            json!({"operations": operations, "errors": errors}),
        ))
    }
}
