//! Leases and custody: the standing orders that each bench is given.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fabric_access::session::{Session, unknown_session};
use fabric_config::topology::Topology;
use fabric_proto::orders::{LeaseHolder, Orders, lease_ended};
use fabric_schemas::custody::{Arming, DeviceControls, MAX_LOCKOUTS, OperatorNote};
use fabric_schemas::owner::{Cause, End, EndedLease};
use fabric_schemas::time::millis;
use fabric_schemas::{Code, DeviceId, LeaseId, MhsError, Name, SessionId, Timestamp};
use serde::{Deserialize, Serialize};

use super::limits::{MAX_CONTROLLED_DEVICES, RENEWAL_PAUSE};
use super::{Bench, Effects, Outcome, RowKey, State, bench_offline};

#[derive(Clone, Serialize, Deserialize)]
pub struct Lease {
    #[serde(flatten)]
    pub holder: LeaseHolder,
    /// Those that were asked for, and those that the topology ties to them.
    pub device_ids: BTreeSet<DeviceId>,
    /// Those that were asked for. The holder needs its right to each for a renewal.
    #[serde(default)]
    pub asked: BTreeSet<DeviceId>,
    pub ttl_s: u64,
    pub expires_at: Timestamp,
    #[serde(default)]
    pub renewed_at: Option<Timestamp>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OrderChange {
    /// The epoch and the expiry are set when it is applied.
    Acquire(Lease),
    Renew(LeaseId),
    /// Its holder gives it back.
    End(LeaseId),
    Break(LeaseId, Cause),
    SetTopology(Topology),
    Arm(DeviceId, Arming),
    LockOut(DeviceId, OperatorNote),
    /// Lifts the lockout of the operator that is named.
    Unlock(DeviceId, String),
}

pub type Leases = BTreeMap<LeaseId, Lease>;

impl Lease {
    /// A lease to be acquired. Its epoch and its expiry are set when that is applied.
    pub fn new(
        lease: LeaseId,
        session: &Session,
        asked: BTreeSet<DeviceId>,
        ttl_s: u64,
        state: &State,
    ) -> Self {
        Self {
            holder: LeaseHolder {
                lease,
                epoch: 0,
                principal: session.principal.id.clone(),
                session_id: session.id.clone(),
                is_plan: false,
            },
            device_ids: state.topology.cover(&asked, &state.directory),
            asked,
            ttl_s,
            expires_at: Timestamp::default(),
            renewed_at: None,
        }
    }

    pub fn benches(&self) -> BTreeSet<Name> {
        self.device_ids.iter().filter_map(DeviceId::bench).collect()
    }

    fn is_fresh(&self, now: Timestamp) -> bool {
        let pause = RENEWAL_PAUSE.min(Duration::from_secs(self.ttl_s) / 4);
        self.renewed_at.is_some_and(|at| now.since(at) < pause)
    }
}

impl State {
    pub(super) fn session_end(&self, id: &SessionId) -> Timestamp {
        self.sessions
            .get(id)
            .map(|it| it.ends_at())
            .unwrap_or_default()
    }

    /// A lease ends with its session at the latest (SESS-010).
    pub fn lease_end(&self, lease: &Lease) -> Timestamp {
        lease
            .expires_at
            .min(self.session_end(&lease.holder.session_id))
    }

    pub fn live_leases(&self, now: Timestamp) -> impl Iterator<Item = &Lease> {
        (self.leases.values()).filter(move |lease| self.lease_end(lease) > now)
    }

    pub fn leases_in(&self, sessions: &[SessionId], now: Timestamp) -> Vec<&LeaseHolder> {
        let holders = self.live_leases(now).map(|lease| &lease.holder);
        holders
            .filter(|it| sessions.contains(&it.session_id))
            .collect()
    }

    pub fn lease(&self, id: &LeaseId, now: Timestamp) -> Result<&Lease, MhsError> {
        let found = self
            .leases
            .get(id)
            .filter(|lease| self.lease_end(lease) > now);
        found.ok_or_else(|| lease_ended(id))
    }

    /// Refuses if any of `devices` is under a live lease.
    pub fn check_unleased(
        &self,
        devices: &BTreeSet<DeviceId>,
        now: Timestamp,
    ) -> Result<(), MhsError> {
        for held in self.live_leases(now) {
            if let Some(device) = held.device_ids.intersection(devices).next() {
                let (holder, end) = (&held.holder.principal, self.lease_end(held));
                let message = format!("{holder} has leased {} until {end}", device.path());
                return Err(MhsError::new(Code::LeaseConflict, message)
                    .reason("leased")
                    .detail("device_id", device)
                    .detail("holder", holder)
                    .detail("retry_after_ms", millis(end.since(now))));
            }
        }
        Ok(())
    }

    /// A bench gets no orders until it has said which locks it knows of. After a restore the
    /// cluster may have forgotten one, and its orders would lift that.
    pub fn orders_version(&self, name: &Name) -> Result<u64, MhsError> {
        let bench = self.benches.get(name).filter(|it| it.described.is_some());
        Ok(bench.ok_or_else(|| bench_offline(name))?.orders_version)
    }

    pub fn orders_for(&self, bench: &Name, now: Timestamp) -> Orders {
        let is_here = |device: &DeviceId| device.bench().as_ref() == Some(bench);
        let mut leases = BTreeMap::new();
        for lease in self.live_leases(now) {
            let terms = (
                lease.holder.clone(),
                millis(self.lease_end(lease).since(now)),
            );
            let devices = lease.device_ids.iter().filter(|id| is_here(id));
            leases.extend(devices.map(|id| (id.clone(), terms.clone())));
        }
        let held = self.benches.get(bench);
        Orders {
            version: held.map_or(0, |bench| bench.orders_version),
            leases,
            ended: held
                .map(|bench| bench.ended_leases.clone())
                .unwrap_or_default(),
            custody: held.map(|bench| bench.custody.clone()).unwrap_or_default(),
        }
    }

