//! A simulation's state, saved and restored.

use std::sync::Arc;
use std::time::Duration;

use fabric_proto::bench::Actor;
use fabric_schemas::manifest::{DeviceState, Mode};
use fabric_schemas::reading::Snapshot;
use fabric_schemas::receipt::{Effect, Status};
use fabric_schemas::{Code, CommandId, DeviceId, Digest, InstanceId, MhsError, Object};
use serde::Deserialize;
use serde_json::json;

use crate::action::DriverCall;
use crate::config::Installed;
use crate::context::{Context, Stamp, Step, Ticket};
use crate::device::{Device, FinalWrite, PendingScan, Scan};
use crate::envelope::{check_unlatched, excess, overdue, read_only};
use crate::event::{Arrival, DriverReply};
use crate::journal::{Entry, Filing, Intent, RequestId};
use crate::safety::safe_state;

const RESTORE_LIMIT: Duration = Duration::from_secs(30);

/// What `mhs.restore` needs of a snapshot (PROTO-035).
#[derive(Deserialize)]
struct Offered {
    device_id: DeviceId,
    instance_id: InstanceId,
    mode: Mode,
    fidelity_digest: Digest,
    state_hash: Digest,
    state: Option<DeviceState>,
    snapshot: Option<DeviceState>,
}

pub struct Restore {
    id: CommandId,
    by: Actor,
    arrival: Arrival,
    installed: Arc<Installed>,
    /// The snapshot's state, or why it cannot be taken.
    target: Result<DeviceState, MhsError>,
    holder: Stamp,
    has_lock: bool,
    /// What to go back to if the device does not take the target.
    earlier: Option<DeviceState>,
    /// Why it did not. From then on, the state that is being put is the earlier one.
    failure: Option<String>,
    phase: Phase,
}

enum Phase {
    Arrived,
    AwaitingTurn,
    WritingIntent(Ticket),
    ReadingBefore(PendingScan),
    Putting {
        request: RequestId,
        wanted: Digest,
    },
    ReadingAfter {
        scan: PendingScan,
        wanted: Digest,
        refusal: Option<String>,
    },
}

impl Restore {
    pub fn new(
        device: &Device,
        id: CommandId,
        by: Actor,
        snapshot: &Object,
        arrival: Arrival,
        cx: &mut Context,
    ) -> Self {
        Self {
            id,
            by,
            arrival,
            installed: device.installed().clone(),
            target: check_offer(device, snapshot),
            holder: cx.stamp(),
            has_lock: false,
            earlier: None,
            failure: None,
            phase: Phase::Arrived,
        }
    }

    pub fn step(
        &mut self,
        device: &mut Device,
        cx: &mut Context,
    ) -> Option<Step<Result<FinalWrite, MhsError>>> {
        let step = self.step_phase(device, cx)?;
        if matches!(step, Step::Finished(_)) {
            device.locks.release(self.holder);
        }
        Some(step)
    }

