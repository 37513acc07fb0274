//! JSON-RPC itself, and which methods exist.

use serde_json::{Value, json};

use crate::Suite;
use crate::verdict::{Outcome, ensure};
use crate::wire::{self, code, expect_error, greeting, list, request};

const NOT_FOUND: &str = "MHS.PROTOCOL.METHOD_NOT_FOUND";
const INVALID: &str = "MHS.PROTOCOL.INVALID_REQUEST";

/// Each is called on a device that does not exist, so it can change nothing (CON-018).
async fn exist(suite: &Suite<'_>, methods: &str) -> Outcome {
    let session = suite.open_session(&suite.devices[0]).await?;
    for method in methods.split(' ').map(|name| format!("mhs.{name}")) {
        let mut params = session.about(json!({}));
        params["device_id"] = format!("{}-no-such-device", session.device.id).into();
        let answer = suite.wire.ask(&method, params).await?;
        ensure!(code(&answer) != NOT_FOUND, "there is no {method}");
        let is_generic = matches!(code(&answer), INVALID | "MHS.PROTOCOL.DEADLINE_INVALID");
        ensure!(
            !is_generic,
            "{method} got {}, which does not show that it exists",
            wire::summary(&answer)
        );
    }
    Ok(methods.replace(' ', ", "))
}

pub async fn observing_methods(suite: &Suite<'_>) -> Outcome {
    exist(suite, "hello devices.list devices.get schema.get resource.read subscribe unsubscribe safety.status").await
}

pub async fn acting_methods(suite: &Suite<'_>) -> Outcome {
    exist(
        suite,
        "command operations.get operations.cancel evidence.export session.close",
    )
    .await
}

/// An endpoint might apply a stop or a reset that it cannot place to everything, so neither is probed.
pub async fn governing_methods(suite: &Suite<'_>) -> Outcome {
    let is_gated = suite
        .devices
        .iter()
        .flat_map(|it| &it.actions)
        .any(|it| it.is_gated);
    match is_gated {
        true => exist(suite, "safety.permit").await,
        false => Ok("SAFE-040 calls the stop and the reset".to_owned()),
    }
}

pub async fn strict_json(suite: &Suite<'_>) -> Outcome {
    let good = request(1, "mhs.hello", json!({"x-n": 0})).to_string();
    for (what, body) in [
        ("a cut-off request", good[..good.len() - 1].to_owned()),
        ("trailing text", format!("{good}x")),
        ("NaN", good.replace(":0", ":NaN")),
        ("1e999", good.replace(":0", ":1e999")),
    ] {
        expect_error(
            what,
            wire::open(suite.wire.post(&body).await?)?,
            "MHS.PROTOCOL.PARSE_ERROR",
        )?;
    }
    Ok(String::new())
}

pub async fn envelope(suite: &Suite<'_>) -> Outcome {
    let bare = json!({"id": 1, "method": "mhs.hello", "params": greeting()});
    expect_error(
        "it",
        wire::open(suite.wire.post(&bare.to_string()).await?)?,
        INVALID,
    )?;
    Ok(String::new())
}

pub async fn ids(suite: &Suite<'_>) -> Outcome {
    for id in [json!(7), json!("7"), json!("µ \"x\"")] {
        let response = suite
            .wire
            .post(&request(id.clone(), "mhs.hello", greeting()).to_string())
            .await?;
        ensure!(
            response["id"] == id,
            "the id {id} came back as {}",
            response["id"]
        );
    }
    Ok(String::new())
}

pub async fn notifications(suite: &Suite<'_>) -> Outcome {
    let notification = json!({"jsonrpc": "2.0", "method": "mhs.hello", "params": greeting()});
    ensure!(
        suite.wire.post(&notification.to_string()).await?.is_null(),
        "it was answered"
    );
    Ok(String::new())
}

pub async fn batches(suite: &Suite<'_>) -> Outcome {
    let batch = json!([
        request(1, "mhs.hello", greeting()),
        request(2, "mhs.no.such", json!({}))
    ]);
    let responses = suite.wire.post(&batch.to_string()).await?;
    let has = |id: u8, member| {
        list(&responses)
            .iter()
            .any(|it| it["id"] == id && it.get(member).is_some())
    };
    ensure!(
        list(&responses).len() == 2 && has(1, "result") && has(2, "error"),
        "its entries did not each get their own answer"
    );
    expect_error(
        "an empty batch",
        wire::open(suite.wire.post("[]").await?)?,
        INVALID,
    )?;
    Ok(String::new())
}

pub async fn deadlines(suite: &Suite<'_>) -> Outcome {
    let session = suite.open_session(&suite.devices[0]).await?;
    let resource = session.device.resources().first().unwrap_or(&Value::Null);
    let read = session.about(json!({"resource_id": resource["resource_id"]}));
    let answer = suite.wire.ask_verbatim("mhs.resource.read", read).await?;
    let error = expect_error("it", answer, "MHS.PROTOCOL.DEADLINE_INVALID")?;
    ensure!(
        error["code"] == -32602,
        "its JSON-RPC code is {}",
        error["code"]
    );
    Ok(String::new())
}

pub async fn versions(suite: &Suite<'_>) -> Outcome {
    ensure!(
        suite.hello["mhs_version"] == fabric_schemas::MHS_VERSION,
        "it chose a version that was not offered"
    );
    let strange = json!({"protocol_versions": ["99.0"]});
    suite
        .wire
        .error("mhs.hello", strange, "MHS.PROTOCOL.VERSION_UNSUPPORTED")
        .await?;
    Ok(String::new())
}

pub async fn unknown_method(suite: &Suite<'_>) -> Outcome {
    suite
        .wire
        .error("mhs.no.such", json!({}), NOT_FOUND)
        .await?;
    suite.wire.result("mhs.hello", greeting()).await?;
    Ok(String::new())
}

pub async fn limits(suite: &Suite<'_>) -> Outcome {
    let most = suite.hello["limits"]["max_batch"].as_u64().unwrap_or(0);
    ensure!(
        (1..=4096).contains(&most),
        "hello advertises no `max_batch` from 1 to 4,096"
    );
    let batch = Value::from_iter((0..=most).map(|id| request(id, "mhs.hello", json!({}))));
    expect_error(
        "it",
        wire::open(suite.wire.post(&batch.to_string()).await?)?,
        "MHS.PROTOCOL.BATCH_TOO_LARGE",
    )?;
    Ok(format!("the limit is {most}"))
}