    pub(super) fn change_orders(
        &mut self,
        change: OrderChange,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        let now = self.time;
        match change {
            OrderChange::Acquire(mut lease) => {
                let session = self.sessions.get(&lease.holder.session_id);
                session.ok_or_else(unknown_session)?.remaining(now)?;
                self.check_unleased(&lease.device_ids, now)?;
                lease.holder.epoch = self.next_epoch()?;
                let live = self
                    .live_leases(now)
                    .map(|it| (it.holder.lease.clone(), it.clone()));
                self.leases = Arc::new(live.collect());
                self.start_term(lease, effects);
            }
            OrderChange::Renew(id) => {
                let mut lease = self.lease(&id, now)?.clone();
                if lease.is_fresh(now) {
                    return Ok(Outcome::Unchanged);
                }
                lease.renewed_at = Some(now);
                self.start_term(lease, effects);
            }
            OrderChange::End(id) => self.end_lease(&id, &End::InOrder, effects)?,
            OrderChange::Break(id, cause) => {
                self.end_lease(&id, &End::Abandoned(cause), effects)?
            }
            OrderChange::SetTopology(topology) => {
                self.topology = Arc::new(topology);
                effects.changed.insert(RowKey::Topology);
            }
            OrderChange::Arm(device, arming) => {
                self.change_custody(&device, effects, |custody| {
                    if let Some(tag) = custody.lockouts.first().filter(|_| arming.armed) {
                        let message = format!("the device was locked out {tag}");
                        let error =
                            MhsError::new(Code::HardwareDisabled, message).reason("locked_out");
                        return Err(error.remedy("Lift the lockout first."));
                    }
                    custody.arming = Some(arming);
                    Ok(())
                })?
            }
            OrderChange::LockOut(device, tag) => {
                self.change_custody(&device, effects, |custody| {
                    custody.lockouts.retain(|held| held.by != tag.by);
                    if custody.lockouts.len() >= MAX_LOCKOUTS {
                        let message = format!("the device already has {MAX_LOCKOUTS} lockouts");
                        return Err(MhsError::new(Code::OperationLimit, message));
                    }
                    custody.lockouts.push(tag);
                    Ok(())
                })?
            }
            OrderChange::Unlock(device, by) => {
                self.change_custody(&device, effects, |custody| {
                    let place = custody.lockouts.iter().position(|held| held.by == by);
                    let place = place.ok_or_else(|| {
                        let message = format!("{by} has not locked {} out", device.path());
                        let error =
                            MhsError::new(Code::InvalidParams, message).reason("not_locked_out");
                        error.remedy(
                            "`labfabric status` shows who has. To lift another's, name them.",
                        )
                    })?;
                    custody.lockouts.remove(place);
                    Ok(())
                })?
            }
        }
        Ok(Outcome::Done)
    }

    fn start_term(&mut self, mut lease: Lease, effects: &mut Effects) {
        lease.expires_at = self.time.plus(Duration::from_secs(lease.ttl_s));
        self.reissue_orders(lease.benches(), effects);
        Arc::make_mut(&mut self.leases).insert(lease.holder.lease.clone(), lease);
        effects.changed.insert(RowKey::Leases);
    }

    fn end_lease(
        &mut self,
        id: &LeaseId,
        end: &End,
        effects: &mut Effects,
    ) -> Result<(), MhsError> {
        let lease = self.lease(id, self.time)?.clone();
        Arc::make_mut(&mut self.leases).remove(id);
        effects.changed.insert(RowKey::Leases);
        self.note_end(&lease, end, effects);
        self.reissue_orders(lease.benches(), effects);
        Ok(())
    }

    /// Keeps how a lease ended for its benches, which leave its outputs on only if it ended in order.
    pub(super) fn note_end(&mut self, lease: &Lease, end: &End, effects: &mut Effects) {
        let ended = EndedLease {
            lease: lease.holder.lease.clone(),
            end: end.clone(),
        };
        for name in lease.benches() {
            let here = (lease.device_ids.iter()).filter(|id| id.bench().as_ref() == Some(&name));
            self.alter_bench(&name, effects, |bench| {
                (bench.ended_leases).extend(here.map(|id| (id.clone(), ended.clone())));
            });
        }
    }

    /// The live leases of a session. Their end changes when it is renewed or closed.
    pub(super) fn leases_of(&self, session: &SessionId) -> Vec<Lease> {
        let live = self.live_leases(self.time);
        live.filter(|it| it.holder.session_id == *session)
            .cloned()
            .collect()
    }

    pub(super) fn reissue_orders(&mut self, benches: BTreeSet<Name>, effects: &mut Effects) {
        for name in benches {
            self.alter_bench(&name, effects, |bench| bench.orders_version += 1);
        }
    }

    fn change_custody(
        &mut self,
        device: &DeviceId,
        effects: &mut Effects,
        change: impl FnOnce(&mut DeviceControls) -> Result<(), MhsError>,
    ) -> Result<(), MhsError> {
        let name = device
            .bench()
            .ok_or_else(|| fabric_access::rights::unknown_device(device))?;
        let mut changed = Bench::clone(self.bench(&name)?);
        if !changed.make_room_for_controls(device) {
            let message = format!(
                "{MAX_CONTROLLED_DEVICES} devices of {name} have been armed, disarmed or locked out"
            );
            return Err(MhsError::new(Code::OperationLimit, message));
        }
        change(changed.custody.entry(device.clone()).or_default())?;
        changed.orders_version += 1;
        self.alter_bench(&name, effects, |bench| *bench = changed);
        Ok(())
    }
}
