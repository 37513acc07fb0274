//! A simulation's state, saved and restored; a recording's, sought and played.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fabric_drivers::{Recording, Sample};
use fabric_proto::bench::{Actor, Watch};
use fabric_schemas::events::Stream;
use fabric_schemas::manifest::{DeviceState, Mode};
use fabric_schemas::reading::Snapshot;
use fabric_schemas::receipt::{Act, Effect, Status};
use fabric_schemas::{CapabilityId, Code, CommandId, DeviceId, Digest, InstanceId, MhsError};
use fabric_schemas::{Object, RawJson, ResourceId};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout, timeout_at};

use super::reading::read_timed_out;
use super::{Device, Look, contained, reject};
use crate::context::Arrival;
use crate::envelope::{check_unlatched, overdue, read_only};
use crate::journal::{Entry, Filing, Intent, Ticket};
use crate::operation::{Nature, Operation};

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

impl Device {
    fn takes_snapshots(&self) -> bool {
        let description = self.description();
        !description.mode.is_physical()
            && (description.fidelity.as_ref()).is_some_and(|fidelity| fidelity.snapshot_restore)
    }

    fn fidelity_digest(&self) -> Digest {
        Digest::of_json(&self.description().fidelity)
    }

    pub async fn snapshot(&self, deadline: Instant) -> Result<Snapshot, MhsError> {
        if !self.takes_snapshots() {
            let message = format!("{} takes no snapshots", self.id());
            return Err(MhsError::new(Code::SnapshotUnsupported, message));
        }
        let between_commands = async {
            let _still = (self.seat.lock.lock().await, self.seat.turn.lock().await);
            let revision = self.live().revision;
            (revision, self.look().await)
        };
        let (revision, look) =
            (timeout_at(deadline, between_commands).await).map_err(|_| read_timed_out())?;
        let state = look.state()?;
        Ok(Snapshot {
            device_id: self.id().clone(),
            instance_id: self.manifest.instance_id,
            revision,
            state_hash: self.rules.contract.state_hash(&state),
            snapshot_digest: Digest::of_json(&state),
            snapshot: state.clone(),
            state,
            mode: self.description().mode,
            fidelity_digest: self.fidelity_digest(),
            created_at: self.bench.now(),
        })
    }

    pub async fn restore(
        self: &Arc<Self>,
        by: Actor,
        command_id: CommandId,
        snapshot: Object,
        arrival: Arrival,
    ) -> Result<RawJson, MhsError> {
        let class = CapabilityId::literal(CapabilityId::RESTORE);
        let target = self.check_offer(&snapshot);
        let act = Act {
            command_id,
            ..self.act(by.clone(), class, snapshot.into())
        };
        let nature = Nature {
            effectful: true,
            ..Nature::default()
        };
        let operation = Operation::new(&self.bench, act, nature);
        let (device, own) = (self.clone(), operation.clone());
        let work = async move { device.replace_state(&own, &by, target, arrival).await };
        self.once(operation, arrival, work).await
    }

    fn check_offer(&self, snapshot: &Object) -> Result<DeviceState, MhsError> {
        let mismatch = |message: String| MhsError::new(Code::SnapshotMismatch, message);
        if self.description().mode == Mode::Replay {
            return Err(read_only());
        }
        if !self.takes_snapshots() {
            let message = format!("{} cannot be restored", self.id());
            return Err(MhsError::new(Code::RestoreUnsupported, message));
        }
        let offered = Offered::deserialize(snapshot)
            .map_err(|error| mismatch(format!("this is not a whole snapshot: {error}")))?;
        if offered.mode != self.description().mode {
            let message = format!("the snapshot is of a {} device", offered.mode);
            return Err(MhsError::new(Code::RestoreUnsupported, message));
        }
        let identity = (self.id(), self.manifest.instance_id, self.fidelity_digest());
        if (
            &offered.device_id,
            offered.instance_id,
            offered.fidelity_digest,
        ) != identity
        {
            let message = "the snapshot is of another device, or of an earlier description of it";
            return Err(mismatch(message.to_owned()));
        }
        let contract = &self.rules.contract;
        let mut states = offered.state.iter().chain(&offered.snapshot);
        if states.any(|state| contract.state_hash(state) != offered.state_hash) {
            let message = "the snapshot's state does not give its `state_hash`";
            return Err(MhsError::new(Code::StateHashConflict, message));
        }
        let state = offered.state.or(offered.snapshot).unwrap_or_default();
        let resources = &self.description().resources;
        if state.len() != resources.len()
            || resources
                .iter()
                .any(|r| !state.contains_key(&r.resource_id))
        {
            return Err(mismatch(
                "the snapshot does not hold each resource".to_owned(),
            ));
        }
        for (resource, document) in &state {
            contract.check_state(resource, document)?;
        }
        Ok(state)
    }

