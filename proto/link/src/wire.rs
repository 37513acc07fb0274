//! The generated gRPC types, how errors travel in them, and what both ends agree on.

use std::error::Error;
use std::fmt::Display;
use std::time::Duration;

use fabric_proto::pb::Json;
use fabric_proto::wire::WireError;
use fabric_schemas::{Code, MhsError, json};
use tonic::Status;

tonic::include_proto!("labfabric");

/// The largest call, reply or message between members.
pub const MAX_MESSAGE_BYTES: usize = 8 << 20;
/// Leaves room for the fields around a message.
pub const MAX_FRAME_BYTES: usize = MAX_MESSAGE_BYTES + 1024;
/// How many frames wait for one lane's socket before senders wait too.
pub const QUEUED_FRAMES: usize = 256;
/// The metadata key that pairs a bench's two lanes.
pub const LINK_ID: &str = "link-id";

pub const PING_INTERVAL: Duration = Duration::from_secs(2);
/// Long enough for a loaded host, short enough that a dead one is noticed.
pub const PING_TIMEOUT: Duration = Duration::from_secs(4);
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
pub const JOIN_TIMEOUT: Duration = Duration::from_secs(15);

/// The `reason` of a refusal of something that only a later version knows.
const UNKNOWN_KIND: &str = "unknown_kind";

pub fn check_size<M: prost::Message>(message: M) -> Result<M, MhsError> {
    check_length(message.encoded_len()).map(|()| message)
}

pub fn check_length(size: usize) -> Result<(), MhsError> {
    if size > MAX_MESSAGE_BYTES {
        let text = format!("a message of {size} bytes is above a link's {MAX_MESSAGE_BYTES}");
        return Err(MhsError::new(Code::PayloadTooLarge, text));
    }
    Ok(())
}

/// Refuses a request that cannot be read. The link goes on.
pub fn unreadable(error: WireError) -> MhsError {
    let is_unknown_kind = error.is_unknown_kind();
    let mut error = MhsError::from(error);
    if is_unknown_kind {
        error.code = Code::UnsupportedFeature;
        error = error.reason(UNKNOWN_KIND);
    }
    error
}

/// Only a number travels, so it is the sender that can name a request which `peer` does not know.
pub fn name_if_unknown(mut error: MhsError, peer: impl Display, request: &str) -> MhsError {
    if error.has_reason(UNKNOWN_KIND) {
        error.message = format!("{peer} does not support `{request}`: {}", error.message);
    }
    error
}

pub fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

/// A service's error as a status. It travels in a header, so a huge one is cut down.
pub fn refuse(mut error: MhsError) -> Status {
    error.message = json::abridge(&error.message, 500);
    if Json::of(&error).text.len() > 4096 {
        error.details.retain(|name, _| name == "reason");
    }
    let code = error.code.to_string();
    Status::with_details(tonic::Code::FailedPrecondition, code, Json::of(&error).text)
}

/// The service's error that `status` carries. None if the transport failed.
pub fn refusal(status: &Status) -> Option<MhsError> {
    serde_json::from_slice(status.details()).ok()
}

/// Why a call or a lane ended, for a log.
pub fn explain(status: &Status) -> String {
    match (refusal(status), status.source()) {
        (Some(error), _) => format!("{error}. {}", error.remediation),
        (None, Some(source)) => root_cause(source),
        (None, None) if status.message().is_empty() => status.code().to_string(),
        (None, None) => status.message().to_owned(),
    }
}

pub fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
