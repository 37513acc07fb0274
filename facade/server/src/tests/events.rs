use std::time::Duration;

use fabric_access::session::MAX_SUBSCRIPTIONS;
use fabric_proto::bench::{BenchCall, EventBatch};
use fabric_schemas::{Code, Timestamp, published};
use reqwest::{RequestBuilder, Response};
use serde_json::{Value, json};

use super::lab::{DOSE, METER, PSU, PUMP, State};
use super::server::{Server, User, each, refusal};
use crate::ServeOptions;
use fabric_facade::limits::MAX_STREAMS;

const RANGE: u64 = 1 << 32;

struct Reader {
    response: Response,
    text: String,
}

impl Reader {
    async fn open(request: RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let text = String::new();
        let mut reader = Self { response, text };
        assert_eq!(reader.frame().await.unwrap().replace(' ', ""), "retry:3000");
        reader
    }

    async fn frame(&mut self) -> Option<String> {
        while !self.text.contains("\n\n") {
            let chunk = self.response.chunk().await.unwrap()?;
            self.text.push_str(std::str::from_utf8(&chunk).unwrap());
        }
        let (frame, rest) = self.text.split_once("\n\n").unwrap();
        let frame = frame.to_owned();
        self.text = rest.to_owned();
        Some(frame)
    }

    async fn next(&mut self) -> Option<Value> {
        loop {
            let frame = self.frame().await?;
            let Some((head, data)) = frame.split_once("data: ") else {
                continue;
            };
            let event = serde_json::from_str::<Value>(data).unwrap()["params"].take();
            published::validate("event", &event).unwrap();
            let id = event["subscription_id"].as_str().unwrap();
            assert_eq!(
                head,
                format!("id: {id}:{}\nevent: mhs.event\n", event["seq"])
            );
            return Some(event);
        }
    }

    /// The next event's `seq` and payload.
    async fn event(&mut self) -> Value {
        let event = self.next().await.unwrap();
        json!([event["seq"], event["payload"]])
    }

    /// The next event's `from`, `to`, `seq` and reason.
    async fn gap(&mut self) -> Value {
        let gap = self.next().await.unwrap();
        assert_eq!(gap["type"], "gap");
        json!([gap["from"], gap["to"], gap["seq"], gap["payload"]["reason"]])
    }
}

fn stream(user: &User, more: &str) -> RequestBuilder {
    user.get(&format!(
        "/mhs/v1/events?session_id={}{more}",
        user.session_id.as_str().unwrap()
    ))
}

async fn subscribe(user: &User, device: &str) -> String {
    let params = json!({"streams": ["state"], "device_id": device});
    user.ok("mhs.subscribe", params).await["subscription_id"]
        .as_str()
        .unwrap()
        .to_owned()
}

pub fn batch(device: &str, payloads: &[u64]) -> EventBatch {
    let event = |payload| {
        let event = json!({"ts": Timestamp::now(), "stream": "state", "device_id": device, "payload": payload});
        serde_json::from_value(event).unwrap()
    };
    EventBatch {
        events: payloads.iter().map(event).collect(),
        ..EventBatch::default()
    }
}

pub fn queue(server: &Server, bench: &'static str, batch: EventBatch) {
    server
        .lab
        .arrange(|state| state.batches.entry(bench).or_default().push_back(batch));
}

#[tokio::test]
async fn every_bench_watches_its_own_part_before_subscribe_returns() {
    let server = Server::start().await;
    let viewer = server.session("viewer").await;
    let streams = json!(["state", {"stream": "events", "capability_id": DOSE}]);
    let granted = viewer
        .ok("mhs.subscribe", json!({"streams": streams, "rate_hz": 5}))
        .await;
    assert_eq!(
        each(&granted["streams"], "device_id"),
        json!([METER, PSU, PUMP, PUMP])
    );
    let watched = |(bench, call)| match call {
        BenchCall::Watch(watch) => json!([
            bench,
            each(&json!(watch.selectors), "device_id"),
            watch.rate_hz
        ]),
        other => panic!("{other:?}"),
    };
    let watched: Value = server.lab.take_asked().into_iter().map(watched).collect();
    assert_eq!(
        watched,
        json!([["b1", [METER, PSU], 5.0], ["b2", [PUMP, PUMP], 5.0]])
    );
}

