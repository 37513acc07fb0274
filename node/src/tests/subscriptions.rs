//! Events: in order, bounded, and honest about what was dropped.

use fabric_drivers::virtual_lab;
use fabric_proto::bench::{BenchCall, EventBatch, Watch};
use fabric_schemas::events::{Selector, Stream};
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::{Code, MhsError, SubscriptionId};
use serde_json::json;

use super::instrument::Next;
use super::rig::*;
use crate::events::MAX_QUEUED_EVENTS;

async fn subscribe(rig: &Rig, streams: &[Stream], rate_hz: Option<f64>) -> Watch {
    let select = |stream: &Stream| Selector {
        stream: *stream,
        device_id: rig.device_id(),
        resource_id: None,
        capability_id: None,
    };
    let watch = Watch {
        subscription_id: SubscriptionId::generate(),
        by: rig.actor(agent()),
        selectors: streams.iter().map(select).collect(),
        rate_hz,
    };
    rig.ask::<()>(BenchCall::Watch(watch.clone()))
        .await
        .unwrap();
    watch
}

async fn take(rig: &Rig, watch: &Watch, attachment: u32) -> Result<EventBatch, MhsError> {
    rig.ask(BenchCall::TakeEvents {
        watch: watch.clone(),
        attachment,
    })
    .await
}

#[tokio::test]
async fn each_change_is_one_state_event_with_its_revision() {
    let rig = Rig::new(|_| {}).await;
    let watch = subscribe(&rig, &[Stream::State], None).await;
    for level in [1.0, 2.0, 2.0, 3.0] {
        rig.send(&rig.write(level)).await;
    }
    let events = take(&rig, &watch, 1).await.unwrap().events;
    let seen: Vec<_> = events
        .iter()
        .map(|e| (e.payload["level"].as_f64(), e.revision))
        .collect();
    assert_eq!(
        seen,
        [
            (Some(1.0), Some(1)),
            (Some(2.0), Some(2)),
            (Some(3.0), Some(3))
        ]
    );
}

#[tokio::test]
async fn progress_outcomes_and_stops_reach_their_streams() {
    let rig = Rig::new(|_| {}).await;
    let watch = subscribe(&rig, &[Stream::Progress, Stream::Events], None).await;
    let running = rig.start(&rig.dose(1.0), Next::Lingers).await;
    rig.stop().await;
    running.await.unwrap();
    let events = take(&rig, &watch, 1).await.unwrap().events;
    let streams: Vec<_> = events.iter().map(|event| event.stream).collect();
    assert_eq!(
        streams,
        [
            Stream::Progress,
            Stream::Control,
            Stream::Events,
            Stream::Events
        ]
    );
    assert_eq!(events[1].kind.as_deref(), Some("safety"));
}

#[tokio::test]
async fn a_reader_that_falls_behind_loses_the_oldest_and_is_told_how_many() {
    let rig = Rig::new(|_| {}).await;
    let watch = subscribe(&rig, &[Stream::Log], None).await;
    let device = (rig.bench).inspect(|core| core.devices().next().unwrap().installed.clone());
    for line in 0..MAX_QUEUED_EVENTS + 10 {
        let payload = json!({ "message": line.to_string() });
        let event = device.event(Stream::Log, payload, rig.bench.context.now());
        rig.bench.context.events.publish(event, None);
    }
    let batch = take(&rig, &watch, 1).await.unwrap();
    assert_eq!((batch.dropped, batch.events.len()), (10, MAX_QUEUED_EVENTS));
    assert_eq!(batch.events[0].payload["message"], "10");
}

#[tokio::test]
async fn a_paced_subscription_ends_on_the_newest_state() {
    let rig = Rig::new(|_| {}).await;
    let (slow, quick) = (
        subscribe(&rig, &[Stream::State], Some(0.001)).await,
        subscribe(&rig, &[Stream::State], Some(5.0)).await,
    );
    for level in 1..=5 {
        rig.send(&rig.write(level.into())).await;
    }
    assert_eq!(take(&rig, &slow, 1).await.unwrap().events.len(), 1);
    eventually(async || {
        take(&rig, &quick, 1)
            .await
            .unwrap()
            .events
            .last()
            .unwrap()
            .payload["level"]
            == json!(5.0)
    })
    .await;
}

#[tokio::test]
async fn a_newer_stream_displaces_an_older_and_a_restart_is_a_gap() {
    let rig = Rig::new(|_| {}).await;
    let watch = subscribe(&rig, &[Stream::State], None).await;
    rig.send(&rig.write(1.0)).await;
    assert!(!take(&rig, &watch, 2).await.unwrap().interrupted);
    assert_eq!(
        take(&rig, &watch, 1).await.unwrap_err().code,
        Code::TransportClosed
    );
    assert!(
        take(&rig.after_power_cut().await, &watch, 2)
            .await
            .unwrap()
            .interrupted
    );
}

#[tokio::test]
async fn a_periodic_resource_is_sampled_while_someone_subscribes() {
    let rig = Rig::driving(virtual_lab::build("thermo").unwrap()).await;
    let watch = subscribe(&rig, &[Stream::Telemetry], None).await;
    let events = take(&rig, &watch, 1).await.unwrap().events;
    assert!(events[0].payload["temperature"].is_number(), "{events:?}");
}

#[tokio::test]
async fn one_principals_subscriptions_leave_room_for_others_and_always_for_an_operator() {
    let rig = Rig::new(|_| {}).await;
    let first = subscribe(&rig, &[Stream::State], None).await;
    let take_all = async |id: &str, kind| {
        let by = rig.actor(Principal::new(id, kind));
        for taken in 0..2000 {
            let watch = Watch {
                subscription_id: SubscriptionId::generate(),
                by: by.clone(),
                ..first.clone()
            };
            if let Err(error) = rig.ask::<()>(BenchCall::Watch(watch)).await {
                assert_eq!(error.code, Code::SubscriptionLimit);
                return taken;
            }
        }
        panic!("{id} was never refused");
    };
    assert_eq!(take_all(&agent().id, PrincipalKind::Agent).await, 767);
    for other in 0..16 {
        let id = format!("agent:{other}");
        assert_eq!(take_all(&id, PrincipalKind::Agent).await, 16);
    }
    assert_eq!(take_all("agent:late", PrincipalKind::Agent).await, 0);
    assert_eq!(take_all("operator:o", PrincipalKind::Operator).await, 16);
}