    async fn replace_state(
        self: &Arc<Self>,
        operation: &Operation,
        by: &Actor,
        target: Result<DeviceState, MhsError>,
        arrival: Arrival,
    ) -> Result<Ticket, MhsError> {
        let (lock, _turn) = (self.seat.lock.try_lock(), self.seat.turn.lock().await);
        let admissible = |live: &super::Live| {
            check_unlatched(live.ledger.latch.as_ref(), live.stopped_since(arrival))?;
            let target = target.as_ref().map_err(Clone::clone)?;
            live.ledger.check_custody(&self.rules)?;
            (live.ledger.standing).check_lease(by, None, false, self.bench.journal.running_ms())?;
            live.occupancy(lock.is_ok()).check()?;
            if arrival.is_overdue() {
                return Err(overdue());
            }
            Ok(target)
        };
        let refuse = |refusal| {
            let mut receipt = operation.end();
            self.update(|live| {
                reject(&mut receipt, refusal, live.revision);
                self.conclude(live, operation, receipt, Filing::Withdrawn)
            })
        };
        let intent = Entry::intent(&Intent {
            receipt: operation.receipt(),
            idempotent: true,
        });
        match self.update(|live| admissible(live).map(|_| self.file(live, intent))) {
            Ok(mut ticket) => ticket.written().await?,
            Err(refusal) => return Ok(refuse(refusal)),
        }
        let before = self.look().await;
        let dispatch = |live: &mut super::Live| {
            let target = admissible(live)?;
            operation.dispatch();
            live.dirty |= live.ledger.overwrite(None);
            Ok(target)
        };
        let target = match self.update(dispatch) {
            Ok(target) => target,
            Err(refusal) => return Ok(refuse(refusal)),
        };

        let (status, error, after) = self.put_state(target, &before).await;
        let mut receipt = operation.end();
        Ok(self.update(|live| {
            if let Some(why) = operation.interruption() {
                self.interrupt(live, &why);
            }
            self.advance(live, &mut receipt, status != Status::Failed);
            self.record_state(live, &mut receipt, &after);
            if status == Status::Completed {
                let hash = receipt.state_hash_after;
                receipt.output = Some(json!({ "restored": true, "state_hash": hash }));
                receipt.effects = vec![restore_effect()];
            }
            (receipt.status, receipt.error) = (status, error);
            self.conclude(live, operation, receipt, Filing::Outcome)
        }))
    }

    /// Restores and checks the result. If it is wrong, it goes back to `before`.
    async fn put_state(
        &self,
        target: &DeviceState,
        before: &Look,
    ) -> (Status, Option<MhsError>, Look) {
        let put = async |state: &DeviceState| {
            let answer = timeout(RESTORE_LIMIT, contained(self.driver.restore(state))).await;
            let look = self.look().await;
            let holds = self.hash(&look) == Some(self.rules.contract.state_hash(state));
            (holds, answer.ok().and_then(Result::err), look)
        };
        let (holds, refusal, mut after) = put(target).await;
        if holds {
            return (Status::Completed, None, after);
        }
        let cause = refusal.map_or("it shows another state".to_owned(), |e| e.to_string());
        let message = format!("the device did not take the snapshot's state: {cause}");
        if let Ok(earlier) = before.state() {
            let rolled_back;
            (rolled_back, _, after) = put(&earlier).await;
            if rolled_back {
                let error = MhsError::new(Code::StateHashConflict, message);
                return (Status::Failed, Some(error.reason("rolled_back")), after);
            }
        }
        let error = MhsError::new(Code::OutcomeUnknown, message).reason("rollback_failed");
        (Status::Unknown, Some(error), after)
    }

    fn recording(&self) -> Result<&Recording, MhsError> {
        self.driver.recording().ok_or_else(|| {
            let message = "only a replay device can be read at an earlier revision";
            MhsError::new(Code::InvalidParams, message).reason("not_replay")
        })
    }

    /// PROTO-035a.
    pub(super) fn seek(&self, resource: &ResourceId, revision: u64) -> Result<Sample, MhsError> {
        let recording = self.recording()?;
        let frame = recording.get(&revision).and_then(|f| f.get(resource));
        frame.cloned().map(Sample::from).ok_or_else(|| {
            let earlier = recording.range(..revision).rev().take(16);
            let nearby = earlier.chain(recording.range(revision..).take(16));
            let message = format!("revision {revision} was not recorded");
            MhsError::new(Code::ResourceUnknown, message)
                .detail("first", recording.keys().next())
                .detail("last", recording.keys().next_back())
                .detail("revisions", BTreeSet::from_iter(nearby.map(|(at, _)| at)))
                .remedy("Ask for one of the recorded revisions; `details` has the nearest.")
        })
    }

    /// Plays a replay device's recording to a new subscription (FID-024).
    pub fn play(&self, watch: &Watch) {
        let Ok(recording) = self.recording() else {
            return;
        };
        let publish = |event| (self.bench.events).publish(event, Some(&watch.subscription_id));
        for (revision, frame) in recording {
            for (resource, state) in frame {
                publish(self.state_event(Stream::State, resource, state, *revision));
            }
        }
        let mut end = self.event(Stream::Control, Value::Object(Object::new()));
        end.kind = Some("replay_end".to_owned());
        publish(end);
    }
}

fn restore_effect() -> Effect {
    Effect {
        kind: "simulation.restore".to_owned(),
        summary: "the simulation's state was replaced by a snapshot".to_owned(),
        reversible: true,
        severity: Default::default(),
        irreversible_reason: None,
    }
}
