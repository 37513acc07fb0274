//! The bounds of the API. `mhs.hello` advertises those that a caller can meet (PROTO-043).

use std::time::Duration;

use fabric_access::quota::{Limit, Quota};
use fabric_access::session::{MAX_SESSIONS, MAX_SUBSCRIPTIONS, MAX_TTL_S};
use fabric_access::share::Pool;
use fabric_evidence::MAX_PAGE_RECEIPTS;
use fabric_schemas::Object;
use fabric_schemas::json::{MAX_DEPTH, MAX_INPUT_DEPTH};
use serde_json::Value;

pub const MAX_REQUEST_BYTES: usize = 1024 * 1024;
pub const MAX_BATCH: usize = 64;
/// A batch runs no further call once its answers hold this many bytes.
pub const MAX_BATCH_ANSWER_BYTES: usize = 8 * 1024 * 1024;
pub const MAX_DEADLINE_MS: u64 = 600_000;
/// Event streams of one principal at one member (CORE-184).
pub const MAX_STREAMS: usize = 4;
/// Pairs of a stream and a device in one subscription.
pub const MAX_SELECTORS: usize = 1024;
pub const MAX_HEADER_BYTES: usize = 32 * 1024;
/// How long a handshake, a request's head, its body or an unread answer may take.
pub const SOCKET_TIMEOUT: Duration = Duration::from_secs(30);
/// The least time for which a receipt and its `command_id` are kept.
const RETENTION_DAYS: u64 = 30;

const MIB: usize = 1024 * 1024;

/// Each counts for the first principal that uses it.
pub const CONNECTIONS: Pool = Pool {
    size: 1024,
    reserve: 256,
    small_share: 16,
};
/// Connections that count for no principal: no token has come yet, or its principal has no room.
pub const MAX_UNCOUNTED_CONNECTIONS: usize = 1024;
/// Calls outlive their connections, so they have a bound of their own.
pub const OPEN_CALLS: Pool = Pool {
    size: 2048,
    reserve: 512,
    small_share: 16,
};
/// All of it is reserve, so nobody gets more than the small share.
pub const EVENT_STREAMS: Pool = Pool {
    size: CONNECTIONS.size,
    reserve: CONNECTIONS.size,
    small_share: MAX_STREAMS,
};
/// Exports and verifications at once, and as many searches. Each holds a page in memory.
pub const BULK_CALLS: Pool = Pool {
    size: 4,
    reserve: 1,
    small_share: 1,
};
/// Bytes of requests that are being read or served, and of answers and events not yet sent.
pub const MEMORY: Pool = Pool {
    size: 128 * MIB,
    reserve: 64 * MIB,
    small_share: 4 * MIB,
};
/// A message that takes no more memory than this is read even if [`MEMORY`] has no room for its
/// principal, because it may be a stop.
pub const SMALL_MESSAGE_BYTES: usize = 16 * 1024;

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
        ("max_connections", CONNECTIONS.size.into()),
        ("max_open_calls", OPEN_CALLS.size.into()),
        ("max_sessions", MAX_SESSIONS.into()),
        ("max_streams", MAX_STREAMS.into()),
        ("max_selectors", MAX_SELECTORS.into()),
        ("max_export_receipts", MAX_PAGE_RECEIPTS.into()),
    ];
    Object::from_iter(limits.map(|(name, limit)| (name.to_owned(), limit)))
}
