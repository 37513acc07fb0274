//! The methods for leases, and for the topology that widens them.

use std::sync::Arc;

use fabric_access::Caller;
use fabric_access::session::{MAX_TTL_S, Session, out_of_scope};
use fabric_config::topology::Topology;
use fabric_control_core::state::{Change, Lease, OrderChange, PlanEntry, State};
use fabric_facade::methods::{
    AcquireLease, BreakLease, GetTopology, LeaseList, LeaseView, LeasingPlan, ListLeases,
    ReleaseLease, ReleasedLease, RenewLease, SetTopology,
};
use fabric_facade::{AdminRequest, Handler, invalid_param};
use fabric_proto::orders::{LeaseHolder, lease_ended};
use fabric_schemas::owner::Cause;
use fabric_schemas::principal::Principal;
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, DeviceId, LeaseId, MhsError, Name};
use serde_json::{Value, json};

use crate::lifetime::lifetime;
use crate::orders::Orders;
use crate::plans::may_see;
use crate::recorder::Recorder;
use crate::runtime::{BenchLinks, Replica, Runtime};

const ACQUIRED: &str = "x-cap.labfabric.lease_acquired.v1";
const RENEWED: &str = fabric_schemas::CapabilityId::LEASE_RENEWED;
const RELEASED: &str = "x-cap.labfabric.lease_released.v1";
pub const BROKEN: &str = "x-cap.labfabric.lease_broken.v1";
const TOPOLOGY_SET: &str = "x-cap.labfabric.topology_set.v1";

/// Whether the caller's token reaches as far as the one that the lease was taken with.
fn is_in_scope(lease: &Lease, state: &State, caller: &Caller) -> bool {
    let session = state.sessions.get(&lease.holder.session_id);
    session.is_some_and(|it| caller.credential().includes(&it.opened_with))
}

fn plan_of<'a>(lease: &Lease, state: &'a State) -> Option<&'a PlanEntry> {
    (state.plans.values()).find(|entry| entry.spec.lease == lease.holder.lease)
}

fn named(entry: &PlanEntry) -> LeasingPlan {
    LeasingPlan {
        plan_id: entry.spec.id,
        name: entry.spec.plan.name.clone(),
    }
}

fn show(lease: &Lease, state: &State, caller: &Caller) -> LeaseView {
    let (holder, by) = (&lease.holder, &caller.principal);
    let devices = lease.device_ids.iter();
    LeaseView {
        lease: holder.lease.clone(),
        epoch: holder.epoch,
        principal: holder.principal.clone(),
        session_id: (holder.principal == by.id && is_in_scope(lease, state, caller))
            .then(|| holder.session_id.clone()),
        plan: plan_of(lease, state)
            .filter(|entry| may_see(caller, entry))
            .map(named),
        device_ids: devices
            .filter(|id| by.is_operator() || caller.may_use(id))
            .cloned()
            .collect(),
        ttl_s: lease.ttl_s,
        expires_at: state.lease_end(lease),
        pending: None,
    }
}

fn unreachable(bench: &Name) -> MhsError {
    let message = format!("the bench {bench} cannot store the lease, so nothing is leased");
    MhsError::new(Code::LeaseConflict, message)
        .reason("bench_unreachable")
        .detail("bench", bench)
        .remedy("Try again when the bench is online.")
}

fn held_by_plan(id: &LeaseId) -> MhsError {
    let message = format!("{id} is a plan's lease, and lasts as long as the plan");
    let mut error = MhsError::new(Code::LeaseConflict, message).reason("held_by_plan");
    error.retryable = false;
    error.remedy("Wait until the plan ends, or cancel it.")
}

fn check_leasable(caller: &Caller, session: &Session, device: &DeviceId) -> Result<(), MhsError> {
    if !caller.may_write(device) {
        let message = format!("a lease on {device} needs the right to write to it");
        return Err(MhsError::new(Code::CapabilityNotGranted, message));
    }
    if !session.devices.contains_key(device) {
        let message = format!("the session does not cover {device}");
        return Err(MhsError::new(Code::DeviceNotGranted, message));
    }
    Ok(())
}

