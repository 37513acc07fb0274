//! Sessions: what they grant, and how they end.

use serde_json::{Value, json};

use crate::Suite;
use crate::verdict::{NotPassed, Outcome, ensure};
use crate::wire::{code, list, status, summary, text};

const NOT_GRANTED: &str = "MHS.SESSION.CAPABILITY_NOT_GRANTED";
const SHORT_TTL_S: u64 = 4;

pub async fn mode(suite: &Suite<'_>) -> Outcome {
    let device = &suite.devices[0];
    let mut params = suite.session_params(device);
    params["mode"] = if device.mode() == "simulated" {
        "hardware"
    } else {
        "simulated"
    }
    .into();
    suite
        .wire
        .error("mhs.session.open", params, "MHS.SESSION.MODE_MISMATCH")
        .await?;
    Ok(String::new())
}

pub async fn nothing_granted(suite: &Suite<'_>) -> Outcome {
    let mut params = suite.session_params(&suite.devices[0]);
    params["capabilities"] = json!(["x-cap.mhs-test.no_such.v1"]);
    suite
        .wire
        .error("mhs.session.open", params, NOT_GRANTED)
        .await?;
    Ok(String::new())
}

pub async fn closing(suite: &Suite<'_>) -> Outcome {
    let session = suite.open_session(&suite.devices[0]).await?;
    let own = json!({"session_id": session.id});
    let renewed = suite
        .wire
        .result("mhs.session.heartbeat", own.clone())
        .await?;
    ensure!(
        renewed["expires_at"].is_string(),
        "a heartbeat gives no `expires_at`"
    );
    let closed = suite.wire.result("mhs.session.close", own.clone()).await?;
    ensure!(closed["summary"].is_object(), "closing gives no `summary`");
    let late = suite.wire.ask("mhs.session.heartbeat", own).await?;
    ensure!(
        code(&late).starts_with("MHS.SESSION."),
        "a closed session's heartbeat got {}",
        summary(&late)
    );
    Ok(String::new())
}

pub async fn least_privilege(suite: &Suite<'_>) -> Outcome {
    let (device, (action, other)) = suite.any("no device binds two capabilities", |device| {
        let action = device.effects().next()?;
        Some((
            action,
            device
                .actions
                .iter()
                .find(|it| it.capability != action.capability)?,
        ))
    })?;
    let mut params = suite.session_params(device);
    params["capabilities"] = json!([other.capability]);
    let opened = suite
        .wire
        .result("mhs.session.open", params.clone())
        .await?;
    suite
        .wire
        .result(
            "mhs.session.close",
            json!({"session_id": opened["session_id"]}),
        )
        .await?;
    let is_minimal = list(&opened["granted"])
        .iter()
        .all(|it| it["capability_id"] == other.capability);
    ensure!(
        is_minimal,
        "the session was granted more than {}",
        other.capability
    );

    let (witness, narrow) = (
        suite.open_session(device).await?,
        suite.open_session_with(device, params).await?,
    );
    let (before, order) = (
        witness.revision().await?,
        narrow.order(action, action.next_input()),
    );
    suite
        .wire
        .error(order.method, order.params, NOT_GRANTED)
        .await?;
    ensure!(
        witness.revision().await? == before,
        "it was refused, and the revision moved"
    );
    Ok(format!("{} on {}", action.capability, device.id))
}

pub async fn expiry(suite: &Suite<'_>) -> Outcome {
    let work = match suite.slow_work() {
        Err(NotPassed::NoSubject(_)) => None,
        found => Some(found?),
    };
    let device = work.map_or(&suite.devices[0], |(device, _)| device);
    let mut params = suite.session_params(device);
    params["ttl_s"] = SHORT_TTL_S.into();
    let (witness, brief) = (
        suite.open_session(device).await?,
        suite.open_session_with(device, params).await?,
    );
    let running = match work {
        Some((_, action)) => Some(brief.start(action).await?),
        None => None,
    };
    tokio::time::sleep(std::time::Duration::from_secs(SHORT_TTL_S + 1)).await;
    let own = json!({"session_id": brief.id});
    suite
        .wire
        .error("mhs.session.heartbeat", own, "MHS.SESSION.EXPIRED")
        .await?;
    let Some(running): Option<Value> = running else {
        return Ok("it has no long work to cancel".to_owned());
    };
    let capability = text(&running["capability_id"]).to_owned();
    let ended = witness.follow(Ok(running)).await?;
    ensure!(
        status(&ended) == "cancelled",
        "its work ended as {}",
        summary(&ended)
    );
    Ok(format!("{capability} was cancelled"))
}
