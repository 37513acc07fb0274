//! The bounds of the API. `mhs.hello` advertises those that a caller can meet (PROTO-043).

use std::time::Duration;

use fabric_access::quota::{Limit, Quota};
use fabric_access::session::{MAX_SESSIONS, MAX_SUBSCRIPTIONS, MAX_TTL_S};
use fabric_evidence::MAX_PAGE_RECEIPTS;
use fabric_schemas::json::{MAX_DEPTH, MAX_INPUT_DEPTH};
use serde::Serialize;

use crate::shares::Sharing;

pub const MAX_REQUEST_BYTES: usize = 1024 * 1024;
pub const MAX_BATCH: usize = 64;
/// A batch runs no further call once its answers hold this many bytes.
pub const MAX_BATCH_ANSWER_BYTES: usize = 8 * 1024 * 1024;
pub const MAX_DEADLINE_MS: u64 = 600_000;
pub const MAX_CONNECTIONS: usize = 1024;
/// Calls outlive their connections, so they have a bound of their own.
pub const MAX_OPEN_CALLS: usize = 2048;
/// A connection counts for the first principal that uses it.
pub const CONNECTION_SHARING: Sharing = Sharing {
    places: MAX_CONNECTIONS,
    reserved: 256,
    few: 16,
};
pub const CALL_SHARING: Sharing = Sharing {
    places: MAX_OPEN_CALLS,
    reserved: 512,
    few: 16,
};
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
#[derive(Serialize)]
pub struct Advertised {
    max_request_bytes: usize,
    max_batch: usize,
    max_subscriptions: usize,
    max_rate_per_s: u32,
    session_max_ttl_s: u64,
    receipt_retention_days: u64,
    max_receipt_retention_s: u64,
    receipt_store: &'static str,
    max_command_deadline_ms: u64,
    max_batch_answer_bytes: usize,
    max_depth: usize,
    max_input_depth: usize,
    max_connections: usize,
    max_open_calls: usize,
    max_sessions: usize,
    max_streams: usize,
    max_selectors: usize,
    max_export_receipts: usize,
}

pub fn advertised(quota: &Quota) -> Advertised {
    Advertised {
        max_request_bytes: MAX_REQUEST_BYTES,
        max_batch: MAX_BATCH,
        max_subscriptions: MAX_SUBSCRIPTIONS,
        max_rate_per_s: quota.threshold(Limit::RequestRate).hard,
        session_max_ttl_s: MAX_TTL_S,
        receipt_retention_days: RETENTION_DAYS,
        max_receipt_retention_s: RETENTION_DAYS * 86_400,
        receipt_store: "state_dir",
        max_command_deadline_ms: MAX_DEADLINE_MS,
        max_batch_answer_bytes: MAX_BATCH_ANSWER_BYTES,
        max_depth: MAX_DEPTH,
        max_input_depth: MAX_INPUT_DEPTH,
        max_connections: MAX_CONNECTIONS,
        max_open_calls: MAX_OPEN_CALLS,
        max_sessions: MAX_SESSIONS,
        max_streams: MAX_STREAMS,
        max_selectors: MAX_SELECTORS,
        max_export_receipts: MAX_PAGE_RECEIPTS,
    }
}
