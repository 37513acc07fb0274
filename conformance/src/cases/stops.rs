//! The emergency stop, its latch and its reset. Every stop names one device.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::envelope::{guarded, work};
use crate::Suite;
use crate::acting::{Order, Visit, required};
use crate::subject::Device;
use crate::verdict::{Outcome, Step, Stop, ensure};
use crate::wire::{Answer, detail, status, tell, text};

const ENGAGED: &str = "MHS.SAFETY.ESTOP_ENGAGED";
const REFUSED: &str = "MHS.SAFETY.RESET_REFUSED";
const NO_STOP: &str = "no device has a stop that software can make and undo";
/// How long a device is watched for work that resumes.
const WATCH: Duration = Duration::from_millis(500);

/// A stop that is only a button is a person's to test (CON-032).
pub fn can_undo(device: &Device) -> Option<()> {
    (device.estop()["kind"] != "hardware" && device.estop()["terminal"].is_null()).then_some(())
}

pub fn resetting(visit: &Visit) -> Order {
    visit.calling("mhs.safety.reset", json!({}))
}

pub async fn try_to_stop(visit: &Visit<'_>) -> Step<Answer> {
    if let Some(reenable) = visit.device.action(text(&visit.device.estop()["reenable"])) {
        visit.afterwards(visit.order(reenable, reenable.next_input()));
    }
    visit.afterwards(resetting(visit));
    let params = visit.about(json!({"reason": "a conformance test"}));
    visit.wire.own_stops.stop(visit.wire, params).await
}

async fn stop(visit: &Visit<'_>) -> Step {
    let (id, answer) = (&visit.device.id, try_to_stop(visit).await?);
    ensure!(
        status(&answer) == "completed",
        "stopping {id} got {}",
        tell(&answer)
    );
    ensure!(
        visit.safety().await?["estop"]["engaged"] == true,
        "{id} was stopped, and is not latched"
    );
    Ok(())
}

pub async fn latch(suite: &Suite<'_>) -> Outcome {
    let (devices, mut slowest) = (suite.each(NO_STOP, can_undo).map_err(required)?, 0);
    for (device, ()) in &devices {
        let (visit, began) = (suite.visit(device).await?, Instant::now());
        stop(&visit).await?;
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
            visit
                .refused(&visit.order(action, action.next_input()), ENGAGED)
                .await?;
        }
        visit.complete(&resetting(&visit)).await?;
        ensure!(
            visit.safety().await?["estop"]["engaged"] == false,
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
    let (visit, interlock, _) = guarded(suite).await?;
    if interlock["reset_exempt"] == true || can_undo(visit.device).is_none() {
        return Err(Stop::NoSubject(format!(
            "the interlock of {} holds up no reset",
            visit.device.id
        )));
    }
    stop(&visit).await?;
    work(suite, &visit, interlock, "open").await?;
    visit.refused(&resetting(&visit), REFUSED).await?;
    ensure!(
        visit.safety().await?["estop"]["engaged"] == true,
        "the refused reset released the latch"
    );
    work(suite, &visit, interlock, "closed").await?;
    visit.complete(&resetting(&visit)).await?;
    Ok(String::new())
}

pub async fn nothing_resumes(suite: &Suite<'_>) -> Outcome {
    let (visit, action, running) = match suite.slow_work() {
        Ok((device, action)) if can_undo(device).is_some() => {
            let visit = suite.visit(device).await?;
            let running = visit.start(action).await?;
            (visit, action, Some(running))
        }
        _ => {
            let (device, action) = suite
                .any(NO_STOP, |it| can_undo(it).and(it.effects().next()))
                .map_err(required)?;
            (suite.visit(device).await?, action, None)
        }
    };
    stop(&visit).await?;
    if let Some(running) = running {
        let ended = visit.follow(Ok(running)).await?;
        ensure!(
            matches!(status(&ended), "cancelled" | "failed"),
            "the stopped work ended as {}",
            tell(&ended)
        );
    }
    // A reading may drift, but a switch must stay as the stop left it.
    let switches = async || -> Step<Value> {
        let mut state = visit.read(&action.resource).await?["state"].take();
        state
            .as_object_mut()
            .into_iter()
            .for_each(|it| it.retain(|_, value| value.is_boolean()));
        Ok(state)
    };
    let stopped = switches().await?;
    let reset = visit.complete(&resetting(&visit)).await?;
    ensure!(
        reset["output"]["resumed"] == false,
        "the reset does not say `resumed: false`"
    );
    let revision = visit.revision().await?;
    tokio::time::sleep(WATCH).await;
    ensure!(
        switches().await? == stopped && visit.revision().await? == revision,
        "the device changed after its reset"
    );
    Ok(format!("{} on {}", action.capability, visit.device.id))
}

pub async fn idle_reset(suite: &Suite<'_>) -> Outcome {
    let visit = suite
        .visit(suite.any(NO_STOP, can_undo).map_err(required)?.0)
        .await?;
    stop(&visit).await?;
    visit.complete(&resetting(&visit)).await?;
    let answer = Ok(visit.refused(&resetting(&visit), REFUSED).await?);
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
    let visit = suite.visit(device).await?;
    stop(&visit).await?;
    let answer = Ok(visit.refused(&resetting(&visit), REFUSED).await?);
    ensure!(
        detail(&answer, "reason") == "terminal_estop",
        "its reason is {}",
        detail(&answer, "reason")
    );
    ensure!(
        visit.safety().await?["estop"]["engaged"] == true,
        "the refused reset released the latch"
    );
    Ok(format!(
        "{} stays stopped until its endpoint restarts",
        device.id
    ))
}
