//! Finding, listing and cancelling operations across a bench's devices.

use std::collections::BTreeMap;
use std::sync::Arc;

use fabric_proto::bench::{OperationSummary, SessionTally};
use fabric_schemas::owner::End;
use fabric_schemas::principal::Principal;
use fabric_schemas::{Code, DeviceId, MhsError, OperationId, RawJson, SessionId, json};
use futures::future::join_all;
use tokio::time::{Instant, timeout, timeout_at};

use super::Bench;
use crate::context::{Arrival, GRACE};
use crate::device::{Device, Live};
use crate::journal::Entry;
use crate::operation::{Interruption, Operation, belongs_to, summarise};

/// Of a session's ended operations, a list shows this many of the newest.
const MAX_LISTED: usize = 1000;
const MAX_UNSETTLED_BYTES: usize = 4 * 1024 * 1024;

impl Bench {
    pub(super) fn open(
        &self,
        wanted: impl Fn(&Operation) -> bool,
    ) -> Vec<(Arc<Device>, Arc<Operation>)> {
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
        reason: Option<String>,
        deadline: Instant,
    ) -> Result<RawJson, MhsError> {
        if let Some((device, operation)) = self.find(by, id).filter(|(_, open)| open.is_acting()) {
            if !operation.nature.cancellable || operation.nature.urgent {
                let message = format!("the operation {id} cannot be cancelled");
                return Err(MhsError::new(Code::NotCancellable, message));
            }
            let why = Interruption::new(by, reason.as_deref().unwrap_or("cancelled on request"));
            let asker = device.live().owner_if(&by.id, Some(&operation.session_id));
            device.cancel(&operation, &why.asked_by(asker));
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
        end: End,
        arrival: Arrival,
    ) -> Result<SessionTally, MhsError> {
        let cuts = self.cuts_unheard_by(&session);
        self.context.sessions.close(&session, end, arrival);
        let devices = self.devices();
        let outputs = join_all(
            devices
                .iter()
                .map(|it| let_go(it, &session, arrival.deadline)),
        );
        let of_session = |operation: &Operation| operation.session_id == session;
        let open = self.open(of_session);
        let ended = join_all(open.iter().map(|(_, operation)| operation.answer()));
        let (unconfirmed, _ended_or_not) =
            tokio::join!(outputs, timeout_at(arrival.deadline, ended));
        let pending = self.open(of_session);
        let pending = pending.iter().filter_map(|(_, open)| open.id()).collect();
        let tally = self.context.journal.read(move |view| view.tally(&session));
        Ok(SessionTally {
            pending,
            cuts,
            unconfirmed: unconfirmed.into_iter().flatten().collect(),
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

/// Waits until the output of a session that has ended is off, or the disk knows that it stays on.
/// It returns the device's id if a safe state is still owed at the deadline.
async fn let_go(device: &Arc<Device>, session: &SessionId, deadline: Instant) -> Option<DeviceId> {
    let mut saved = device.update(|live| {
        (live.ledger.output.owner.as_ref()).filter(|owner| owner.session_id == *session)?;
        device.review_owner(live);
        Some(device.file(live, Entry::checkpoint()))
    })?;
    let _saved_or_not = timeout_at(deadline, saved.written()).await;
    let is_settled = |live: &Live| (!live.ledger.owes_safe_state).then_some(());
    let settled = timeout_at(deadline, device.until(is_settled)).await;
    settled.err().map(|_| device.id().clone())
}
