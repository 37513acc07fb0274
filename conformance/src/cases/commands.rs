//! Commands: receipts, idempotency, revisions and cancelling.

use fabric_schemas::Digest;
use serde_json::{Value, json};

use super::declared::fits;
use crate::Suite;
use crate::acting::TestSession;
use crate::inputs::properties;
use crate::subject::Action;
use crate::verdict::{NotPassed, Outcome, Step, ensure};
use crate::wire::{code, counter, detail, same, status, summary};

pub async fn receipt(suite: &Suite<'_>) -> Outcome {
    let (session, action) = suite.simplest_change().await?;
    let input = action.next_input();
    let order = session.permitted(action, input.clone()).await?;
    let receipt = session.complete(&order).await?;
    fits("receipt", &receipt, "the receipt")?;
    let digest = Digest::of_json(
        &json!({"capability_id": action.capability, "resource": action.resource, "input": input}),
    );
    ensure!(
        receipt["input_digest"] == json!(digest),
        "`input_digest` is not that of the input"
    );
    for name in ["command_id", "session_id", "device_id"] {
        ensure!(
            receipt[name] == order.params[name],
            "the receipt names another `{name}`"
        );
    }
    ensure!(
        receipt["mode"] == session.device.mode(),
        "the receipt names another mode"
    );
    ensure!(
        receipt["evidence"].is_object(),
        "the receipt has no place in a chain"
    );
    Ok(format!(
        "{} on {} with {input}",
        action.capability, session.device.id
    ))
}

pub async fn replay(suite: &Suite<'_>) -> Outcome {
    let (session, action) = suite.simplest_change().await?;
    let order = session.gentle(action).await?;
    let first = session.complete(&order).await?;
    // Change the state in between, so that a second actuation would be visible.
    session.complete(&session.gentle(action).await?).await?;
    let before = session.revision().await?;
    let again = session.complete(&order).await?;
    ensure!(session.revision().await? == before, "the repeat acted");
    ensure!(
        again["replayed"] == true && again["receipt_id"] == first["receipt_id"],
        "the repeat did not get the first receipt"
    );
    Ok(String::new())
}

pub async fn reuse(suite: &Suite<'_>) -> Outcome {
    let (session, action) = suite.simplest_change().await?;
    let order = session.gentle(action).await?;
    let first = session.complete(&order).await?;
    let other = session
        .gentle(action)
        .await?
        .with("command_id", first["command_id"].clone());
    let (before, answer) = (session.revision().await?, session.send(&other).await?);
    ensure!(
        code(&answer) == "MHS.CONFLICT.COMMAND_ID_REUSE",
        "it got {}",
        summary(&answer)
    );
    ensure!(
        session.revision().await? == before,
        "it was refused, and the revision moved"
    );
    ensure!(
        session.complete(&order).await?["receipt_id"] == first["receipt_id"],
        "the first receipt was replaced"
    );
    Ok(String::new())
}

/// A command that changes the state: the revision before it, and its receipt.
async fn change(session: &TestSession<'_>, action: &Action) -> Step<(Value, Value)> {
    let first = session.complete(&session.gentle(action).await?).await?;
    let before = session.revision().await?;
    let second = session.complete(&session.gentle(action).await?).await?;
    let hash = &second["state_hash_after"];
    match hash.is_string() && *hash == first["state_hash_after"] {
        true => Err(NotPassed::Blocked(format!(
            "{} changes nothing that can be read",
            action.capability
        ))),
        false => Ok((before, second)),
    }
}

pub async fn stale_revision(suite: &Suite<'_>) -> Outcome {
    let (session, action) = suite.simplest_change().await?;
    let (stale, _) = change(&session, action).await?;
    let (order, current) = (session.gentle(action).await?, session.revision().await?);
    let answer = session
        .refused(
            &order.clone().with("expected_revision", stale),
            "MHS.CONFLICT.REVISION",
        )
        .await
        .map(Ok)?;
    ensure!(
        same(detail(&answer, "current_revision"), &current),
        "the refusal does not name the current revision"
    );
    session
        .complete(&order.with("expected_revision", current))
        .await?;
    Ok(String::new())
}

