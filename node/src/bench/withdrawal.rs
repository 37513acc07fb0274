//! What a bench does when a principal has lost a right.

use std::sync::Arc;

use fabric_proto::bench::Withdrawal;
use fabric_schemas::owner::End;
use fabric_schemas::{Code, MhsError};
use futures::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::Bench;
use crate::device::{Device, Live};
use crate::journal::Entry;

impl Bench {
    /// The result is the highest version that any member has told.
    pub(super) async fn note_rights_version(&self, told: u64) -> Result<u64, MhsError> {
        let (mut highest, mut tickets) = (told, Vec::new());
        for device in self.devices() {
            device.update(|live| {
                highest = highest.max(live.ledger.rights_version);
                if live.ledger.rights_version < told {
                    live.ledger_mut().rights_version = told;
                    tickets.push(device.file(live, Entry::checkpoint()));
                }
            });
        }
        for mut ticket in tickets {
            ticket.written().await?;
        }
        Ok(highest)
    }

    pub(super) async fn withdraw(
        &self,
        lost: &Withdrawal,
        deadline: Instant,
    ) -> Result<(), MhsError> {
        let mut work = self.open(|it| it.session_id == lost.session_id && !it.nature.urgent);
        work.retain(|(device, operation)| {
            let classes = lost.capabilities.get(device.id());
            classes.is_some_and(|it| it.contains(&operation.receipt().capability_id))
        });
        for (device, operation) in &work {
            device.cancel(operation, &device.because(lost.cause.clone()));
        }
        let mut disowned = self.devices();
        disowned.retain(|device| lost.devices.contains(device.id()) && disown(device, lost));

        let is_settled = |live: &Live| (!live.ledger.owes_safe_state).then_some(());
        let ended = async {
            join_all(work.iter().map(|(_, operation)| operation.answer())).await;
            let devices = disowned.iter().chain(work.iter().map(|(device, _)| device));
            join_all(devices.map(|device| device.until(is_settled))).await;
        };
        timeout_at(deadline, ended).await.map_err(|_| {
            let message = "a device has not confirmed its safe state yet";
            MhsError::new(Code::SafeStateUnreached, message)
        })
    }
}

/// True if the session owned the device's output.
fn disown(device: &Arc<Device>, lost: &Withdrawal) -> bool {
    device.update(|live| {
        let owner = live.ledger.output.live_owner();
        let is_its = owner.is_some_and(|it| it.session_id == lost.session_id);
        if is_its && !live.ledger.owes_safe_state {
            device.end_ownership(live, End::Abandoned(lost.cause.clone()));
        }
        is_its
    })
}
