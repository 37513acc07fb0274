//! Faults between an endpoint and its instrument: by a simulator's test hook, or on the cable.

use fabric_drivers::cable::{Cable, Damage};
use fabric_drivers::faults::FAULT_INJECT;
use serde_json::{Value, json};

use super::stops::{can_undo, resetting, try_to_stop};
use crate::Suite;
use crate::acting::{CommandCall, TestSession, required};
use crate::inputs::properties;
use crate::subject::Action;
use crate::verdict::{NotPassed, Outcome, Step, blocked, ensure};
use crate::wire::{Answer, code, same, status, summary, text};

const NO_CABLE: &str = "no cable can be laid to an instrument that has no address, or speaks TLS";
const ONCE: [Damage; 3] = [Damage::LostRequest, Damage::LostReply, Damage::GarbledReply];
/// Damage is tried at each of a command's first requests.
const MAX_REQUESTS: u32 = 8;

fn cable<'a>(suite: &'a Suite) -> Step<&'a Cable> {
    suite.cable().ok_or_else(|| blocked(NO_CABLE))
}

/// Waits until the instrument can be read again, and then resolves the unknown outcome, as
/// Labfabric requires. Other endpoints have no such method, and their refusal is ignored.
async fn recover(
    session: &TestSession<'_>,
    action: &Action,
    order: Option<&CommandCall>,
) -> Step<Value> {
    let reads = async || session.try_to_read(&action.resource).await;
    let mut reading = session
        .wire
        .eventually("the instrument did not read again", reads)
        .await?;
    if let Some(order) = order {
        let which =
            json!({"device_id": session.device.id, "command_id": order.params["command_id"]});
        let settled = session
            .wire
            .ask("x-fabric.commands.reconcile", which.clone())
            .await?;
        if status(&settled) == "unknown" && !session.device.is_physical() {
            let mut ruling = which;
            (ruling["applied"], ruling["reason"]) =
                (true.into(), "a conformance test on a simulator".into());
            let operator = session.options.approver.unwrap_or(&session.wire.client);
            operator
                .call("x-fabric.commands.resolve", ruling)
                .await
                .ok();
        }
    }
    Ok(reading["state"].take())
}

async fn send_damaged(
    session: &TestSession<'_>,
    cable: &Cable,
    order: &CommandCall,
    damage: Damage,
    after: u32,
) -> Step<(Answer, bool)> {
    cable.damage(damage, after);
    let answer = session
        .follow(session.wire.ask(order.method, order.params.clone()).await?)
        .await?;
    Ok((answer, cable.mend()))
}

fn is_unknown(answer: &Answer) -> bool {
    matches!(code(answer), "MHS.OUTCOME.UNKNOWN" | "MHS.OUTCOME.TIMEOUT")
        && status(answer) != "rejected"
}

pub async fn lost_reply(suite: &Suite<'_>) -> Outcome {
    let hooked = suite.any("", |device| {
        let action = device.effects().min_by_key(|it| it.is_write())?;
        Some((device.action(FAULT_INJECT)?, action))
    });
    let Ok((device, (hook, action))) = hooked else {
        return lost_on_the_cable(suite).await;
    };
    let session = suite.open_session(device).await?;
    let switch = |on: bool| session.order(hook, json!({"fault": "lost_receipt", "enabled": on}));
    session.put_back(action);
    session.afterwards(switch(false));
    let order = session.gentle(action).await?;
    session.complete(&switch(true)).await?;
    let answer = session.follow(session.send(&order).await?).await?;
    recover(&session, action, Some(&order)).await?;
    ensure!(
        is_unknown(&answer),
        "with its reply lost, {} got {}",
        action.capability,
        summary(&answer)
    );
    Ok(format!(
        "{} on {}, by its test hook",
        action.capability, device.id
    ))
}

async fn lost_on_the_cable(suite: &Suite<'_>) -> Outcome {
    let (session, action) = suite.simplest_change().await?;
    let cable = suite.cable().ok_or_else(|| {
        NotPassed::Blocked(format!("no device that may be used binds {FAULT_INJECT}"))
    })?;
    // A device that takes many requests to read before a command takes as many to confirm it, so
    // longer strides do not step over the confirmation.
    let later = (MAX_REQUESTS..8 * MAX_REQUESTS).step_by(4);
    for after in (0..MAX_REQUESTS).chain(later) {
        let order = session.gentle(action).await?;
        let (answer, has_struck) =
            send_damaged(&session, cable, &order, Damage::Silence, after).await?;
        recover(&session, action, Some(&order)).await?;
        if is_unknown(&answer) {
            return Ok(format!("the instrument fell silent after {after} requests"));
        }
        ensure!(
            after > 0 || !has_struck || status(&answer) != "completed",
            "it completed with no word from the instrument"
        );
    }
    Err(blocked(
        "silence never fell between a command and its confirmation",
    ))
}