pub async fn revisions(suite: &Suite<'_>) -> Outcome {
    let (session, action) = suite.simplest_change().await?;
    let (before, receipt) = change(&session, action).await?;
    let before = counter(&before);
    let (from, to) = (
        counter(&receipt["state_revision_before"]),
        counter(&receipt["state_revision_after"]),
    );
    ensure!(
        from.is_some() && from == before && to == from.map(|it| it + 1),
        "a change at {before:?} went from {from:?} to {to:?}"
    );
    ensure!(
        counter(&session.revision().await?) == to,
        "a read shows another revision than the receipt"
    );
    ensure!(
        receipt["state_hash_after"].is_string(),
        "the receipt has no `state_hash_after`"
    );
    Ok(String::new())
}

pub async fn invalid_input(suite: &Suite<'_>) -> Outcome {
    let (session, action) = suite.simplest_change().await?;
    let mut input = action.next_input();
    for value in input
        .as_object_mut()
        .into_iter()
        .flat_map(|it| it.values_mut())
    {
        *value = if value.is_array() {
            json!("no list")
        } else {
            json!([[]])
        };
    }
    session
        .refused(
            &session.order(action, input),
            "MHS.CAPABILITY.INPUT_INVALID",
        )
        .await?;
    Ok(String::new())
}

pub async fn unwritable(suite: &Suite<'_>) -> Outcome {
    let mut count = 0;
    for (device, action) in suite.each("no device has a writable field", |it| {
        it.actions.iter().find(|it| it.is_write())
    })? {
        let session = suite.open_session(device).await?;
        let (before, state) = (
            session.revision().await?,
            session.read(&action.resource).await?["state"].take(),
        );
        let resources = device
            .resources()
            .iter()
            .filter(|it| it["resource_id"] == action.resource);
        let fixed = resources
            .flat_map(|it| properties(&it["state_schema"]))
            .filter(|(_, it)| it["readOnly"] == true);
        let fixed =
            fixed.map(|(name, _)| (json!({name: state[name]}), "MHS.RESOURCE.NOT_WRITABLE"));
        for (patch, wanted) in
            fixed.chain([(json!({"no_such_field": 0}), "MHS.RESOURCE.FIELD_UNKNOWN")])
        {
            let answer = session.send(&session.order(action, patch.clone())).await?;
            ensure!(
                code(&answer) == wanted,
                "{patch} on {} should get {wanted}, and got {}",
                device.id,
                summary(&answer)
            );
            count += 1;
        }
        ensure!(
            session.revision().await? == before,
            "{} refused, and its revision moved",
            device.id
        );
    }
    Ok(format!("{count} writes were refused"))
}

pub async fn cancel(suite: &Suite<'_>) -> Outcome {
    let (device, action) = suite.slow_work()?;
    let session = suite.open_session(device).await?;
    let running = session.start(action).await?;
    let which = json!({"session_id": session.id, "operation_id": running["operation_id"]});
    let followed = suite.wire.ask("mhs.operations.get", which.clone()).await?;
    ensure!(
        status(&followed) == "running",
        "following it got {}",
        summary(&followed)
    );
    let ended = session
        .follow(suite.wire.ask("mhs.operations.cancel", which).await?)
        .await?;
    ensure!(
        status(&ended) == "cancelled",
        "cancelling it got {}",
        summary(&ended)
    );
    let achieved = ended.unwrap_or_default()["cancellation"]["safe_state_achieved"].take();
    ensure!(
        achieved.is_boolean(),
        "the receipt does not say whether the safe state was reached"
    );
    Ok(format!(
        "{} on {}; safe state reached: {achieved}",
        action.capability, device.id
    ))
}
