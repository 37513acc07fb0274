//! JSON-RPC messages, whatever carries them.

pub mod decode;

use fabric_schemas::{Code, MhsError, RawJson, json};
use serde::Serialize;
use serde_json::Value;
use tokio::task::JoinError;

pub use self::decode::STOP_METHOD;
use crate::limits::MAX_REQUEST_BYTES;

pub const BACKUP_PATH: &str = "/x-fabric/v1/backup";
/// Whoever takes a backup cannot read it. With `?summary=true` it is followed by this many bytes of
/// JSON, padded with spaces, which say what it holds and give its digest.
pub const BACKUP_SUMMARY_BYTES: usize = 1024;
/// The HTTP header in which a relay says for how many milliseconds it has had a message.
pub const WAITED_HEADER: &str = "labfabric-waited-ms";

pub type Outcome = Result<RawJson, MhsError>;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Reply {
    Single(Response),
    Batch(Vec<Response>),
}

#[derive(Serialize)]
pub struct Response {
    jsonrpc: &'static str,
    id: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<RawJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<ErrorObject>,
}

#[derive(Serialize)]
struct ErrorObject {
    code: i32,
    message: String,
    data: MhsError,
}

pub const EVENT_METHOD: &str = "mhs.event";

/// The notification that carries an event, on every transport.
pub fn notification(event: impl Serialize) -> String {
    #[derive(Serialize)]
    struct Notification<T> {
        jsonrpc: &'static str,
        method: &'static str,
        params: T,
    }
    text_of(&Notification {
        jsonrpc: "2.0",
        method: EVENT_METHOD,
        params: event,
    })
}

pub fn text_of(message: &impl Serialize) -> String {
    Box::<str>::from(json::to_raw(message)).into()
}

impl Response {
    pub fn new(id: Value, outcome: Outcome) -> Self {
        let (result, error) = match outcome {
            Ok(result) => (Some(result), None),
            Err(error) => (None, Some(error.redacted())),
        };
        Self {
            jsonrpc: "2.0",
            id,
            result,
            error: error.map(|data| ErrorObject {
                code: data.code.jsonrpc_number(),
                message: data.message.clone(),
                data,
            }),
        }
    }

    pub fn into_outcome(self) -> Outcome {
        match self.error {
            Some(error) => Err(error.data),
            None => Ok(self.result.unwrap_or_default()),
        }
    }

    /// The length of its result's text.
    pub fn result_bytes(&self) -> usize {
        self.result.as_ref().map_or(0, |result| result.get().len())
    }

    pub fn error(&self) -> Option<&MhsError> {
        self.error.as_ref().map(|error| &error.data)
    }
}

/// The task that made a call ended without its answer.
pub fn crashed(error: JoinError) -> MhsError {
    MhsError::new(Code::OutcomeUnknown, format!("the call broke off: {error}"))
}

pub fn too_large() -> MhsError {
    let message = format!("the request is larger than the limit of {MAX_REQUEST_BYTES} bytes");
    MhsError::new(Code::PayloadTooLarge, message)
}

pub fn too_busy() -> MhsError {
    let message = "the endpoint has as many connections or calls open as it takes";
    MhsError::new(Code::ConnectionLimit, message).detail("retry_after_ms", 1000)
}

pub fn out_of_memory() -> MhsError {
    let message = "this principal's requests and unread answers fill its share of the memory";
    MhsError::new(Code::ConnectionLimit, message)
        .reason("memory_limit")
        .detail("retry_after_ms", 1000)
        .remedy("Finish sending your other requests, read their answers, and try again.")
}
