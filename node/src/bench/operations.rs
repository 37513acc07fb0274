//! Finding, listing and cancelling operations across a bench's devices.

use std::collections::BTreeMap;
use std::sync::Arc;

use fabric_schemas::access::Principal;
use fabric_schemas::bench::{OperationSummary, SessionTally};
use fabric_schemas::{Code, MhsError, OperationId, RawJson, SessionId, json};
use futures::future::join_all;
use tokio::time::{Instant, timeout, timeout_at};

use super::Bench;
use crate::context::{Arrival, GRACE};
use crate::device::Device;
use crate::operation::{Interruption, Operation, belongs_to, summarise};

/// Of a session's ended operations, a list shows this many of the newest.
const MAX_LISTED: usize = 1000;
const MAX_UNSETTLED_BYTES: usize = 4 * 1024 * 1024;

impl Bench {
    fn open(&self, wanted: impl Fn(&Operation) -> bool) -> Vec<(Arc<Device>, Arc<Operation>)> {
        let mut found = Vec::new();
        for device in self.devices() {
            let live = device.live();
            let open = live.open.values().filter(|operation| wanted(operation));
            found.extend(open.map(|operation| (device.clone(), operation.clone())));
        }
        found
    }

    fn find(&self, by: &Principal, id: &OperationId) -> Option<(Arc<Device>, Arc<Operation>)> {
        let is_it = |operation: &Operation| {
            operation.id().as_ref() == Some(id) && (by.is_operator() || operation.principal == *by)
        };
        self.open(is_it).pop()
    }

    pub(super) async fn operation(
        &self,
        by: &Principal,
        id: &OperationId,
    ) -> Result<RawJson, MhsError> {
        if let Some((_, operation)) = self.find(by, id) {
            if let Some(running) = operation.snapshot(&self.context) {
                return Ok(json::to_raw(&running));
            }
            // It has ended, and its receipt is on the way to the disk.
            return timeout(GRACE, operation.answer())
                .await
                .unwrap_or_else(|_| {
                    let message = "the operation's receipt is not durable yet";
                    Err(MhsError::new(Code::DeviceNotReady, message))
                });
        }
        let wanted = id.clone();
        let ended = self
            .context
            .journal
            .read(move |view| view.operation(&wanted));
        let ended = ended.await?.filter(|found| belongs_to(&found.receipt, by));
        ended.map(|found| found.raw).ok_or_else(|| {
            MhsError::new(
                Code::OperationUnknown,
                format!("this principal has no operation {id}"),
            )
        })
    }

    pub(super) async fn cancel(
        &self,
        by: &Principal,
        id: &OperationId,
        deadline: Instant,
    ) -> Result<RawJson, MhsError> {
        if let Some((device, operation)) = self.find(by, id).filter(|(_, open)| open.is_acting()) {
            if !operation.nature.cancellable || operation.nature.urgent {
                let message = format!("the operation {id} cannot be cancelled");
                return Err(MhsError::new(Code::NotCancellable, message));
            }
            device.cancel(&operation, &Interruption::new(by, "cancelled on request"));
            if let Ok(answer) = timeout_at(deadline, operation.answer()).await {
                return answer;
            }
        }
        self.operation(by, id).await
    }

    pub(super) async fn operations(
        &self,
        session: SessionId,
    ) -> Result<Vec<OperationSummary>, MhsError> {
        let open =
            self.open(|operation| operation.session_id == session && operation.id().is_some());
        let open = open
            .iter()
            .filter_map(|(_, operation)| summarise(&operation.receipt()));
        let mut by_id: BTreeMap<_, _> = open.map(|s| (s.operation_id.clone(), s)).collect();
        let journal = &self.context.journal;
        let ended = journal.read(move |view| view.operations_of(&session, MAX_LISTED, summarise));
        by_id.extend(
            ended
                .await?
                .into_iter()
                .map(|s| (s.operation_id.clone(), s)),
        );
        Ok(by_id.into_values().collect())
    }

    /// Each of the session's commands sees the close, and ends itself (SESS-006).
    pub(super) async fn close_session(
        &self,
        session: SessionId,
        arrival: Arrival,
    ) -> Result<SessionTally, MhsError> {
        self.context.sessions.close(&session, arrival);
        let of_session = |operation: &Operation| operation.session_id == session;
        let open = self.open(of_session);
        let ended = join_all(open.iter().map(|(_, operation)| operation.answer()));
        let _ended_or_pending = timeout_at(arrival.deadline, ended).await;
        let pending = self.open(of_session);
        let pending = pending.iter().filter_map(|(_, open)| open.id()).collect();
        let tally = self.context.journal.read(move |view| view.tally(&session));
        Ok(SessionTally {
            pending,
            ..tally.await?
        })
    }

    /// As many as fit in one answer.
    pub(super) async fn unsettled(&self) -> Result<Vec<RawJson>, MhsError> {
        let (mut receipts, mut bytes) = (Vec::new(), 0);
        for device in self.devices() {
            let unsettled = device.live().ledger.unsettled.clone();
            for command in unsettled {
                if let Some(found) = device.outcome(command.command_id).await? {
                    bytes += found.raw.get().len();
                    if bytes > MAX_UNSETTLED_BYTES {
                        return Ok(receipts);
                    }
                    receipts.push(found.raw);
                }
            }
        }
        Ok(receipts)
    }
}