    fn step_phase(
        &mut self,
        device: &mut Device,
        cx: &mut Context,
    ) -> Option<Step<Result<FinalWrite, MhsError>>> {
        let finished = |final_write| Some(Step::Finished(Ok(final_write)));
        self.phase = match &mut self.phase {
            Phase::Arrived => {
                self.has_lock = device.locks.try_lock(self.holder);
                device.locks.queue_for_turn(self.holder);
                Phase::AwaitingTurn
            }
            Phase::AwaitingTurn if !device.locks.has_turn(self.holder) => return None,
            Phase::AwaitingTurn => {
                if let Err(refusal) = self.check(device, cx) {
                    return finished(device.commit_refusal(self.id, refusal, cx));
                }
                let intent = Intent {
                    receipt: device.open[self.id].receipt().clone(),
                    idempotent: true,
                };
                Phase::WritingIntent(device.commit(Entry::Intent(intent), cx))
            }
            Phase::WritingIntent(ticket) => match ticket.poll(cx)? {
                Ok(()) => Phase::ReadingBefore(device.instrument.scan(cx)),
                Err(error) => return Some(Step::Finished(Err(error))),
            },
            Phase::ReadingBefore(scan) => {
                self.earlier = scan.poll(&mut device.instrument, cx)?.state().ok();
                let checked = self.check(device, cx).and_then(|target| {
                    check_limits(device, target, self.earlier.as_ref()).map(|()| target)
                });
                let target = match checked {
                    Ok(target) => target.clone(),
                    Err(refusal) => return finished(device.commit_refusal(self.id, refusal, cx)),
                };
                device.open[self.id].dispatch(cx);
                device.record.update(|ledger| ledger.overwrite(None));
                put(target, device, cx)
            }
            Phase::Putting { request, wanted } => Phase::ReadingAfter {
                refusal: match cx.driver_reply(*request)? {
                    DriverReply::Done(Err(error)) => Some(error.to_string()),
                    _ => None,
                },
                scan: device.instrument.scan(cx),
                wanted: *wanted,
            },
            Phase::ReadingAfter {
                scan,
                wanted,
                refusal,
            } => {
                let after = scan.poll(&mut device.instrument, cx)?;
                let holds = after.hash(device.contract()) == Some(*wanted);
                if !holds && self.failure.is_none() {
                    let cause = refusal.as_deref().unwrap_or("it shows another state");
                    let message = format!("the device did not take the snapshot's state: {cause}");
                    self.failure = Some(message);
                }
                match self.earlier.take().filter(|_| !holds) {
                    Some(earlier) => put(earlier, device, cx),
                    None => return finished(self.commit_final(holds, &after, device, cx)),
                }
            }
        };
        Some(Step::Moved)
    }

    fn check(&self, device: &Device, cx: &Context) -> Result<&DeviceState, MhsError> {
        device.check_serving(&self.installed)?;
        cx.check_not_shutting_down()?;
        let ledger = device.ledger();
        check_unlatched(
            ledger.latch.as_ref(),
            device.safety.has_overtaken(self.arrival),
        )?;
        let target = self.target.as_ref().map_err(Clone::clone)?;
        ledger.check_custody(device.rules())?;
        (ledger.standing).check_lease(&self.by, None, false, cx.now.running_ms)?;
        device.occupancy(self.has_lock).check()?;
        if cx.now.instant >= self.arrival.deadline {
            return Err(overdue());
        }
        Ok(target)
    }

    /// `holds` says whether the device shows the state that was put last.
    fn commit_final(
        &mut self,
        holds: bool,
        after: &Scan,
        device: &mut Device,
        cx: &mut Context,
    ) -> FinalWrite {
        let mut receipt = device.open[self.id].draft_final(cx);
        (receipt.status, receipt.error) = match self.failure.take() {
            None => (Status::Completed, None),
            Some(message) if holds => {
                let error = MhsError::new(Code::StateHashConflict, message);
                (Status::Failed, Some(error.reason("rolled_back")))
            }
            Some(message) => {
                let error = MhsError::new(Code::OutcomeUnknown, message);
                (Status::Unknown, Some(error.reason("rollback_failed")))
            }
        };
        // A restore cannot be cancelled, so it may have undone a stop that came meanwhile.
        if let Some(why) = device.open[self.id].interruption().cloned() {
            safe_state::interrupt(device, &why, cx);
        }
        let changed = receipt.status != Status::Failed;
        device.record_state(&mut receipt, after, |_| changed, cx);
        if receipt.status == Status::Completed {
            let hash = receipt.state_hash_after;
            receipt.output = Some(json!({ "restored": true, "state_hash": hash }));
            receipt.effects = vec![Effect {
                kind: "simulation.restore".to_owned(),
                summary: "the simulation's state was replaced by a snapshot".to_owned(),
                reversible: true,
                severity: Default::default(),
                irreversible_reason: None,
            }];
        }
        device.commit_final(receipt, Filing::Outcome, Vec::new(), cx)
    }
}

