//! Requests as the suite sends them: once each, with a deadline, and into a transcript.

use std::time::Duration;

use fabric_facade::client::Client;
use fabric_schemas::{Digest, MHS_VERSION, json};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::own_stops::OwnStops;
use crate::verdict::{NotPassed, Step, ensure};

pub const DEADLINE_MS: u64 = 20_000;
/// How long past its deadline an answer may arrive (CON-023).
const GRACE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(100);

/// A JSON-RPC `result`, or its `error`.
pub type Answer = Result<Value, Value>;

pub struct Wire {
    pub client: Client,
    /// The chained digests of the present test's requests, and of its answers.
    transcript: Mutex<Option<(Digest, Digest)>>,
    /// Calls that put things back after the present test, last first.
    pub afterwards: Mutex<Vec<(&'static str, Value)>>,
    pub own_stops: OwnStops,
}

impl Wire {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            transcript: Mutex::default(),
            afterwards: Mutex::default(),
            own_stops: OwnStops::default(),
        }
    }

    /// Null if the response has no body.
    pub async fn post(&self, body: &str) -> Step<Value> {
        let time_limit = Duration::from_millis(DEADLINE_MS) + GRACE;
        let answer = self.client.exchange(body.into(), time_limit).await;
        let answer =
            answer.map_err(|error| NotPassed::Fail(format!("no answer: {}", error.message)))?;
        let answer = match answer.is_empty() {
            true => Value::Null,
            false => serde_json::from_slice(&answer)
                .map_err(|error| NotPassed::Fail(format!("the answer is not JSON: {error}")))?,
        };
        let mut transcript = self.transcript.lock();
        let (sent, got) = transcript.unwrap_or((Digest([0; 32]), Digest([0; 32])));
        *transcript = Some((sent.chained(body), got.chained(&json::canonical(&answer))));
        Ok(answer)
    }

    /// Sends `params` exactly as they are.
    pub async fn ask_verbatim(&self, method: &str, params: Value) -> Step<Answer> {
        open(self.post(&request(1, method, params).to_string()).await?)
    }

    /// Adds a deadline, and waits out a rate limit, whose refusal changes nothing.
    pub async fn ask(&self, method: &str, mut params: Value) -> Step<Answer> {
        if params.get("deadline_ms").is_none() {
            params["deadline_ms"] = DEADLINE_MS.into();
        }
        self.eventually("the rate limit did not lift", async || {
            if method == "mhs.safety.reset" {
                self.own_stops
                    .allow_reset(self, &params["device_id"])
                    .await?;
            }
            let answer = self.ask_verbatim(method, params.clone()).await?;
            Ok(Some(answer).filter(|answer| code(answer) != "MHS.LIMIT.RATE_EXCEEDED"))
        })
        .await
    }

    pub async fn result(&self, method: &str, params: Value) -> Step<Value> {
        let answer = self.ask(method, params).await?;
        let failure = format!("{method} answered {}", summary(&answer));
        answer.map_err(|_| NotPassed::Fail(failure))
    }

    /// The error, given that it has the code.
    pub async fn error(&self, method: &str, params: Value, wanted: &str) -> Step<Value> {
        expect_error(method, self.ask(method, params).await?, wanted)
    }

    /// The probe's first `Some`, within the usual deadline.
    pub async fn eventually<T>(
        &self,
        otherwise: &str,
        probe: impl AsyncFn() -> Step<Option<T>>,
    ) -> Step<T> {
        let until = Instant::now() + Duration::from_millis(DEADLINE_MS);
        loop {
            if let Some(found) = probe().await? {
                return Ok(found);
            }
            ensure!(
                Instant::now() < until,
                "{otherwise} within {DEADLINE_MS} ms"
            );
            sleep(POLL).await;
        }
    }

    pub fn take_transcript(&self) -> Option<Value> {
        let (sent, got) = self.transcript.lock().take()?;
        Some(json!({"request_digest": sent, "response_digest": got}))
    }
}

pub fn greeting() -> Value {
    let client = json!({"name": "labfabric conform", "version": env!("CARGO_PKG_VERSION")});
    json!({"client": client, "protocol_versions": [MHS_VERSION]})
}

pub fn request(id: impl Into<Value>, method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id.into(), "method": method, "params": params})
}

/// Every response of every test is held to PROTO-002, PROTO-040 and PROTO-041.
pub fn open(mut response: Value) -> Step<Answer> {
    ensure!(
        response["jsonrpc"] == "2.0",
        "this is no JSON-RPC 2.0 response: {response}"
    );
    let Some(error) = response.get("error") else {
        return Ok(Ok(response["result"].take()));
    };
    let data = &error["data"];
    ensure!(
        text(&data["mhs_code"]).starts_with("MHS.") && data["retryable"].is_boolean(),
        "an error lacks `mhs_code` or `retryable`: {error}"
    );
    Ok(Err(error.clone()))
}

pub fn expect_error(what: &str, answer: Answer, wanted: &str) -> Step<Value> {
    let failure = format!(
        "{what} should be the error {wanted}, and got {}",
        summary(&answer)
    );
    let is_wanted = code(&answer) == wanted;
    answer
        .err()
        .filter(|_| is_wanted)
        .ok_or(NotPassed::Fail(failure))
}

/// A receipt's error, or a JSON-RPC error's. Their members stand in `data`, or beside `message`.
pub fn fault(answer: &Answer) -> &Value {
    let error = answer
        .as_ref()
        .map_or_else(|error| error, |receipt| &receipt["error"]);
    error
        .get("data")
        .filter(|data| data.get("mhs_code").is_some())
        .unwrap_or(error)
}

pub fn code(answer: &Answer) -> &str {
    text(&fault(answer)["mhs_code"])
}

/// A member of an error, wherever the specification's examples put it.
pub fn detail<'a>(answer: &'a Answer, name: &str) -> &'a Value {
    let fault = fault(answer);
    let places = [
        &fault["details"],
        &fault["data"]["details"],
        &fault["data"],
        fault,
    ];
    (places.into_iter().find_map(|place| place.get(name))).unwrap_or(&Value::Null)
}

pub fn status(answer: &Answer) -> &str {
    answer
        .as_ref()
        .map_or("error", |receipt| text(&receipt["status"]))
}

/// An answer in a few words.
pub fn summary(answer: &Answer) -> String {
    let error = answer
        .as_ref()
        .map_or_else(|error| error, |receipt| &receipt["error"]);
    match (status(answer), code(answer)) {
        ("", _) => "a result".to_owned(),
        (status, "") => status.to_owned(),
        (status, code) => format!("{status} {code} ({})", text(&error["message"])),
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Past 2^53 a counter is written as text.
pub fn counter(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| text(value).parse().ok())
}

/// Whether two documents are the same, however their numbers are spelt.
pub fn same(one: &Value, other: &Value) -> bool {
    json::canonical(one) == json::canonical(other)
}
