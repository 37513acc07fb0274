//! Taking and ending leases.

use std::rc::Rc;
use std::time::Duration;

use fabric_control_core::state::{Change, Lease, OrderChange};
use fabric_proto::bench::BenchCall;
use fabric_proto::orders::lease_ended;
use fabric_schemas::owner::Cause;
use fabric_schemas::{Code, LeaseId, MhsError, Name};
use serde_json::{Value, json};

use crate::facility::Device;
use crate::request::Request;
use crate::simulation::member::Member;
use crate::simulation::received::{Received, Served, device_id};

const ACQUIRED: &str = "x-cap.labfabric.lease_acquired.v1";
const RELEASED: &str = "x-cap.labfabric.lease_released.v1";
const STORE_WITHIN: Duration = Duration::from_secs(3);

fn show(lease: &Lease) -> Value {
    json!({"lease": lease.tenant.lease, "epoch": lease.tenant.epoch, "device_ids": lease.device_ids})
}

pub fn list(member: &Member) -> Value {
    let state = member.cluster.state();
    let leases: Vec<_> = state.live_leases(member.cluster.time()).map(show).collect();
    json!({ "leases": leases })
}

pub async fn acquire(
    member: &Rc<Member>,
    received: &Received,
    device: Device,
    ttl_s: u64,
) -> Served {
    let (cluster, state) = (&member.cluster, member.cluster.state());
    let id: LeaseId = cluster.world.new_id();
    let devices = [device_id(device)].into();
    let lease = Lease::new(id.clone(), received.session(), devices, ttl_s, &state);
    state.check_unleased(&lease.device_ids, cluster.time())?;
    let pending = order(
        member,
        received,
        OrderChange::Acquire(lease.clone()),
        &lease,
    )
    .await?;
    if !pending.is_empty() {
        let _or_left_to_expire = order(member, received, OrderChange::End(id), &lease).await;
        return Err(MhsError::new(
            Code::LeaseConflict,
            "its bench cannot store the lease",
        ));
    }
    cluster
        .state()
        .leases
        .get(&id)
        .map(show)
        .ok_or_else(|| lease_ended(&id))
}

pub async fn end(member: &Rc<Member>, received: &Received, id: &LeaseId) -> Served {
    let cluster = &member.cluster;
    if cluster.state().lease(id, cluster.time()).is_err() {
        cluster.catch_up().await?;
    }
    let lease = cluster.state().lease(id, cluster.time())?.clone();
    let change = match received.request {
        Request::Break(_) => OrderChange::Break(id.clone(), Cause::new("its lease was broken")),
        _ => OrderChange::End(id.clone()),
    };
    Ok(json!({"pending": order(member, received, change, &lease).await?}))
}

/// Commits a change and has the lease's benches store it. The result is those that may not have.
async fn order(
    member: &Rc<Member>,
    received: &Received,
    change: OrderChange,
    lease: &Lease,
) -> Result<Vec<Name>, MhsError> {
    let cluster = &member.cluster;
    let class = if matches!(change, OrderChange::Acquire(_)) {
        ACQUIRED
    } else {
        RELEASED
    };
    let input = json!({"lease": lease.tenant.lease});
    let receipt = cluster.receipt(&received.caller.principal, class, input);
    cluster.enact(Change::Orders(change), &receipt).await?;
    let mut pending = Vec::new();
    for bench in lease.benches() {
        let orders = cluster.state().orders_for(&bench, cluster.time());
        let call = BenchCall::Orders {
            orders,
            durably: true,
        };
        let deadline = cluster.world.now() + STORE_WITHIN;
        if member
            .call_bench(&bench, call, received.arrived, deadline)
            .await
            .is_err()
        {
            pending.push(bench);
        }
    }
    Ok(pending)
}