#[tokio::test]
async fn a_refused_subscription_leaves_nothing_at_a_bench() {
    let server = Server::start().await;
    let agent = server.session("b2-only").await;
    for (params, code) in [
        (json!({"streams": []}), Code::InvalidParams),
        (json!({"streams": ["safety"]}), Code::InvalidParams),
        (json!({"streams": ["control"]}), Code::InvalidParams),
        (
            json!({"streams": ["state"], "rate_hz": 1e-300}),
            Code::InvalidParams,
        ),
        (
            json!({"streams": ["state"], "device_id": PSU}),
            Code::DeviceUnknown,
        ),
        (
            json!({"streams": ["state"], "filter": {"resource_id": "none"}}),
            Code::ResourceUnknown,
        ),
    ] {
        assert_eq!(agent.err("mhs.subscribe", params).await.code, code);
    }
    assert_eq!(server.lab.take_asked(), []);
    for _ in 0..MAX_SUBSCRIPTIONS {
        subscribe(&agent, PUMP).await;
    }
    let error = agent
        .err("mhs.subscribe", json!({"streams": ["log"]}))
        .await;
    assert_eq!(error.code, Code::SubscriptionLimit);
    assert!(matches!(
        server.lab.take_asked().last(),
        Some((_, BenchCall::Unwatch { .. }))
    ));
}

#[tokio::test]
async fn every_kind_of_loss_is_a_gap_in_sequence() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    subscribe(&agent, PSU).await;
    queue(&server, "b1", batch(PSU, &[10, 11]));
    queue(
        &server,
        "b1",
        EventBatch {
            dropped: 5,
            ..batch(PSU, &[12])
        },
    );
    queue(
        &server,
        "b1",
        EventBatch {
            interrupted: true,
            ..batch(PSU, &[])
        },
    );
    let mut reader = Reader::open(stream(&agent, "")).await;
    assert_eq!(
        [reader.event().await, reader.event().await],
        [json!([1, 10]), json!([2, 11])]
    );
    assert_eq!(reader.gap().await, json!([3, 7, 8, "overflow"]));
    assert_eq!(reader.event().await, json!([9, 12]));
    assert_eq!(reader.gap().await, json!([10, 10, 11, "interrupted"]));
    server.lab.arrange(|state| state.down.push("b1"));
    assert_eq!(reader.gap().await, json!([12, 12, 13, "unreachable"]));
    server.lab.arrange(|state| state.down.clear());
    queue(&server, "b1", batch(PSU, &[13]));
    assert_eq!(reader.gap().await, json!([14, 14, 15, "interrupted"]));
    assert_eq!(reader.event().await, json!([16, 13]));
}

#[tokio::test]
async fn a_stream_at_another_member_takes_over_with_higher_numbers() {
    let server = Server::start().await;
    let other = Server::with(server.lab.clone(), ServeOptions::default()).await;
    let agent = server.session("agent").await;
    let id = subscribe(&agent, PSU).await;
    queue(&server, "b1", batch(PSU, &[10]));
    let mut first = Reader::open(stream(&agent, "")).await;
    assert_eq!(first.event().await, json!([1, 10]));
    let again = stream(&agent.at(&other), "").header("last-event-id", format!("{id}:1"));
    let mut second = Reader::open(again).await;
    assert_eq!(
        second.gap().await,
        json!([2, RANGE, RANGE + 1, "reconnected"])
    );
    assert_eq!(first.gap().await, json!([2, 2, 3, "taken_over"]));

    // What is subscribed from now on goes to the newer stream too.
    subscribe(&agent, PUMP).await;
    queue(&server, "b2", batch(PUMP, &[20]));
    assert_eq!(second.event().await, json!([1, 20]));
}

#[tokio::test]
async fn nothing_is_delivered_after_unsubscribe_returns() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    let mut reader = Reader::open(stream(&agent, "")).await;
    let ended = json!({"subscription_id": subscribe(&agent, PSU).await});
    let polling = |state: &State| {
        state
            .asked
            .iter()
            .any(|(_, call)| matches!(call, BenchCall::TakeEvents { .. }))
    };
    server.lab.until(polling).await;
    let tally = agent.ok("mhs.unsubscribe", ended.clone()).await;
    assert_eq!(
        [&tally["seq_end"], &tally["delivered"], &tally["dropped"]],
        [RANGE - 1, 3, 1]
    );
    assert_eq!(
        agent.err("mhs.unsubscribe", ended).await.code,
        Code::SessionUnknown
    );
    queue(&server, "b1", batch(PSU, &[10]));
    subscribe(&agent, PUMP).await;
    queue(&server, "b2", batch(PUMP, &[20]));
    assert_eq!(reader.event().await, json!([1, 20]));
}