pub async fn damaged_reads(suite: &Suite<'_>) -> Outcome {
    let (cable, session) = (cable(suite)?, suite.open_session(&suite.devices[0]).await?);
    let mut count = 0;
    for resource in session.device.resources() {
        let reads = async || {
            session
                .try_to_read(crate::wire::text(&resource["resource_id"]))
                .await
        };
        let truth = suite
            .wire
            .eventually("the instrument did not read", reads)
            .await?;
        let is_steady = |name: &str| {
            !crate::wire::list(&resource["hash_exclusions"]).contains(&format!("/{name}").into())
        };
        for (damage, after) in ONCE
            .into_iter()
            .flat_map(|damage| [(damage, 0), (damage, 1)])
        {
            cable.damage(damage, after);
            let damaged = reads().await?;
            count += u32::from(cable.mend());
            let mended = suite
                .wire
                .eventually("the instrument did not read again", reads)
                .await?;
            for reading in damaged.iter().chain([&mended]) {
                for (name, _) in
                    properties(&resource["state_schema"]).filter(|(name, _)| is_steady(name))
                {
                    let (value, true_value) = (&reading["state"][name], &truth["state"][name]);
                    let is_right =
                        value.is_null() || true_value.is_null() || same(value, true_value);
                    ensure!(
                        is_right,
                        "after {damage:?}, {name} of {} read {value} and not {true_value}",
                        text(&resource["resource_id"])
                    );
                }
            }
        }
    }
    match count {
        0 => Err(blocked("no read went over the cable")),
        _ => Ok(format!("{count} reads were damaged")),
    }
}

pub async fn damaged_commands(suite: &Suite<'_>) -> Outcome {
    let (cable, (session, action)) = (cable(suite)?, suite.simplest_change().await?);
    let mut outcomes = std::collections::BTreeMap::<String, u32>::new();
    for damage in ONCE {
        for after in 0..MAX_REQUESTS {
            session.complete(&session.gentle(action).await?).await?;
            let (before, order) = (
                recover(&session, action, None).await?,
                session.gentle(action).await?,
            );
            let (answer, has_struck) = send_damaged(&session, cable, &order, damage, after).await?;
            let state = recover(&session, action, Some(&order)).await?;
            let fields = Vec::from_iter(
                order.params["patch"]
                    .as_object()
                    .into_iter()
                    .flatten()
                    .map(|(name, _)| name),
            );
            let has_changed = fields.iter().any(|name| !same(&state[name], &before[name]));
            let is_true = match status(&answer) {
                "completed" => has_changed || fields.is_empty(),
                "rejected" | "failed" => !has_changed,
                _ => is_unknown(&answer),
            };
            ensure!(
                is_true,
                "with {damage:?} at request {after} it got {}, and the state went from {before} to {state}",
                summary(&answer)
            );
            if !has_struck {
                break;
            }
            *outcomes.entry(status(&answer).to_owned()).or_default() += 1;
        }
    }
    let told = Vec::from_iter(
        outcomes
            .iter()
            .map(|(status, count)| format!("{count} {status}")),
    );
    match told.is_empty() {
        true => Err(blocked("no command went over the cable")),
        false => Ok(format!(
            "{} under damage: {}",
            action.capability,
            told.join(", ")
        )),
    }
}

pub async fn unconfirmed_stop(suite: &Suite<'_>) -> Outcome {
    let cable = cable(suite)?;
    let (device, action) = suite
        .any("it has no effect to stop", |it| {
            can_undo(it).and(it.effects().next())
        })
        .map_err(required)?;
    let session = suite.open_session(device).await?;
    cable.damage(Damage::Silence, 0);
    let answer = try_to_stop(&session).await?;
    if !cable.mend() {
        return Err(blocked("the stop sent nothing over the cable"));
    }
    ensure!(
        code(&answer) == "MHS.SAFETY.SAFE_STATE_UNREACHED",
        "with a silent instrument, the stop got {}",
        summary(&answer)
    );
    recover(&session, action, None).await?;
    ensure!(
        session.safety().await?["estop"]["engaged"] == true,
        "the failed stop left no latch"
    );
    // A repeat of the stop may still be waiting for the silent instrument, and holds up a reset.
    let confirmed =
        async || Ok((session.safety().await?["estop"]["confirmed"] == true).then_some(()));
    let otherwise = "the stop was not repeated and confirmed";
    session.wire.eventually(otherwise, confirmed).await?;
    session.complete(&resetting(&session)).await?;
    Ok(String::new())
}