/// A snapshot may be older than a site's limits, or edited. It must set nothing that a write could
/// not. What it leaves as it is at `present` needs no check.
fn check_limits(
    device: &Device,
    target: &DeviceState,
    present: Option<&DeviceState>,
) -> Result<(), MhsError> {
    let changes = target.iter().map(|(resource, state)| {
        let (mut changed, present) = (state.clone(), present.and_then(|it| it.get(resource)));
        changed.retain(|field, value| present.and_then(|it| it.get(field)) != Some(&*value));
        (resource.clone(), Ok(changed.into()))
    });
    let finding = excess(device.contract(), &changes.collect(), |_, _| true);
    finding.map_or(Ok(()), |finding| {
        let message = format!("the snapshot holds a setting beyond its limit: {finding}");
        Err(MhsError::new(Code::EnvelopeViolation, message).detail("kind", "setting"))
    })
}

fn put(state: DeviceState, device: &Device, cx: &mut Context) -> Phase {
    let wanted = device.contract().state_hash(&state);
    let deadline = Some(cx.after(RESTORE_LIMIT));
    let request = (device.instrument).call(DriverCall::Restore(state), deadline, cx);
    Phase::Putting { request, wanted }
}

fn takes_snapshots(device: &Device) -> bool {
    let description = device.description();
    !description.mode.is_physical()
        && (description.fidelity.as_ref()).is_some_and(|fidelity| fidelity.snapshot_restore)
}

fn fidelity_digest(device: &Device) -> Digest {
    Digest::of_json(&device.description().fidelity)
}

pub fn check_takes_snapshots(device: &Device) -> Result<(), MhsError> {
    if takes_snapshots(device) {
        return Ok(());
    }
    let message = format!("{} takes no snapshots", device.id());
    Err(MhsError::new(Code::SnapshotUnsupported, message))
}

pub fn snapshot_of(device: &Device, state: DeviceState, revision: u64, cx: &Context) -> Snapshot {
    Snapshot {
        device_id: device.id().clone(),
        instance_id: device.installed().manifest.instance_id,
        revision,
        state_hash: device.contract().state_hash(&state),
        snapshot_digest: Digest::of_json(&state),
        snapshot: state.clone(),
        state,
        mode: device.description().mode,
        fidelity_digest: fidelity_digest(device),
        created_at: cx.now.wall,
    }
}

fn check_offer(device: &Device, snapshot: &Object) -> Result<DeviceState, MhsError> {
    let mismatch = |message: &str| MhsError::new(Code::SnapshotMismatch, message);
    let (description, contract) = (device.description(), device.contract());
    if description.mode == Mode::Replay {
        return Err(read_only());
    }
    if !takes_snapshots(device) {
        let message = format!("{} cannot be restored", device.id());
        return Err(MhsError::new(Code::RestoreUnsupported, message));
    }
    let offered = Offered::deserialize(snapshot)
        .map_err(|error| mismatch(&format!("this is not a whole snapshot: {error}")))?;
    if offered.mode != description.mode {
        let message = format!("the snapshot is of a {} device", offered.mode);
        return Err(MhsError::new(Code::RestoreUnsupported, message));
    }
    if offered.device_id != *device.id()
        || offered.instance_id != device.installed().manifest.instance_id
        || offered.fidelity_digest != fidelity_digest(device)
    {
        let message = "the snapshot is of another device, or of an earlier description of it";
        return Err(mismatch(message));
    }
    let mut states = offered.state.iter().chain(&offered.snapshot);
    if states.any(|state| contract.state_hash(state) != offered.state_hash) {
        let message = "the snapshot's state does not give its `state_hash`";
        return Err(MhsError::new(Code::StateHashConflict, message));
    }
    let state = offered.state.or(offered.snapshot).unwrap_or_default();
    let resources = &description.resources;
    let has_each = (resources.iter()).all(|it| state.contains_key(&it.resource_id));
    if state.len() != resources.len() || !has_each {
        return Err(mismatch("the snapshot does not hold each resource"));
    }
    for (resource, document) in &state {
        contract.check_state(resource, document)?;
    }
    Ok(state)
}
