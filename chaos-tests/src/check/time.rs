//! A wrong clock does not move the facility's time, so nothing ends early. That no lease does is
//! part of their model, in `leases`.

use std::time::Duration;

use fabric_schemas::Code;

use super::{Case, Promise, Verdict};
use crate::history::Call;
use crate::request::Request;

/// A lone member takes its own clock's word for a step of up to five minutes.
const TOLERANCE: Duration = Duration::from_secs(600);

pub fn check(case: &Case, verdict: &mut Verdict) {
    let calls = case.observed.calls.iter();
    for call in calls.filter(|call| call.via.is_member()) {
        let has_expired = call.failed_with(Code::TokenExpired)
            || call.failed_with(Code::SessionExpired) && !is_in_short_session(case, call);
        verdict.expect(Promise::Time, !has_expired, || {
            let (at, outcome) = (case.time(call.began), call.outcome());
            format!("the call at {at} met an early end: {outcome}")
        });
    }
    // A bench dates its receipts by its own clock, and marks them if that disagrees.
    let latest = case.observed.ended_at.plus(TOLERANCE);
    let mut own = case
        .record
        .iter()
        .filter(|it| it.vendor.fabric.bench.is_none());
    let ahead = own
        .find(|it| it.accepted_at > latest)
        .map(|it| it.accepted_at);
    verdict.expect(Promise::Time, ahead.is_none(), || {
        format!("the cluster dated a receipt {}", ahead.unwrap_or_default())
    });
}

/// The callers' other sessions, and their token, outlast any run.
fn is_in_short_session(case: &Case, call: &Call) -> bool {
    let Some(session) = &call.session else {
        return false;
    };
    case.observed.calls.iter().any(|it| {
        let is_short = matches!(it.request, Request::Open(_, ttl_s) if ttl_s < TOLERANCE.as_secs());
        is_short
            && (it.answer.as_ref()).is_ok_and(|opened| opened["session_id"] == session.as_str())
    })
}
