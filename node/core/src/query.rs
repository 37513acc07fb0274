//! Calls that ask about one device, and claim no command id.

mod kept;
mod status;
mod unknown;

use std::time::Instant;

use fabric_proto::bench::OperationSummary;
use fabric_proto::preflight::Preflight;
use fabric_proto::reply::{BenchReply, StopEpoch};
use fabric_schemas::reading::Reading;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{CapabilityId, MhsError, ResourceId, Timestamp};
use serde_json::Value;

pub use self::kept::KeptRead;
pub use self::status::StatusRead;
pub use self::unknown::{CommandLookup, Reconcile, Refile, Resolve, SettleByReading, reissue};
use crate::context::{Caller, Context, Stamp};
use crate::device::{Device, PendingInterlocks, PendingRead, PendingScan, Scan, read_timed_out};
use crate::envelope::{self, Twin};
use crate::safety::trips;
use crate::work::{check_takes_snapshots, snapshot_of};

type Answer = Result<BenchReply, MhsError>;

pub enum Query {
    Read(Read),
    KeptRead(Box<KeptRead>),
    Snapshot(SnapshotRead),
    Preflight(Box<PreflightQuery>),
    Command(Box<CommandLookup>),
    Reconcile(Box<Reconcile>),
    Resolve(Box<Resolve>),
}

impl Query {
    pub fn snapshot(device: &mut Device, cx: &mut Context) -> Result<Self, MhsError> {
        check_takes_snapshots(device)?;
        let holder = cx.stamp();
        device.locks.queue_for_lock(holder);
        let phase = SnapshotPhase::AwaitingLock;
        Ok(Self::Snapshot(SnapshotRead { holder, phase }))
    }

    pub fn preflight(
        device: &Device,
        preflight: Preflight,
        caller: Caller,
        cx: &mut Context,
    ) -> Self {
        Self::Preflight(Box::new(PreflightQuery {
            preflight: Some(preflight),
            pending: device.instrument.scan_until(caller.arrival.deadline, cx),
            scan: None,
            interlocks: (device.instrument).read_interlocks(caller.arrival.deadline, cx),
        }))
    }

    pub fn poll(
        &mut self,
        caller: Caller,
        device: &mut Device,
        cx: &mut Context,
    ) -> Option<Answer> {
        let deadline = caller.arrival.deadline;
        match self {
            Self::Read(read) => Some(read.poll(deadline, device, cx)?.map(Into::into)),
            Self::KeptRead(read) => read.poll(deadline, device, cx),
            Self::Snapshot(snapshot) => {
                let answer = snapshot.poll(deadline, device, cx);
                let answer =
                    answer.or_else(|| cx.is_due(deadline).then(|| Err(read_timed_out())))?;
                device.locks.release(snapshot.holder);
                Some(answer)
            }
            // Its answer is a twin, and no reply yet.
            Self::Preflight(_) => None,
            Self::Command(lookup) => Some(lookup.poll(device, cx)?.map(|found| found.raw.into())),
            Self::Reconcile(reconcile) => {
                Some(reconcile.poll(deadline, device, cx)?.map(Into::into))
            }
            Self::Resolve(resolve) => Some(resolve.poll(device, cx)?.map(Into::into)),
        }
    }
}

pub struct Read {
    read: PendingRead,
    /// Taken first: a revision older than its state can only make a stale write fail.
    revision: u64,
    asked_at: Timestamp,
}

impl Read {
    pub fn begin(
        device: &Device,
        resource: &ResourceId,
        caller: Caller,
        cx: &mut Context,
    ) -> Result<Self, MhsError> {
        device.installed().check_resource(resource)?;
        Ok(Self {
            read: (device.instrument).read_until(resource, caller.arrival.deadline, cx),
            revision: device.record.revision,
            asked_at: cx.now.wall,
        })
    }

    fn poll(
        &self,
        deadline: Instant,
        device: &mut Device,
        cx: &mut Context,
    ) -> Option<Result<Reading, MhsError>> {
        let Some(sample) = self.read.poll(&mut device.instrument, cx) else {
            return cx.is_due(deadline).then(|| Err(read_timed_out()));
        };
        Some(sample.map(|sample| {
            let resource = &self.read.resource;
            let read = (self.read.began, false);
            trips::notice(device, [(resource, &sample.state)], read, cx);
            (device.installed()).reading(resource, sample, self.revision, self.asked_at)
        }))
    }
}

/// It reads between two commands.
pub struct SnapshotRead {
    holder: Stamp,
    phase: SnapshotPhase,
}

enum SnapshotPhase {
    AwaitingLock,
    AwaitingTurn,
    Reading { scan: PendingScan, revision: u64 },
}

impl SnapshotRead {
    fn poll(&mut self, deadline: Instant, device: &mut Device, cx: &mut Context) -> Option<Answer> {
        loop {
            self.phase = match &mut self.phase {
                SnapshotPhase::AwaitingLock if device.locks.has_lock(self.holder) => {
                    device.locks.queue_for_turn(self.holder);
                    SnapshotPhase::AwaitingTurn
                }
                SnapshotPhase::AwaitingTurn if device.locks.has_turn(self.holder) => {
                    SnapshotPhase::Reading {
                        scan: device.instrument.scan_until(deadline, cx),
                        revision: device.record.revision,
                    }
                }
                SnapshotPhase::AwaitingLock | SnapshotPhase::AwaitingTurn => return None,
                SnapshotPhase::Reading { scan, revision } => {
                    let state = scan.poll(&mut device.instrument, cx)?.state();
                    let snapshot = state.map(|state| snapshot_of(device, state, *revision, cx));
                    return Some(snapshot.map(Into::into));
                }
            };
        }
    }
}

/// It takes a twin of the device through a plan's steps.
pub struct PreflightQuery {
    preflight: Option<Preflight>,
    pending: PendingScan,
    scan: Option<Scan>,
    interlocks: PendingInterlocks,
}

impl PreflightQuery {
    pub fn poll(&mut self, device: &mut Device, cx: &mut Context) -> Option<Twin> {
        if self.scan.is_none() {
            self.scan = self.pending.poll(&mut device.instrument, cx);
        }
        let interlocks = self.interlocks.poll(cx)?.clone();
        let readings = self.scan.take()?.readings;
        Some(Twin::new(
            self.preflight.take()?,
            device.rules().clone(),
            device.ledger().clone(),
            readings,
            interlocks,
            cx.now.running_ms,
            cx.now.wall,
        ))
    }
}

/// The stop epoch that a permit for this input would hold for, or why none could be used.
pub fn preview(
    device: &Device,
    capability: &CapabilityId,
    resource: &ResourceId,
    input: Value,
) -> Result<StopEpoch, MhsError> {
    let binding = device.contract().resolve(capability, Some(resource))?;
    envelope::preview(device.rules(), device.ledger(), binding)?;
    let epoch = device.ledger().stop_epoch;
    binding.check(input).map(|_| StopEpoch { epoch })
}

/// None for the receipt of a command that is not an operation.
pub fn summarise(receipt: &Receipt) -> Option<OperationSummary> {
    Some(OperationSummary {
        operation_id: receipt.operation_id.clone()?,
        command_id: receipt.command_id,
        device_id: receipt.device_id.clone(),
        capability_id: receipt.capability_id.clone(),
        state: receipt.status,
        progress: receipt.progress.clone().unwrap_or_default(),
        accepted_at: receipt.accepted_at,
    })
}