#[tokio::test]
async fn a_stream_ends_with_its_session_its_token_or_its_server() {
    let server = Server::start().await;
    let mut readers = Vec::new();
    let closing = server.session("agent").await;
    let expiring = server.user("agent").open(json!({"ttl_s": 5})).await;
    for user in [
        &closing,
        &expiring,
        &server.session("viewer").await,
        &server.session("operator").await,
    ] {
        readers.push(Reader::open(stream(user, "")).await);
    }
    closing.ok("mhs.session.close", json!({})).await;
    assert_eq!(readers[0].next().await, None);
    server
        .lab
        .arrange(|state| state.now = state.now.plus(Duration::from_secs(5)));
    assert_eq!(readers[1].next().await, None);
    server.lab.arrange(|state| state.revoked.push("viewer"));
    assert_eq!(readers[2].next().await, None);
    drop(server);
    assert_eq!(readers[3].next().await, None);
}

#[tokio::test]
async fn a_stream_needs_its_owners_session_and_one_of_four_places() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    let foreign = subscribe(&server.session("agent").await, PSU).await;
    for (request, expected) in [
        (agent.get("/mhs/v1/events"), (400, Code::InvalidParams)),
        (
            stream(&agent.lent_to(&server, "operator"), ""),
            (403, Code::SessionUnknown),
        ),
        (
            stream(&agent, &format!("&subscription_id={foreign}")),
            (404, Code::SessionUnknown),
        ),
    ] {
        assert_eq!(refusal(request).await, expected);
    }
    let mut readers = Vec::new();
    for _ in 0..MAX_STREAMS {
        readers.push(Reader::open(stream(&agent, "")).await);
    }
    assert_eq!(
        refusal(stream(&agent, "")).await,
        (429, Code::ConnectionLimit)
    );
    readers.pop();
    while stream(&agent, "").send().await.unwrap().status() != 200 {}
}

#[tokio::test]
async fn a_reader_that_does_not_read_takes_one_batch_and_no_more() {
    let server = Server::start().await;
    let (lab, agent) = (server.lab.clone(), server.session("agent").await);
    subscribe(&agent, PSU).await;
    let session = lab.state.borrow().sessions.iter().next().unwrap().clone();
    (0..3).for_each(|n| queue(&server, "b1", batch(PSU, &[n])));
    let dispatcher = crate::dispatch::Dispatcher::new(lab.clone(), &[]);
    let arrival = dispatcher
        .identify("agent", tokio::time::Instant::now())
        .await;
    let feed = crate::feed::Feed::open(lab.clone(), arrival.unwrap(), session, None, None);
    let mut feed = feed.await.unwrap();
    lab.until(|state| state.batches["b1"].len() < 3).await;
    agent
        .ok(
            "mhs.resource.read",
            json!({"device_id": PSU, "resource_id": "main"}),
        )
        .await;
    assert_eq!(lab.state.borrow().batches["b1"].len(), 2);
    assert_eq!(json!(feed.next().await)["payload"], 0);
}

#[tokio::test]
async fn events_that_have_no_room_in_their_readers_memory_become_a_gap() {
    let server = Server::start().await;
    let (lab, agent) = (server.lab.clone(), server.session("agent").await);
    subscribe(&agent, PSU).await;
    let session = lab.state.borrow().sessions.iter().next().unwrap().clone();
    let dispatcher = crate::dispatch::Dispatcher::new(lab.clone(), &[]);
    let arrival = dispatcher.identify("agent", tokio::time::Instant::now());
    let arrival = arrival.await.unwrap();
    let flood = arrival.memory.another();
    flood.resize(fabric_facade::limits::MEMORY.size);
    let feed = crate::feed::Feed::open(lab.clone(), arrival, session, None, None);
    let mut feed = feed.await.unwrap();

    queue(&server, "b1", batch(PSU, &[7; 100]));
    assert_eq!(json!(feed.next().await)["payload"]["dropped"], 100);
    drop(flood);
    queue(&server, "b1", batch(PSU, &[8; 100]));
    assert_eq!(json!(feed.next().await)["payload"], 8);
}
