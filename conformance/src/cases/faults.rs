//! Faults between an endpoint and its instrument: by a simulator's test hook, or on the cable.

use fabric_drivers::cable::{Cable, Damage};
use fabric_drivers::faults::FAULT_INJECT;
use serde_json::{Value, json};

use super::stops::{can_undo, resetting, try_to_stop};
use crate::Suite;
use crate::acting::{Order, Visit, required};
use crate::inputs::properties;
use crate::subject::Action;
use crate::verdict::{Outcome, Step, Stop, blocked, ensure};
use crate::wire::{Answer, code, same, status, tell, text};

const NO_CABLE: &str = "no cable can be laid to an instrument that has no address, or speaks TLS";
const ONCE: [Damage; 3] = [Damage::LostRequest, Damage::LostReply, Damage::GarbledReply];
/// Damage is tried at each of a command's first requests.
const MAX_REQUESTS: u32 = 8;

fn cable<'a>(suite: &'a Suite) -> Step<&'a Cable> {
    suite.cable().ok_or_else(|| blocked(NO_CABLE))
}

/// Waits until the instrument reads again. Labfabric then wants an unknown outcome settled;
/// other endpoints have no such method, and their refusal is of no matter.
async fn recover(visit: &Visit<'_>, action: &Action, order: Option<&Order>) -> Step<Value> {
    let reads = async || visit.try_to_read(&action.resource).await;
    let mut reading = visit
        .wire
        .eventually("the instrument did not read again", reads)
        .await?;
    if let Some(order) = order {
        let which = json!({"device_id": visit.device.id, "command_id": order.params["command_id"]});
        let settled = visit
            .wire
            .ask("x-fabric.commands.reconcile", which.clone())
            .await?;
        if status(&settled) == "unknown" && !visit.device.is_physical() {
            let mut ruling = which;
            (ruling["applied"], ruling["reason"]) =
                (true.into(), "a conformance test on a simulator".into());
            let operator = visit.options.approver.unwrap_or(&visit.wire.client);
            operator
                .call("x-fabric.commands.resolve", ruling)
                .await
                .ok();
        }
    }
    Ok(reading["state"].take())
}

async fn send_damaged(
    visit: &Visit<'_>,
    cable: &Cable,
    order: &Order,
    damage: Damage,
    after: u32,
) -> Step<(Answer, bool)> {
    cable.damage(damage, after);
    let answer = visit
        .follow(visit.wire.ask(order.method, order.params.clone()).await?)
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
    let visit = suite.visit(device).await?;
    let switch = |on: bool| visit.order(hook, json!({"fault": "lost_receipt", "enabled": on}));
    visit.put_back(action);
    visit.afterwards(switch(false));
    let order = visit.gentle(action).await?;
    visit.complete(&switch(true)).await?;
    let answer = visit.follow(visit.send(&order).await?).await?;
    recover(&visit, action, Some(&order)).await?;
    ensure!(
        is_unknown(&answer),
        "with its reply lost, {} got {}",
        action.capability,
        tell(&answer)
    );
    Ok(format!(
        "{} on {}, by its test hook",
        action.capability, device.id
    ))
}

async fn lost_on_the_cable(suite: &Suite<'_>) -> Outcome {
    let (visit, action) = suite.changer().await?;
    let cable = suite
        .cable()
        .ok_or_else(|| Stop::Blocked(format!("no device that may be used binds {FAULT_INJECT}")))?;
    for after in 0..MAX_REQUESTS {
        let order = visit.gentle(action).await?;
        let (answer, has_struck) =
            send_damaged(&visit, cable, &order, Damage::Silence, after).await?;
        recover(&visit, action, Some(&order)).await?;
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
    let (cable, visit) = (cable(suite)?, suite.visit(&suite.devices[0]).await?);
    let mut count = 0;
    for resource in visit.device.resources() {
        let reads = async || {
            visit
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
    let (cable, (visit, action)) = (cable(suite)?, suite.changer().await?);
    let mut outcomes = std::collections::BTreeMap::<String, u32>::new();
    for damage in ONCE {
        for after in 0..MAX_REQUESTS {
            visit.complete(&visit.gentle(action).await?).await?;
            let (before, order) = (
                recover(&visit, action, None).await?,
                visit.gentle(action).await?,
            );
            let (answer, has_struck) = send_damaged(&visit, cable, &order, damage, after).await?;
            let state = recover(&visit, action, Some(&order)).await?;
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
                tell(&answer)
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
    let visit = suite.visit(device).await?;
    cable.damage(Damage::Silence, 0);
    let answer = try_to_stop(&visit).await?;
    if !cable.mend() {
        return Err(blocked("the stop sent nothing over the cable"));
    }
    ensure!(
        code(&answer) == "MHS.SAFETY.SAFE_STATE_UNREACHED",
        "with a silent instrument, the stop got {}",
        tell(&answer)
    );
    recover(&visit, action, None).await?;
    ensure!(
        visit.safety().await?["estop"]["engaged"] == true,
        "the failed stop left no latch"
    );
    // A repeat of the stop may still be waiting for the silent instrument, and holds up a reset.
    let confirmed =
        async || Ok((visit.safety().await?["estop"]["confirmed"] == true).then_some(()));
    let otherwise = "the stop was not repeated and confirmed";
    visit.wire.eventually(otherwise, confirmed).await?;
    visit.complete(&resetting(&visit)).await?;
    Ok(String::new())
}
