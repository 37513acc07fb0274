//! A member's API. Its own methods have their real handlers.
//!
//! What the server does around those is modelled, because it runs on tokio's clock: it passes a
//! command on after the real `clear_command`, and asks the bench before a permit and after a close.

use std::rc::Rc;
use std::time::Duration;

use fabric_access::permit::PermitRequest;
use fabric_access::rights::admit_command;
use fabric_access::session::SessionChange;
use fabric_control_core::coordinator::{Answer, Event, unstored_stop};
use fabric_control_methods::approvals::Approvals;
use fabric_control_methods::leases::Leases;
use fabric_control_methods::plans::{Decisions, Plans};
use fabric_control_methods::sessions::Sessions;
use fabric_facade::methods::{self, MethodId};
use fabric_facade::{AdminRequest, parse_params};
use fabric_proto::bench::{BenchCall, SessionTally};
use fabric_proto::reply::StopEpoch;
use fabric_schemas::DeviceId;
use fabric_schemas::owner::Cause;
use serde_json::json;

use super::member::Member;
use super::received::{Knowledge, Received, Served, device_id, patience};
use super::runtime::runtime;
use crate::facility::Device;
use crate::request::Request;

/// The longest that a command waits in a batch behind a slow call.
const LONGEST_BATCH: Duration = Duration::from_millis(1500);
const BRIEFLY: Duration = Duration::from_secs(2);
const PERMIT_LASTS: Duration = Duration::from_secs(120);

pub async fn serve(member: &Rc<Member>, received: &Received) -> Served {
    match (&received.request, received.request.named_device()) {
        (Request::OpenStanding | Request::Open(..), _) => open_session(member, received).await,
        (Request::Close { abandons }, _) => close_session(member, received, *abandons).await,
        (Request::Stop(None), _) => stop_facility(member, received).await,
        (Request::Permit(device, _), _) => request_permit(member, received, *device).await,
        (_, Some(device)) => forward(member, received, device).await,
        (_, None) => administer(member, received).await,
    }
}

async fn administer(member: &Rc<Member>, received: &Received) -> Served {
    let (runtime, name) = (&runtime(member), received.request.wire().0);
    let request = AdminRequest {
        method: MethodId::from_name(name).expect("the callers use the API's methods"),
        caller: &received.caller,
        session: received.session.as_deref(),
        params: &received.params,
        deadline: (received.arrived + patience(&received.request)).into(),
        transports: &[],
    };
    macro_rules! serve {
        ($($handler:ident: $($method:ident)+;)+) => {
            match request.method {
                $($(MethodId::$method => {
                    request.serve::<methods::$method>(&$handler::new(runtime)).await?
                })+)+
                _ => panic!("the simulation has no handler for {name}"),
            }
        };
    }
    let result = serve! {
        Approvals: ListApprovals DecideApproval;
        Leases: AcquireLease ReleaseLease BreakLease ListLeases;
        Plans: RunPlan CancelPlan;
        Decisions: GetPlan DecidePlan;
    };
    Ok(serde_json::from_str(result.get()).expect("a result is JSON"))
}

async fn forward(member: &Rc<Member>, received: &Received, device: Device) -> Served {
    let (cluster, world) = (&member.cluster, &member.cluster.world);
    if matches!(received.request, Request::Command(_)) && world.rng().u8(..20) == 0 {
        let wait = LONGEST_BATCH.mul_f64(world.rng().f64());
        world.sleep(wait).await;
    }
    let (state, now) = (cluster.state(), cluster.time());
    let known = Knowledge {
        device: state.device(&device_id(device))?,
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
    let stop = |call| Event::StopFacility {
        call,
        order,
        deadline,
    };
    match member.ask(stop).await? {
        Answer::Summary(receipt) => Ok(json!(receipt)),
        other => panic!("a facility stop was answered with {other:?}"),
    }
}

async fn request_permit(member: &Rc<Member>, received: &Received, device: Device) -> Served {
    let params: methods::RequestPermit = parse_params(&received.params)?;
    let (caller, session) = (&received.caller, received.session());
    let manifest = member.cluster.state().device(&device_id(device))?.clone();
    let binding = admit_command(caller, session, &manifest, &params.capability_id, None)?;
    let binding = binding.expect("the callers ask for what the device binds");
    member.cluster.authority()?;

    let input = params.input.unwrap_or_default();
    let preview = BenchCall::Preview {
        device_id: manifest.device_id.clone(),
        capability_id: params.capability_id,
        resource: binding.resource.clone(),
        input: input.clone(),
    };
    let (bench, arrived) = (device.host().name(), received.arrived);
    let deadline = arrived + patience(&received.request);
    let previewed = member.call_bench(&bench, preview, arrived, deadline);
    let StopEpoch { epoch } = previewed.await?.try_into()?;
    let request = PermitRequest::for_command(caller, &session.id, &manifest, binding, input, epoch);
    let approvals = Approvals::new(&runtime(member));
    let issued = approvals
        .request_permit(caller, request, PERMIT_LASTS)
        .await?;
    Ok(json!({"permit_id": issued.permit.id}))
}

async fn open_session(member: &Rc<Member>, received: &Received) -> Served {
    let session = received.new_session(&member.cluster.world, &member.cluster.state().directory)?;
    let open = SessionChange::Open(Box::new(session));
    let session = Sessions::new(&runtime(member)).change(open).await?;
    Ok(json!({"session_id": session.id}))
}

/// Only the sessions of ovens are closed, and each has one device.
async fn close_session(member: &Rc<Member>, received: &Received, abandons: bool) -> Served {
    let id = received.session().id.clone();
    let change = match abandons {
        true => SessionChange::Abandon(id.clone(), Cause::new("its program has failed")),
        false => SessionChange::Close(id.clone()),
    };
    let session = Sessions::new(&runtime(member)).change(change).await?;
    let bench = session.devices.keys().find_map(DeviceId::bench);
    let bench = bench.expect("it has a device");
    let closed = BenchCall::SessionClosed {
        session_id: id,
        end: session.end(),
    };
    let deadline = member.cluster.world.now() + BRIEFLY;
    let told = member.call_bench(&bench, closed, received.arrived, deadline);
    let notes = match told.await {
        Ok(tally) => {
            json!({"unreachable": [], "unconfirmed": SessionTally::try_from(tally)?.unconfirmed})
        }
        Err(_) => json!({"unreachable": [bench], "unconfirmed": []}),
    };
    Ok(json!({ "x-fabric": notes }))
}
