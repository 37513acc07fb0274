//! The emergency stop, its latch and its reset. Every stop names one device.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::envelope::{guarded, work};
use crate::Suite;
use crate::acting::{CommandCall, TestSession, required};
use crate::subject::Device;
use crate::verdict::{NotPassed, Outcome, Step, ensure};
use crate::wire::{Answer, detail, status, summary, text};

const ENGAGED: &str = "MHS.SAFETY.ESTOP_ENGAGED";
const REFUSED: &str = "MHS.SAFETY.RESET_REFUSED";
const NO_STOP: &str = "no device has a stop that software can make and undo";
/// How long a device is watched for work that resumes.
const WATCH: Duration = Duration::from_millis(500);

/// A stop that is only a physical button is left for a person to test (CON-032).
pub fn can_undo(device: &Device) -> Option<()> {
    (device.estop()["kind"] != "hardware" && device.estop()["terminal"].is_null()).then_some(())
}

pub fn resetting(session: &TestSession) -> CommandCall {
    session.calling("mhs.safety.reset", json!({}))
}

pub async fn try_to_stop(session: &TestSession<'_>) -> Step<Answer> {
    if let Some(reenable) = session
        .device
        .action(text(&session.device.estop()["reenable"]))
    {
        session.afterwards(session.order(reenable, reenable.next_input()));
    }
    session.afterwards(resetting(session));
    let params = session.about(json!({"reason": "a conformance test"}));
    session.wire.own_stops.stop(session.wire, params).await
}

async fn stop(session: &TestSession<'_>) -> Step {
    let (id, answer) = (&session.device.id, try_to_stop(session).await?);
    ensure!(
        status(&answer) == "completed",
        "stopping {id} got {}",
        summary(&answer)
    );
    ensure!(
        session.safety().await?["estop"]["engaged"] == true,
        "{id} was stopped, and is not latched"
    );
    Ok(())
}

pub async fn latch(suite: &Suite<'_>) -> Outcome {
    let (devices, mut slowest) = (suite.each(NO_STOP, can_undo).map_err(required)?, 0);
    for (device, ()) in &devices {
        let (session, began) = (suite.open_session(device).await?, Instant::now());
        stop(&session).await?;
        let (took, declared) = (
            began.elapsed().as_millis(),
            device.estop()["latency_ms"].as_u64(),
        );
        ensure!(
            took <= u128::from(declared.unwrap_or(0)) + 1000,
            "stopping {} took {took} ms",
            device.id
        );
        slowest = slowest.max(took);
        for action in device.effects() {
            session
                .refused(&session.order(action, action.next_input()), ENGAGED)
                .await?;
        }
        session.complete(&resetting(&session)).await?;
        ensure!(
            session.safety().await?["estop"]["engaged"] == false,
            "{} was reset, and is latched still",
            device.id
        );
    }
    Ok(format!(
        "{} devices; the slowest took {slowest} ms",
        devices.len()
    ))
}

pub async fn reset_with_open_interlock(suite: &Suite<'_>) -> Outcome {
    let (session, interlock, _) = guarded(suite).await?;
    if interlock["reset_exempt"] == true || can_undo(session.device).is_none() {
        return Err(NotPassed::NoSubject(format!(
            "the interlock of {} holds up no reset",
            session.device.id
        )));
    }
    stop(&session).await?;
    work(suite, &session, interlock, "open").await?;
    session.refused(&resetting(&session), REFUSED).await?;
    ensure!(
        session.safety().await?["estop"]["engaged"] == true,
        "the refused reset released the latch"
    );
    work(suite, &session, interlock, "closed").await?;
    session.complete(&resetting(&session)).await?;
    Ok(String::new())
}

pub async fn nothing_resumes(suite: &Suite<'_>) -> Outcome {
    let (session, action, running) = match suite.slow_work() {
        Ok((device, action)) if can_undo(device).is_some() => {
            let session = suite.open_session(device).await?;
            let running = session.start(action).await?;
            (session, action, Some(running))
        }
        _ => {
            let (device, action) = suite
                .any(NO_STOP, |it| can_undo(it).and(it.effects().next()))
                .map_err(required)?;
            (suite.open_session(device).await?, action, None)
        }
    };
    stop(&session).await?;
    if let Some(running) = running {
        let ended = session.follow(Ok(running)).await?;
        ensure!(
            matches!(status(&ended), "cancelled" | "failed"),
            "the stopped work ended as {}",
            summary(&ended)
        );
    }
    // A reading may drift, but a switch must stay as the stop left it.
    let switches = async || -> Step<Value> {
        let mut state = session.read(&action.resource).await?["state"].take();
        state
            .as_object_mut()
            .into_iter()
            .for_each(|it| it.retain(|_, value| value.is_boolean()));
        Ok(state)
    };
    let stopped = switches().await?;
    let reset = session.complete(&resetting(&session)).await?;
    ensure!(
        reset["output"]["resumed"] == false,
        "the reset does not say `resumed: false`"
    );
    let revision = session.revision().await?;
    tokio::time::sleep(WATCH).await;
    ensure!(
        switches().await? == stopped && session.revision().await? == revision,
        "the device changed after its reset"
    );
    Ok(format!("{} on {}", action.capability, session.device.id))
}

pub async fn idle_reset(suite: &Suite<'_>) -> Outcome {
    let session = suite
        .open_session(suite.any(NO_STOP, can_undo).map_err(required)?.0)
        .await?;
    stop(&session).await?;
    session.complete(&resetting(&session)).await?;
    let answer = Ok(session.refused(&resetting(&session), REFUSED).await?);
    ensure!(
        detail(&answer, "reason") == "not_latched",
        "its reason is {}",
        detail(&answer, "reason")
    );
    Ok(String::new())
}

pub async fn terminal(suite: &Suite<'_>) -> Outcome {
    let (device, _) = suite.any("no device has a terminal stop", |it| {
        it.estop()["terminal"].as_str()
    })?;
    let session = suite.open_session(device).await?;
    stop(&session).await?;
    let answer = Ok(session.refused(&resetting(&session), REFUSED).await?);
    ensure!(
        detail(&answer, "reason") == "terminal_estop",
        "its reason is {}",
        detail(&answer, "reason")
    );
    ensure!(
        session.safety().await?["estop"]["engaged"] == true,
        "the refused reset released the latch"
    );
    Ok(format!(
        "{} stays stopped until its endpoint restarts",
        device.id
    ))
}
