//! At most once (P2): claiming a command id, answering retries, and answering on time.

use std::sync::Arc;
use std::time::Duration;

use fabric_facade::shares::Share;
use fabric_fault_points::{CrashPoint, reach};
use fabric_proto::bench::MAX_OPEN_COMMANDS;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::time::millis;
use fabric_schemas::{Code, MhsError, Object, RawJson, json};
use tokio::time::{timeout, timeout_at};

use super::{Operation, belongs_to};
use crate::context::{Arrival, GRACE};
use crate::device::{Device, Live, reject};
use crate::journal::{Filing, Recorded, Ticket};

/// How long a stop command waits to learn from the disk whether it is a retry.
const URGENT_LOOKUP: Duration = Duration::from_millis(100);

enum Claim {
    /// With its place at the bench, unless it is a stop.
    Won(Option<Share>),
    /// To the open command that has the id.
    Lost(Arc<Operation>),
}

impl Device {
    /// Runs `work` unless the command id has been seen (CORE-060, step 4), and answers by the
    /// deadline. The work goes on in a task of its own, whatever becomes of the caller.
    pub async fn once(
        self: &Arc<Self>,
        operation: Arc<Operation>,
        arrival: Arrival,
        work: impl Future<Output = Result<Ticket, MhsError>> + Send + 'static,
    ) -> Result<RawJson, MhsError> {
        if !operation.nature.urgent {
            self.bench.check_continuity(arrival.deadline).await?;
        }
        self.check_serving(&operation)?;
        let room = match self.update(|live| self.claim(live, &operation))? {
            Claim::Won(room) => room,
            Claim::Lost(claimant) if is_retry(&operation, &claimant.receipt()) => {
                let seat = self.bench.retries.take(&operation.principal.id);
                let _seat = seat.ok_or_else(unrecorded)?;
                return self.rejoin(&claimant, arrival).await.map(replayed);
            }
            Claim::Lost(_) => return self.refuse(operation.end(), reuse()).await,
        };
        let (device, own) = (self.clone(), operation.clone());
        self.bench.tasks.spawn(async move {
            let answer = match device.retained(&own).await {
                Ok(Some(answer)) => Ok(answer),
                Ok(None) => match work.await {
                    Ok(ticket) => device.await_receipt(&own, ticket).await,
                    Err(error) => Err(error),
                },
                Err(error) => Err(error),
            };
            device.update(|live| live.open.remove(&own.command_id));
            own.answer.send_replace(Some(answer));
            drop(room);
        });
        self.answer_by(&operation, arrival).await
    }

    fn claim(&self, live: &mut Live, operation: &Arc<Operation>) -> Result<Claim, MhsError> {
        if let Some(claimant) = live.open.get(&operation.command_id) {
            return Ok(Claim::Lost(claimant.clone()));
        }
        let room = match operation.nature.urgent {
            true => None,
            false => Some((self.bench.capacity.take(&operation.principal.id)).ok_or_else(full)?),
        };
        live.open.insert(operation.command_id, operation.clone());
        Ok(Claim::Won(room))
    }

    fn check_serving(&self, operation: &Operation) -> Result<(), MhsError> {
        if operation.nature.urgent {
            return Ok(());
        }
        if self.bench.shutdown.is_cancelled() {
            return Err(MhsError::new(
                Code::DeviceOffline,
                "the bench is shutting down",
            ));
        }
        Ok(())
    }

    /// The answer that the journal already holds for this command id.
    async fn retained(&self, operation: &Operation) -> Result<Option<RawJson>, MhsError> {
        let lookup = self.outcome(operation.command_id);
        let found = if operation.nature.urgent {
            let found = timeout(URGENT_LOOKUP, lookup).await;
            found.ok().and_then(Result::ok).flatten()
        } else {
            lookup.await?
        };
        match found {
            Some(Recorded { receipt, raw }) if is_retry(operation, &receipt) => {
                Ok(Some(replayed(raw)))
            }
            Some(_) => self.refuse(operation.end(), reuse()).await.map(Some),
            None => Ok(None),
        }
    }

    /// Chains a refusal that has no claim on its command id.
    pub async fn refuse(&self, mut receipt: Receipt, error: MhsError) -> Result<RawJson, MhsError> {
        reject(&mut receipt, error, self.live().revision);
        let entry = crate::journal::Entry::receipt(&receipt, Filing::Refusal, Vec::new());
        let answer = self.bench.journal.submit(entry, None).chained().await?;
        self.announce_outcome(&receipt);
        Ok(answer)
    }

