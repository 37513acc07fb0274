//! Limits, permits, interlocks and replay devices.

use serde_json::{Value, json};

use crate::Suite;
use crate::acting::TestSession;
use crate::subject::{Action, Device};
use crate::verdict::{NotPassed, Outcome, Step, blocked, ensure, no_subject};
use crate::wire::{code, detail, list, status, summary, text};

const NO_PERMIT: &str = "MHS.SAFETY.PERMIT_INVALID";
/// A simulated interlock's test hook.
const SET_DOOR: &str = "x-cap.mhs-test.set_door.v1";

pub async fn limits(suite: &Suite<'_>) -> Outcome {
    let is_limited = |device: &Device| {
        device
            .actions
            .iter()
            .any(|it| !it.inputs.beyond.is_empty())
            .then_some(())
    };
    let mut count = 0;
    for (device, ()) in suite.each("no input has a limit", is_limited)? {
        let session = suite.open_session(device).await?;
        for action in &device.actions {
            for (path, probe) in &action.inputs.beyond {
                let place = format!("{path} of {} on {}", action.capability, device.id);
                let probe = probe.clone().ok_or_else(|| {
                    NotPassed::Blocked(format!("no input reaches {place}; see --fixtures"))
                })?;
                let answer = session
                    .refused(
                        &session.order(action, probe),
                        "MHS.SAFETY.ENVELOPE_VIOLATION",
                    )
                    .await
                    .map(Ok)?;
                let is_named = ["bound", "value"]
                    .iter()
                    .all(|name| !detail(&answer, name).is_null());
                ensure!(
                    is_named && detail(&answer, "path") == path,
                    "the refusal does not name {place}, its bound and the value"
                );
                count += 1;
            }
        }
    }
    Ok(format!("{count} inputs past a limit were refused"))
}

async fn gated<'a>(suite: &'a Suite<'_>) -> Step<(TestSession<'a>, &'a Action)> {
    let (device, action) = suite.any("no capability needs a permit", |it| {
        it.actions.iter().find(|it| it.is_gated)
    })?;
    if action.inputs.gentle.len() < 2 {
        return Err(NotPassed::Blocked(format!(
            "{} needs two inputs; see --fixtures",
            action.capability
        )));
    }
    Ok((suite.open_session(device).await?, action))
}

pub async fn no_permit(suite: &Suite<'_>) -> Outcome {
    let (session, action) = gated(suite).await?;
    let order = session.order(action, action.next_input());
    session.refused(&order, NO_PERMIT).await?;
    session
        .refused(&order.with("permit_id", "permit_made_up"), NO_PERMIT)
        .await?;
    Ok(format!("{} on {}", action.capability, session.device.id))
}

pub async fn permit(suite: &Suite<'_>) -> Outcome {
    let (session, action) = gated(suite).await?;
    let input = action.next_input();
    let order = session.permitted(action, input.clone()).await?;
    let with_it = |input| {
        session
            .order(action, input)
            .with("permit_id", order.params["permit_id"].clone())
    };
    session
        .refused(&with_it(action.next_input()), NO_PERMIT)
        .await?;
    session.complete(&order).await?;
    session.refused(&with_it(input), NO_PERMIT).await?;
    Ok(String::new())
}

/// An interlock, and an effect that it gates.
pub async fn guarded<'a>(suite: &'a Suite<'_>) -> Step<(TestSession<'a>, &'a Value, &'a Action)> {
    let pair = |device: &'a Device| {
        let mut interlocks = list(&device.manifest["safety"]["interlocks"]).iter();
        interlocks.find_map(|it| {
            Some((
                it,
                device
                    .actions
                    .iter()
                    .find(|action| action.is_effect && action.matches(&it["required_for"]))?,
            ))
        })
    };
    let hooked = suite.any("", |device| device.action(SET_DOOR).and(pair(device)));
    let (device, (interlock, action)) =
        hooked.or_else(|_| suite.any("no interlock gates a capability", pair))?;
    Ok((suite.open_session(device).await?, interlock, action))
}

/// Brings an interlock to a state: by its test hook, or by a person's hand.
pub async fn work(
    suite: &Suite<'_>,
    session: &TestSession<'_>,
    interlock: &Value,
    state: &str,
) -> Step {
    let (id, device) = (text(&interlock["id"]), &session.device.id);
    let shows = async || {
        let status = session.safety().await?;
        let mut states = list(&status["interlocks"]).iter();
        Ok(states
            .any(|it| it["id"] == id && it["state"] == state)
            .then_some(()))
    };
    if shows().await?.is_some() {
        return Ok(());
    }
    match (session.device.action(SET_DOOR), suite.options.attendant) {
        (Some(hook), _) => {
            session.afterwards(session.order(hook, json!({"state": "closed"})));
            session
                .complete(&session.order(hook, json!({"state": state})))
                .await?;
        }
        (None, Some(ask)) => ask(&format!(
            "Within 20 s, make the interlock {id} of {device} read `{state}`."
        )),
        (None, None) => {
            return Err(NotPassed::Blocked(format!(
                "only a person can work {id} of {device}; see --attended"
            )));
        }
    }
    let shown = session.wire.eventually("", shows).await;
    shown
        .map_err(|_| NotPassed::Blocked(format!("{id} of {device} did not come to read `{state}`")))
}

async fn blocks(suite: &Suite<'_>, state: &str) -> Outcome {
    let (session, interlock, action) = guarded(suite).await?;
    if action.inputs.gentle.is_empty() {
        return Err(NotPassed::Blocked(format!(
            "{} needs an input; see --fixtures",
            action.capability
        )));
    }
    work(suite, &session, interlock, "closed").await?;
    let order = session.gentle(action).await?;
    work(suite, &session, interlock, state).await?;
    let answer = session.send(&order).await?;
    let is_blocked = status(&answer) == "rejected" && code(&answer) == "MHS.SAFETY.INTERLOCK_OPEN";
    ensure!(
        is_blocked,
        "with the interlock {state}, {} got {}",
        action.capability,
        summary(&answer)
    );
    let receipt = answer.unwrap_or_default();
    ensure!(
        receipt["state_revision_before"] == receipt["state_revision_after"],
        "it was refused, and the revision moved"
    );
    work(suite, &session, interlock, "closed").await?;
    Ok(format!(
        "{} of {}",
        text(&interlock["id"]),
        session.device.id
    ))
}

pub async fn open_interlock(suite: &Suite<'_>) -> Outcome {
    blocks(suite, "open").await
}

pub async fn unknown_interlock(suite: &Suite<'_>) -> Outcome {
    blocks(suite, "unknown").await
}

pub async fn replay_device(suite: &Suite<'_>) -> Outcome {
    let device = suite
        .devices
        .iter()
        .find(|device| device.mode() == "replay");
    let device = device.ok_or_else(|| no_subject("no device is a replay"))?;
    let action = device
        .effects()
        .next()
        .ok_or_else(|| blocked("the replay binds no effect"))?;
    let session = suite.open_session(device).await?;
    session
        .refused(
            &session.order(action, action.next_input()),
            "MHS.MODE.READ_ONLY",
        )
        .await?;
    Ok(device.id.clone())
}
