//! The bounds of the API. `mhs.hello` advertises those that a caller can meet (PROTO-043).

use std::time::Duration;

use fabric_access::quota::{Limit, Quota};
use fabric_access::session::{MAX_SESSIONS, MAX_SUBSCRIPTIONS, MAX_TTL_S};
use fabric_evidence::MAX_PAGE_RECEIPTS;
use fabric_schemas::Object;
use fabric_schemas::json::{MAX_DEPTH, MAX_INPUT_DEPTH};
use serde_json::Value;

pub const MAX_REQUEST_BYTES: usize = 1024 * 1024;
pub const MAX_BATCH: usize = 64;
/// A batch runs no further call once its answers hold this many bytes.
pub const MAX_BATCH_ANSWER_BYTES: usize = 8 * 1024 * 1024;
pub const MAX_DEADLINE_MS: u64 = 600_000;
pub const MAX_CONNECTIONS: usize = 1024;
/// Calls outlive their connections, so they have a bound of their own.
pub const MAX_OPEN_CALLS: usize = 2048;
/// Exports and verifications at once. Each holds a page in memory.
pub const MAX_EVIDENCE_CALLS: usize = 4;
/// Event streams of one principal at one member (CORE-184).
pub const MAX_STREAMS: usize = 4;
/// Pairs of a stream and a device in one subscription.
pub const MAX_SELECTORS: usize = 1024;
pub const MAX_HEADER_BYTES: usize = 32 * 1024;
/// How long a handshake, a request's head, its body or an unread answer may take.
pub const SOCKET_TIMEOUT: Duration = Duration::from_secs(30);
/// The least time for which a receipt and its `command_id` are kept.
const RETENTION_DAYS: u64 = 30;

/// `limits` of `mhs.hello`.
pub fn advertised(quota: &Quota) -> Object {
    let limits = [
        ("max_request_bytes", Value::from(MAX_REQUEST_BYTES)),
        ("max_batch", MAX_BATCH.into()),
        ("max_subscriptions", MAX_SUBSCRIPTIONS.into()),
        (
            "max_rate_per_s",
            quota.threshold(Limit::RequestRate).hard.into(),
        ),
        ("session_max_ttl_s", MAX_TTL_S.into()),
        ("receipt_retention_days", RETENTION_DAYS.into()),
        ("max_receipt_retention_s", (RETENTION_DAYS * 86_400).into()),
        ("receipt_store", "state_dir".into()),
        ("max_command_deadline_ms", MAX_DEADLINE_MS.into()),
        ("max_batch_answer_bytes", MAX_BATCH_ANSWER_BYTES.into()),
        ("max_depth", MAX_DEPTH.into()),
        ("max_input_depth", MAX_INPUT_DEPTH.into()),
        ("max_connections", MAX_CONNECTIONS.into()),
        ("max_open_calls", MAX_OPEN_CALLS.into()),
        ("max_sessions", MAX_SESSIONS.into()),
        ("max_streams", MAX_STREAMS.into()),
        ("max_selectors", MAX_SELECTORS.into()),
        ("max_export_receipts", MAX_PAGE_RECEIPTS.into()),
    ];
    Object::from_iter(limits.map(|(name, limit)| (name.to_owned(), limit)))
}