#[derive(Clone)]
pub struct Leases {
    cluster: Arc<dyn Replica>,
    recorder: Recorder,
    benches: Arc<dyn BenchLinks>,
    orders: Orders,
}

impl Leases {
    pub fn new(runtime: &Runtime) -> Self {
        Self {
            cluster: runtime.cluster.clone(),
            recorder: Recorder::new(runtime.cluster.clone()),
            benches: runtime.benches.clone(),
            orders: Orders::new(runtime),
        }
    }

    fn receipt_in_session(
        &self,
        request: &AdminRequest<'_>,
        class: &'static str,
        input: Value,
    ) -> Receipt {
        let receipt = self
            .recorder
            .receipt(&request.caller.principal, class, input);
        match request.session {
            Some(session) => session.claim(receipt),
            None => receipt,
        }
    }

    /// A member that is behind must not say that a lease has ended: whoever wanted to end it would
    /// leave its outputs on.
    async fn live_lease(&self, id: &LeaseId) -> Result<Lease, MhsError> {
        let find = |state: &State| state.lease(id, self.cluster.now()).ok().cloned();
        let found = self.cluster.look_up(find).await?;
        found.ok_or_else(|| lease_ended(id))
    }

    async fn own_lease(&self, request: &AdminRequest<'_>, id: LeaseId) -> Result<Lease, MhsError> {
        let lease = self.live_lease(&id).await?;
        if lease.holder.principal != request.caller.principal.id {
            return Err(lease_ended(&id));
        }
        if lease.holder.is_plan {
            return Err(held_by_plan(&id));
        }
        let is_reachable = is_in_scope(&lease, &self.cluster.state(), request.caller);
        is_reachable.then_some(lease).ok_or_else(out_of_scope)
    }

    fn show_lease(
        &self,
        id: &LeaseId,
        caller: &Caller,
        pending: Option<Vec<Name>>,
    ) -> Result<LeaseView, MhsError> {
        let state = self.cluster.state();
        let lease = state.leases.get(id).ok_or_else(|| lease_ended(id))?;
        Ok(LeaseView {
            pending,
            ..show(lease, &state, caller)
        })
    }

    /// With a `reason`, its outputs are abandoned: an operator breaks it, or its holder gives up.
    pub async fn end_lease(
        &self,
        by: &Principal,
        session: Option<&Session>,
        class: &'static str,
        lease: &Lease,
        reason: Option<Reason>,
    ) -> Result<ReleasedLease, MhsError> {
        let LeaseHolder {
            lease: id,
            epoch,
            principal,
            ..
        } = &lease.holder;
        let plan = plan_of(lease, &self.cluster.state()).map(named);
        let input = json!({
            "lease": id,
            "epoch": epoch,
            "holder": principal,
            "device_ids": lease.device_ids,
            "plan": plan,
            "reason": reason,
        });
        let mut receipt = self.recorder.receipt(by, class, input);
        if let Some(session) = session {
            receipt = session.claim(receipt);
        }
        let change = match reason {
            Some(reason) => {
                let cause = Cause::new(match class {
                    BROKEN => format!("its lease was broken: {reason}"),
                    _ => reason.to_string(),
                });
                OrderChange::Break(id.clone(), cause.by(&by.id))
            }
            None => OrderChange::End(id.clone()),
        };
        let pending = self.orders.commit(change, &receipt, lease.benches());
        Ok(ReleasedLease {
            lease: id.clone(),
            plan,
            pending: pending.await?,
        })
    }
}

