//! Simulations: snapshots and determinism.

use fabric_schemas::Digest;
use serde_json::{Value, json};

use crate::Suite;
use crate::acting::required;
use crate::subject::{Action, Device};
use crate::verdict::{Outcome, ensure, no_subject};
use crate::wire::{code, same, summary};

const RESET: &str = "cap.world.reset.v1";
const STEP: &str = "cap.world.step.v1";
const SEED: u64 = 42;

/// What changes a simulation, and with which inputs.
fn script(device: &Device) -> Option<(&Action, Vec<Value>)> {
    if let Some(step) = device.action(STEP) {
        return Some((
            step,
            [1, 7, 2, 20].map(|ticks| json!({"ticks": ticks})).into(),
        ));
    }
    let action = device.effects().find(|it| it.inputs.gentle.len() > 1)?;
    Some((
        action,
        action
            .inputs
            .gentle
            .iter()
            .cycle()
            .take(4)
            .cloned()
            .collect(),
    ))
}

pub async fn snapshots(suite: &Suite<'_>) -> Outcome {
    let can_restore =
        |it| script(it).filter(|_| it.manifest["fidelity"]["snapshot_restore"] == true);
    let (device, (action, inputs)) = suite.any("no device takes snapshots", can_restore)?;
    let session = suite.open_session(device).await?;
    session
        .complete(&session.permitted(action, inputs[0].clone()).await?)
        .await?;
    let (then, snapshot) = (
        session.read(&action.resource).await?,
        session.result("mhs.snapshot", json!({})).await?,
    );
    session
        .complete(&session.permitted(action, inputs[1].clone()).await?)
        .await?;

    let mut altered = snapshot.clone();
    altered["state_hash"] = json!(Digest::of_bytes(b"another state"));
    let before = session.revision().await?;
    let answer = session
        .send(&session.calling("mhs.restore", json!({"snapshot": altered})))
        .await?;
    ensure!(
        code(&answer).starts_with("MHS.CONFLICT.") && session.revision().await? == before,
        "an altered snapshot got {}",
        summary(&answer)
    );
    session
        .complete(&session.calling("mhs.restore", json!({"snapshot": snapshot})))
        .await?;
    ensure!(
        same(
            &session.read(&action.resource).await?["state"],
            &then["state"]
        ),
        "the restored state is another"
    );
    Ok(device.id.clone())
}

/// Each pass has a session of its own (FID-018).
pub async fn determinism(suite: &Suite<'_>) -> Outcome {
    if suite.devices.iter().all(Device::is_physical) {
        return Err(no_subject("hardware is not replayed"));
    }
    let claims = |it| {
        script(it).filter(|_| {
            matches!(
                it.manifest["fidelity"]["determinism"]["kind"].as_str(),
                Some("exact" | "seeded")
            )
        })
    };
    let mut transcripts = Vec::new();
    for (device, (action, inputs)) in suite
        .each("no device claims to be deterministic", claims)
        .map_err(required)?
    {
        let mut passes = [Vec::new(), Vec::new()];
        for hashes in &mut passes {
            let session = suite.open_session(device).await?;
            session.put_back(action);
            if let Some(reset) = device.action(RESET) {
                let receipt = session
                    .complete(&session.permitted(reset, json!({"seed": SEED})).await?)
                    .await?;
                ensure!(
                    receipt["seed"] == SEED,
                    "{}: a reset's receipt lacks its seed",
                    device.id
                );
            }
            for input in &inputs {
                let receipt = session
                    .complete(&session.permitted(action, input.clone()).await?)
                    .await?;
                hashes.push(receipt["state_hash_after"].clone());
            }
        }
        let divergence =
            (0..inputs.len()).find(|n| passes[0][*n] != passes[1][*n] || passes[0][*n].is_null());
        ensure!(
            divergence.is_none(),
            "MHS.FIDELITY.REPLAY_DIVERGENCE: {} differs at command {}",
            device.id,
            divergence.unwrap_or(0) + 1
        );
        transcripts
            .push(json!({"device_id": device.id, "inputs": inputs, "state_hashes": passes[0]}));
    }
    let (count, digest) = (transcripts.len(), Digest::of_json(&transcripts));
    Ok(format!(
        "seed {SEED}; {count} devices each gave the same 4 states twice; transcript {digest}, whose receipts are in the endpoint's record"
    ))
}
