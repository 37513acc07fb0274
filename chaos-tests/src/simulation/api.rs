//! A model of the API: it turns callers' requests into proposals and calls to benches.
//!
//! What a member decides about a command is the real `clear_command`. The other methods are
//! reduced to what the workload uses of them.

mod leases;
mod permits;
mod plans;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fabric_access::Caller;
use fabric_access::session::{Session, SessionChange};
use fabric_control_core::coordinator::{Answer, Event, unstored_stop};
use fabric_control_core::state::{Change, Outcome, Proposal};
use fabric_facade::clearance::live_session;
use fabric_proto::bench::{BenchCall, SessionTally};
use fabric_schemas::owner::Cause;
use fabric_schemas::{DeviceId, MhsError, SessionId};
use serde_json::json;

use super::member::Member;
use super::received::{Knowledge, Received, Served, device_id, patience};
use crate::facility::Device;
use crate::plans::Plan;
use crate::request::Request;

/// The longest that a command waits in a batch behind a slow call.
const LONGEST_BATCH: Duration = Duration::from_millis(1500);
const BRIEFLY: Duration = Duration::from_secs(2);

/// Looks in the member's copy, and on a miss once more after catching up.
pub async fn find_session(
    member: &Member,
    caller: &Caller,
    id: &SessionId,
) -> Result<Arc<Session>, MhsError> {
    let cluster = &member.cluster;
    if cluster.state().sessions.get(id).is_none() {
        cluster.catch_up().await?;
    }
    live_session(
        caller,
        cluster.state().sessions.get(id).cloned(),
        cluster.time(),
    )
}

pub async fn serve(member: &Rc<Member>, received: &Received) -> Served {
    let cluster = &member.cluster;
    match &received.request {
        Request::OpenStanding | Request::Open(..) => open_session(member, received).await,
        Request::Close { abandons } => close_session(member, received, *abandons).await,
        Request::Stop(None) => stop_facility(member, received).await,
        Request::Permit(device, _) => permits::request(member, received, *device).await,
        Request::ListApprovals => Ok(permits::list(member)),
        Request::Decide(id, approve) => permits::decide(member, received, id, *approve).await,
        Request::Acquire(device, ttl_s) => leases::acquire(member, received, *device, *ttl_s).await,
        Request::Release(lease) | Request::Break(lease) => {
            leases::end(member, received, lease).await
        }
        Request::ListLeases => Ok(leases::list(member)),
        Request::Plan(Plan { id, .. }) | Request::Bake(_, id, _) => {
            plans::run(cluster, received, *id).await
        }
        Request::GetPlan(id) => plans::show(cluster, *id).await,
        Request::CancelPlan(id) => plans::cancel(cluster, received, *id).await,
        Request::DecidePlan { .. } => plans::decide(member, received).await,
        request => {
            forward(
                member,
                received,
                request.named_device().expect("the rest name one"),
            )
            .await
        }
    }
}

async fn forward(member: &Rc<Member>, received: &Received, device: Device) -> Served {
    let (cluster, world) = (&member.cluster, &member.cluster.world);
    if matches!(received.request, Request::Command(_)) && world.rng().u8(..20) == 0 {
        let wait = LONGEST_BATCH.mul_f64(world.rng().f64());
        world.sleep(wait).await;
    }
    let (state, now) = (cluster.state(), cluster.time());
    let known = Knowledge {
        device: &state.directory[&device_id(device)],
        permits: &state.permits_of(&received.caller.principal.id, now),
        authority: cluster.authority(),
        now,
    };
    let call = received.bench_call(world, known)?;
    let deadline = world.now() + patience(&received.request);
    let stop = call.is_stop().then(|| call.clone());
    let answer = member
        .call_bench(&device.host().name(), call, received.arrived, deadline)
        .await;
    if let Some(order) = stop.and_then(|stop| unstored_stop(&stop, &answer)) {
        member.ask(|call| Event::KeepStop { call, order }).await?;
    }
    Ok(received.result(answer?))
}

async fn stop_facility(member: &Rc<Member>, received: &Received) -> Served {
    let world = &member.cluster.world;
    let order = received.stop_order(world, member.cluster.time());
    let deadline = world.now() + patience(&received.request);
    match member
        .ask(|call| Event::StopFacility {
            call,
            order,
            deadline,
        })
        .await?
    {
        Answer::Summary(receipt) => Ok(json!(receipt)),
        other => panic!("a facility stop was answered with {other:?}"),
    }
}

async fn change_session(member: &Member, change: SessionChange) -> Result<Arc<Session>, MhsError> {
    let proposal = Proposal::new(member.cluster.world.new_id(), Change::Session(change));
    match member.cluster.write_everywhere(&proposal).await? {
        Outcome::Session(session) => Ok(session),
        other => panic!("a session's change came to {other:?}"),
    }
}

async fn open_session(member: &Member, received: &Received) -> Served {
    let session = received.new_session(&member.cluster.world, &member.cluster.state().directory)?;
    let session = change_session(member, SessionChange::Open(Box::new(session))).await?;
    Ok(json!({"session_id": session.id}))
}

/// Only the sessions of ovens are closed, and each has one device.
async fn close_session(member: &Rc<Member>, received: &Received, abandons: bool) -> Served {
    let id = received.session().id.clone();
    let change = match abandons {
        true => SessionChange::Abandon(id.clone(), Cause::new("its program has failed")),
        false => SessionChange::Close(id.clone()),
    };
    let session = change_session(member, change).await?;
    let bench = session
        .devices
        .keys()
        .find_map(DeviceId::bench)
        .expect("it has a device");
    let closed = BenchCall::SessionClosed {
        session_id: id,
        end: session.end(),
    };
    let deadline = member.cluster.world.now() + BRIEFLY;
    let notes = match member
        .call_bench(&bench, closed, received.arrived, deadline)
        .await
    {
        Ok(tally) => {
            json!({"unreachable": [], "unconfirmed": SessionTally::try_from(tally)?.unconfirmed})
        }
        Err(_) => json!({"unreachable": [bench], "unconfirmed": []}),
    };
    Ok(json!({ "x-fabric": notes }))
}
