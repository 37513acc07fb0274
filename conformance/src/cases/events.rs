//! Subscriptions, and what happens to a reader that falls behind.

use std::time::Duration;

use fabric_facade::client::Events;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::Suite;
use crate::acting::{CommandCall, TestSession};
use crate::verdict::{NotPassed, Outcome, Step, blocked, ensure};
use crate::wire::{DEADLINE_MS, counter, text};

const BACKPRESSURE: &str = "MHS.LIMIT.BACKPRESSURE";
/// The events that the suite lets pile up.
const FLOOD: usize = 1200;
/// A stream that is silent this long has delivered its backlog.
const DRAINED: Duration = Duration::from_secs(2);

fn subscribing(session: &TestSession, stream: &str) -> Value {
    json!({"session_id": session.id, "streams": [{"stream": stream, "device_id": session.device.id}]})
}

async fn listen(session: &TestSession<'_>) -> Step<Events> {
    let id = text(&session.id).parse();
    let events = session
        .wire
        .client
        .events(id.map_err(|_| NotPassed::Fail("the session's id is malformed".into()))?);
    (events.await).map_err(|error| NotPassed::Fail(format!("no event stream: {}", error.message)))
}

async fn next(events: &mut Events, within: Duration) -> Step<Option<Value>> {
    let event = timeout(within, events.next()).await.ok().transpose();
    event.map_err(|error| NotPassed::Fail(format!("the event stream broke: {}", error.message)))
}

pub async fn subscription(suite: &Suite<'_>) -> Outcome {
    let session = suite.open_session(&suite.devices[0]).await?;
    let granted = suite
        .wire
        .result("mhs.subscribe", subscribing(&session, "state"))
        .await?;
    ensure!(
        granted["subscription_id"].is_string() && counter(&granted["seq_start"]).is_some(),
        "it gives no `subscription_id` or `seq_start`"
    );
    let which = json!({"session_id": session.id, "subscription_id": granted["subscription_id"]});
    let ended = suite.wire.result("mhs.unsubscribe", which).await?;
    ensure!(
        ended["delivered"].is_u64() && ended["dropped"].is_u64(),
        "unsubscribing gives no counts"
    );
    Ok(String::new())
}

pub async fn delivery(suite: &Suite<'_>) -> Outcome {
    let session = suite.open_session(&suite.devices[0]).await?;
    let granted = suite
        .wire
        .result("mhs.subscribe", subscribing(&session, "state"))
        .await?;
    let (granted, event) = match next(&mut listen(&session).await?, DRAINED).await? {
        Some(event) => (granted, event),
        None => {
            let (session, action) = suite.simplest_change().await?;
            let granted = suite
                .wire
                .result("mhs.subscribe", subscribing(&session, "state"))
                .await?;
            let mut events = listen(&session).await?;
            session.complete(&session.gentle(action).await?).await?;
            let event = next(&mut events, Duration::from_millis(DEADLINE_MS)).await?;
            (
                granted,
                event.ok_or(NotPassed::Fail("a change sent no event".into()))?,
            )
        }
    };
    super::declared::fits("event", &event, "an event")?;
    ensure!(
        event["subscription_id"] == granted["subscription_id"],
        "an event names another subscription"
    );
    Ok(String::new())
}

pub async fn limit(suite: &Suite<'_>) -> Outcome {
    let most = suite.hello["limits"]["max_subscriptions"]
        .as_u64()
        .unwrap_or(0);
    ensure!(
        (1..=4096).contains(&most),
        "hello advertises no `max_subscriptions` from 1 to 4,096"
    );
    let session = suite.open_session(&suite.devices[0]).await?;
    for _ in 0..most {
        suite
            .wire
            .result("mhs.subscribe", subscribing(&session, "log"))
            .await?;
    }
    suite
        .wire
        .error(
            "mhs.subscribe",
            subscribing(&session, "log"),
            "MHS.LIMIT.SUBSCRIPTION_LIMIT",
        )
        .await?;
    Ok(format!("the limit is {most}"))
}

/// The first sequence number, and all that arrives after a flood that nobody was reading.
///
/// Refusals come first: they are quick, and wear no instrument. Not every endpoint tells of them.
async fn overflow(suite: &Suite<'_>) -> Step<(u64, Vec<Value>)> {
    let (session, action) = suite.simplest_change().await?;
    let field = action
        .next_input()
        .as_object()
        .and_then(|it| it.keys().next().cloned());
    let refusal = |n: usize| -> CommandCall {
        session.order(action, json!({field.clone().unwrap_or_default(): [[n]]}))
    };
    for (stream, acts) in [("events", false), ("state", true)] {
        if acts && session.device.is_physical() {
            break;
        }
        let session = suite.open_session(session.device).await?;
        let granted = suite
            .wire
            .result("mhs.subscribe", subscribing(&session, stream))
            .await?;
        for n in 0..FLOOD {
            match acts {
                true => drop(session.complete(&session.gentle(action).await?).await?),
                false => drop(session.send(&refusal(n)).await?),
            }
        }
        let (mut events, mut arrived) = (listen(&session).await?, Vec::new());
        while let Some(event) = next(&mut events, DRAINED).await?
            && arrived.len() < 2 * FLOOD
        {
            arrived.push(event);
        }
        if !arrived.is_empty() {
            let is_whole = arrived.iter().filter(|it| it["stream"] == stream).count() >= FLOOD;
            return match is_whole {
                true => Err(NotPassed::Blocked(format!(
                    "{FLOOD} unread events did not fill its queue"
                ))),
                false => Ok((counter(&granted["seq_start"]).unwrap_or(1), arrived)),
            };
        }
    }
    Err(blocked("the suite found no way to make events pile up"))
}

pub async fn backpressure(suite: &Suite<'_>) -> Outcome {
    let (_, arrived) = suite.overflow.get_or_try_init(|| overflow(suite)).await?;
    let tells = |it: &Value| {
        it["type"] == "backpressure"
            || it["mhs_code"] == BACKPRESSURE
            || it["payload"]["mhs_code"] == BACKPRESSURE
    };
    ensure!(
        arrived.iter().any(tells),
        "{} of {FLOOD} events arrived, and none told of backpressure",
        arrived.len()
    );
    Ok(format!("{} of {FLOOD} events were kept", arrived.len()))
}

pub async fn gaps(suite: &Suite<'_>) -> Outcome {
    let (first, arrived) = suite.overflow.get_or_try_init(|| overflow(suite)).await?;
    let (mut due, mut missed) = (*first, 0);
    for event in arrived {
        if let (true, Some(from), Some(to)) = (
            event["type"] == "gap",
            counter(&event["from"]),
            counter(&event["to"]),
        ) {
            ensure!(
                from == due && to >= from,
                "a gap from {from} to {to} came where {due} was due"
            );
            (due, missed) = (to + 1, missed + to + 1 - from);
            due += u64::from(counter(&event["seq"]) == Some(due));
        } else {
            ensure!(
                counter(&event["seq"]) == Some(due),
                "event {} came where {due} was due, with no gap",
                event["seq"]
            );
            due += 1;
        }
    }
    ensure!(
        missed > 0,
        "{} of {FLOOD} events arrived, and no gap",
        arrived.len()
    );
    Ok(format!("gaps stood for {missed} events"))
}