impl Handler<AcquireLease> for Leases {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: AcquireLease,
    ) -> Result<LeaseView, MhsError> {
        let AcquireLease {
            device_ids,
            ttl_s,
            reason,
        } = params;
        let caller = request.caller;
        let session = request.session()?;
        lifetime(ttl_s, MAX_TTL_S)?;
        if device_ids.is_empty() {
            return Err(invalid_param("device_ids", "name at least one device"));
        }
        (device_ids.iter()).try_for_each(|id| check_leasable(caller, session, id))?;
        let (state, id) = (self.cluster.state(), self.cluster.new_id::<LeaseId>());
        let lease = Lease::new(id.clone(), session, device_ids, ttl_s, &state);
        // A caller that waits for a lease by asking again causes no writes.
        state.check_unleased(&lease.device_ids, self.cluster.now())?;
        let benches = lease.benches();
        if let Some(away) = benches.difference(&self.benches.ready()).next() {
            return Err(unreachable(away));
        }
        let input =
            json!({"lease": id, "device_ids": lease.device_ids, "ttl_s": ttl_s, "reason": reason});
        let receipt = self.receipt_in_session(request, ACQUIRED, input);
        let pending = self
            .orders
            .commit(OrderChange::Acquire(lease), &receipt, benches.clone())
            .await?;
        if let Some(away) = pending.first() {
            let refusal = unreachable(away);
            let input = json!({"lease": id, "reason": refusal.message});
            let receipt = self.receipt_in_session(request, RELEASED, input);
            // If this fails too, the lease is left to expire.
            drop(
                self.orders
                    .commit(OrderChange::End(id), &receipt, benches)
                    .await,
            );
            return Err(refusal);
        }
        self.show_lease(&id, caller, None)
    }
}

impl Handler<RenewLease> for Leases {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: RenewLease,
    ) -> Result<LeaseView, MhsError> {
        let lease = self.own_lease(request, params.lease).await?;
        let caller = request.caller;
        if let Some(device) = lease.asked.iter().find(|id| !caller.may_write(id)) {
            let message = format!("the right to write to {device}, which the lease needs, is gone");
            return Err(MhsError::new(Code::CapabilityNotGranted, message));
        }
        let id = &lease.holder.lease;
        let receipt =
            self.receipt_in_session(request, RENEWED, json!({"lease": id, "ttl_s": lease.ttl_s}));
        let pending = self
            .orders
            .commit(OrderChange::Renew(id.clone()), &receipt, lease.benches());
        self.show_lease(id, caller, Some(pending.await?))
    }
}

impl Handler<ReleaseLease> for Leases {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: ReleaseLease,
    ) -> Result<ReleasedLease, MhsError> {
        let lease = self.own_lease(request, params.lease).await?;
        let abandon = params.additions.and_then(|it| it.abandon);
        let by = &request.caller.principal;
        self.end_lease(by, request.session, RELEASED, &lease, abandon)
            .await
    }
}

impl Handler<BreakLease> for Leases {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: BreakLease,
    ) -> Result<ReleasedLease, MhsError> {
        let BreakLease { lease, reason } = params;
        let lease = self.live_lease(&lease).await?;
        self.end_lease(
            &request.caller.principal,
            request.session,
            BROKEN,
            &lease,
            Some(reason),
        )
        .await
    }
}

impl Handler<ListLeases> for Leases {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        _: ListLeases,
    ) -> Result<LeaseList, MhsError> {
        let state = self.cluster.state();
        let leases = state.live_leases(self.cluster.now());
        let shown = leases.map(|lease| show(lease, &state, request.caller));
        let leases: Vec<_> = shown.filter(|lease| !lease.device_ids.is_empty()).collect();
        Ok(LeaseList { leases })
    }
}

impl Handler<GetTopology> for Leases {
    async fn handle(&self, _: &AdminRequest<'_>, _: GetTopology) -> Result<Topology, MhsError> {
        Ok(Topology::clone(&self.cluster.state().topology))
    }
}

impl Handler<SetTopology> for Leases {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: SetTopology,
    ) -> Result<Topology, MhsError> {
        let topology = Topology {
            shared: params.shared.clone(),
            affects: params.affects.clone(),
        };
        let checked = topology.check(&self.cluster.state().directory);
        checked.map_err(|why| MhsError::new(Code::InvalidParams, why))?;
        let receipt = self
            .recorder
            .receipt(&request.caller.principal, TOPOLOGY_SET, params);
        let change = OrderChange::SetTopology(topology.clone());
        self.recorder
            .commit(Change::Orders(change), &receipt)
            .await?;
        Ok(topology)
    }
}
