//! The tools for commands that outlast their answer, or whose outcome nobody knows.

use std::cmp::Reverse;

use fabric_proto::bench::OperationSummary;
use fabric_schemas::receipt::Status;
use fabric_schemas::{MhsError, OperationId, SessionId};
use futures::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::command::chosen_id;
use super::host::{Host, Patience};
use super::reply::{Answer, Gist, Reply};
use super::sessions::has_lapsed;
use super::{ASK_MS, Projection};
use fabric_facade::decode;
use fabric_facade::invalid_param;
use schemars::JsonSchema;

/// The newest operations that are listed, beside all that still run.
const MAX_ENDED: usize = 50;
const SESSIONS_AT_ONCE: usize = 8;

#[derive(Deserialize)]
pub struct Which {
    operation_id: Option<String>,
    cancel_operation_id: Option<String>,
}

#[derive(Deserialize)]
pub struct Command {
    device_id: String,
    command_id: String,
}

#[derive(Deserialize)]
pub struct Listed {
    operations: Vec<OperationSummary>,
}

impl Listed {
    pub fn is_idle(&self) -> bool {
        !self.operations.iter().any(|it| it.state.is_in_progress())
    }
}

impl Projection {
    pub(super) async fn operations(&self, which: Which, patience: Patience, host: &Host) -> Answer {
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
        let receipt = self.about("mhs.operations.cancel", id).await?;
        let (gist, reply) = (decode::<Gist>(&receipt)?, Reply::receipt(receipt)?);
        Ok(match (gist.status, gist.cancellation) {
            (Status::Cancelled, Some(cancel)) => reply.error_if(!cancel.safe_state_achieved),
            (Status::Completed, _) => reply
                .led_by("Nothing was cancelled: it had already ended.")
                .with_output(),
            _ => reply,
        })
    }

    pub(super) async fn outcome(&self, command: Command) -> Answer {
        let (device, id) = (
            self.device_id(&command.device_id)?,
            chosen_id(&command.command_id),
        );
        if device == self.endpoint_id.control_device() {
            let of_plan = OperationId::of_plan(id).to_string();
            return Reply::receipt(self.about("mhs.operations.get", &of_plan).await?);
        }
        let params = json!({"device_id": device, "command_id": id, "deadline_ms": ASK_MS});
        Reply::receipt(self.call("x-fabric.commands.reconcile", params).await?)
    }

    /// An operation is its principal's, so any session will do. One that is open already needs no quorum.
    async fn about(&self, method: &str, operation: &str) -> Result<Value, MhsError> {
        let params = json!({"operation_id": operation, "deadline_ms": ASK_MS});
        if self.memory.sessions.is_empty()
            && let Some(session) = self.session_elsewhere(None, None).await
        {
            match self.call_in(&session, method, params.clone()).await {
                Err(error) if has_lapsed(&error) => {}
                outcome => return outcome,
            }
        }
        self.call_within(&self.any_scope(true).await?, method, params)
            .await
    }

    async fn follow(&self, id: &str, patience: Patience, host: &Host) -> Answer {
        #[derive(Deserialize, JsonSchema)]
        struct Origin {
            device_id: String,
            session_id: SessionId,
        }
        let look = || async {
            let receipt = self.about("mhs.operations.get", id).await?;
            let is_over = !decode::<Gist>(&receipt)?.status.is_in_progress();
            host.report_receipt(&receipt).await;
            Ok::<_, MhsError>((receipt, is_over))
        };
        let (receipt, is_over) = look().await?;
        if is_over {
            return Reply::receipt(receipt);
        }
        let origin: Origin = decode(&receipt)?;
        // A plan's operation is of no instrument.
        let Ok(device) = self.manifest(&origin.device_id).await else {
            return Reply::receipt(host.wait(&patience, look).await?);
        };
        let receipt = tokio::select! {
            never = self.feed_watchdog(&device, &origin.session_id) => match never {},
            receipt = host.wait(&patience, look) => receipt?,
        };
        Ok(self.with_term(Reply::receipt(receipt)?, &device).await)
    }

    pub(super) async fn operations_in(&self, session: &SessionId) -> Result<Listed, MhsError> {
        self.call_in(session, "mhs.operations.list", json!({}))
            .await
    }

    async fn list_operations(&self) -> Answer {
        let ask = |session: SessionId| async move { self.operations_in(&session).await };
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
