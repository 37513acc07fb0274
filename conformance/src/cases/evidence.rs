//! The hash chain.

use fabric_schemas::{Digest, json};
use serde::Deserialize;
use serde_json::{Value, json};

use super::declared::fits;
use crate::Suite;
use crate::verdict::{NotPassed, Outcome, Step, ensure};
use crate::wire::{counter, list};

/// An export that holds a completed and a rejected command, and their receipts' ids.
async fn record(suite: &Suite<'_>) -> Step<(Value, [Value; 2])> {
    let (session, action) = suite.simplest_change().await?;
    let start = session.complete(&session.gentle(action).await?).await?;
    let done = session.complete(&session.gentle(action).await?).await?;
    let stale = session
        .gentle(action)
        .await?
        .with("expected_revision", start["state_revision_after"].clone());
    let refused = session.refused(&stale, "MHS.CONFLICT.REVISION").await?;
    let bundle = suite
        .wire
        .result(
            "mhs.evidence.export",
            json!({"since_receipt": start["receipt_id"]}),
        )
        .await?;
    Ok((
        bundle,
        [done, refused].map(|mut receipt| receipt["receipt_id"].take()),
    ))
}

pub async fn chain(suite: &Suite<'_>) -> Outcome {
    let (bundle, ids) = record(suite).await?;
    let receipts = list(&bundle["receipts"]);
    for id in ids {
        ensure!(
            receipts.iter().any(|it| it["receipt_id"] == id),
            "the export lacks the receipt {id}"
        );
    }
    let first = &receipts[0]["evidence"];
    let head = Digest::deserialize(&first["prev_digest"])
        .map_err(|error| NotPassed::Fail(error.to_string()));
    let (mut head, start) = (head?, counter(&first["seq"]).unwrap_or(0));
    for (seq, receipt) in (start..).zip(receipts) {
        fits("receipt", receipt, "the export")?;
        let mut body = receipt.clone();
        let link = body
            .as_object_mut()
            .and_then(|it| it.remove("evidence"))
            .unwrap_or_default();
        ensure!(
            counter(&link["seq"]) == Some(seq) && link["prev_digest"] == json!(head),
            "receipt {seq} does not follow the one before"
        );
        head = head.chained(&json::canonical(&body));
        ensure!(
            link["digest"] == json!(head),
            "the digest of receipt {seq} does not recompute"
        );
    }
    ensure!(
        bundle["head_digest"] == json!(head),
        "`head_digest` is not the last receipt's"
    );
    Ok(format!("{} receipts", receipts.len()))
}

pub async fn tampering(suite: &Suite<'_>) -> Outcome {
    let (bundle, _) = record(suite).await?;
    let verify = async |bundle: &Value| {
        suite
            .wire
            .result("mhs.evidence.verify", json!({"bundle": bundle}))
            .await
    };
    let verdict = verify(&bundle).await?;
    ensure!(
        verdict["valid"] == true,
        "its own export does not verify: {}",
        verdict["errors"]
    );
    ensure!(
        list(&bundle["receipts"]).len() >= 2,
        "the export lacks receipts"
    );
    type Tamper = fn(&mut Vec<Value>);
    let tamperings: [(&str, Tamper); 3] = [
        ("altered", |receipts| {
            receipts[0]["accepted_at"] = "2001-01-01T00:00:00.000Z".into()
        }),
        ("dropped", |receipts| drop(receipts.remove(1))),
        ("moved", |receipts| {
            let link = receipts[0]["evidence"].take();
            receipts[0]["evidence"] = std::mem::replace(&mut receipts[1]["evidence"], link);
            receipts.swap(0, 1);
        }),
    ];
    for (how, tamper) in tamperings {
        let mut forged = bundle.clone();
        forged["receipts"]
            .as_array_mut()
            .into_iter()
            .for_each(tamper);
        let verdict = verify(&forged).await?;
        let is_broken = list(&verdict["errors"])
            .iter()
            .any(|it| it["mhs_code"] == "MHS.EVIDENCE.CHAIN_BROKEN");
        ensure!(
            verdict["valid"] == false && is_broken,
            "with a receipt {how}, it said {verdict}"
        );
    }
    Ok(String::new())
}

pub async fn retention(suite: &Suite<'_>) -> Outcome {
    let days = &suite.hello["limits"]["receipt_retention_days"];
    ensure!(
        days.as_f64().is_some_and(|days| days >= 30.0),
        "hello advertises {days} days"
    );
    Ok(format!("hello advertises {days} days"))
}