    /// Files an operation's last receipt.
    pub fn conclude(
        &self,
        live: &mut Live,
        operation: &Operation,
        receipt: Receipt,
        filing: Filing,
    ) -> Ticket {
        let ticket = self.chain(live, &receipt, filing);
        operation.amend(|current| *current = receipt);
        ticket
    }

    /// The claim stands until the receipt is durable, or a retry could act again.
    async fn await_receipt(
        &self,
        operation: &Operation,
        mut ticket: Ticket,
    ) -> Result<RawJson, MhsError> {
        let receipt = operation.receipt();
        if let Err(error) = ticket.written().await {
            let error = match receipt.status {
                Status::Rejected => error,
                _ => unrecorded().reason("journal_write_failed"),
            };
            operation.answer.send_replace(Some(Err(error.clone())));
            if !ticket.durable().await {
                return Err(error);
            }
        }
        reach(CrashPoint::AfterReceipt);
        operation.observe(&receipt);
        self.announce_outcome(&receipt);
        ticket.chained().await
    }

    /// The deadline bounds the wait, never the work (CORE-100).
    async fn answer_by(
        &self,
        operation: &Operation,
        arrival: Arrival,
    ) -> Result<RawJson, MhsError> {
        if let Ok(answer) = timeout_at(arrival.deadline, operation.answer()).await {
            return answer;
        }
        // Dispatch happens under the same lock and never after the deadline, so a command
        // that is not running now never will be.
        let interim = self.update(|live| match operation.nature.long_running {
            true => operation.snapshot(&self.bench).map(Ok),
            false => {
                let interim = operation.interim(&self.bench, overtaken())?;
                Some(Err(self.chain(live, &interim, Filing::Note)))
            }
        });
        let answer = match interim {
            Some(Ok(mut running)) => {
                let deadline_ms = millis(arrival.deadline - arrival.sent).into();
                (running.vendor.other).insert("deadline_ms".to_owned(), deadline_ms);
                return Ok(json::to_raw(&running));
            }
            Some(Err(mut ticket)) => {
                let chained = timeout(GRACE, ticket.chained()).await;
                chained.ok().filter(Result::is_ok)
            }
            None => timeout(GRACE, operation.answer()).await.ok(),
        };
        answer.unwrap_or_else(|| Err(unrecorded()))
    }

    /// Answers a retry of a command that is still open.
    async fn rejoin(&self, operation: &Operation, arrival: Arrival) -> Result<RawJson, MhsError> {
        let running = || operation.snapshot(&self.bench).map(|r| json::to_raw(&r));
        let shows_progress = |_: &Live| running().filter(|_| operation.nature.long_running);
        let answer = async {
            tokio::select! {
                biased;
                answer = operation.answer() => answer,
                running = self.until(shows_progress), if operation.nature.long_running => Ok(running),
            }
        };
        let answer = timeout_at(arrival.deadline, answer).await;
        answer.unwrap_or_else(|_| running().ok_or_else(unrecorded))
    }
}

fn replayed(receipt: RawJson) -> RawJson {
    match serde_json::from_str::<Object>(receipt.get()) {
        Ok(mut members) => {
            members.insert("replayed".to_owned(), true.into());
            json::to_raw(&members)
        }
        Err(_) => receipt,
    }
}

/// A retry is answered with the receipt, so it must come from someone who may see that.
fn is_retry(operation: &Operation, first: &Receipt) -> bool {
    first.input_digest == operation.input_digest && belongs_to(first, &operation.principal)
}

fn full() -> MhsError {
    let message = format!("none of the bench's {MAX_OPEN_COMMANDS} places is free for this caller");
    MhsError::new(Code::Overloaded, message)
}

fn reuse() -> MhsError {
    let message =
        "this `command_id` belongs to a command with another principal, capability or input";
    MhsError::new(Code::CommandIdReuse, message)
}

fn overtaken() -> MhsError {
    let message = "the command was dispatched and had not ended by the deadline; it goes on";
    MhsError::new(Code::OutcomeTimeout, message).reason("deadline_exceeded")
}

fn unrecorded() -> MhsError {
    let message = "the bench has no durable receipt for the command yet";
    MhsError::new(Code::OutcomeUnknown, message)
}
