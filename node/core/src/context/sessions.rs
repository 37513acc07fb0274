//! When the sessions that this bench has heard of end, on its own monotonic clock.
//! It needs no cluster to end them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fabric_access::session::{MAX_SESSIONS, MAX_TTL_S};
use fabric_proto::bench::Actor;
use fabric_schemas::owner::{Cause, End, SessionState};
use fabric_schemas::{Code, MhsError, SessionId};

use crate::event::{Arrival, Route};

/// An unused entry only guards against calls that overtook each other, so it goes soon.
const REMEMBER_UNUSED: Duration = Duration::from_secs(600);

struct Session {
    route: Route,
    ends: Instant,
    /// The latest heartbeat.
    renewed: Option<Instant>,
    closed: Option<End>,
    /// When it was last heard of, or found in use.
    last_heard: Instant,
}

impl Session {
    fn extend(&mut self, from: Instant, remaining_ms: u64) {
        let remaining = Duration::from_millis(remaining_ms.min(MAX_TTL_S * 1000));
        self.ends = self.ends.max(from + remaining);
    }
}

/// A session that is not here counts as expired.
#[derive(Default)]
pub struct Sessions(BTreeMap<SessionId, Session>);

impl Sessions {
    fn entry(&mut self, id: &SessionId, route: Route, at: Instant) -> &mut Session {
        let session = self.0.entry(id.clone()).or_insert(Session {
            route,
            ends: at,
            renewed: None,
            closed: None,
            last_heard: at,
        });
        session.last_heard = session.last_heard.max(at);
        session
    }

    /// Takes what a call says of its session.
    pub fn follow(&mut self, actor: &Actor, arrival: Arrival) {
        let session = self.entry(&actor.session_id, arrival.route, arrival.sent);
        session.extend(arrival.sent, actor.session_remaining_ms);
    }

    pub fn renew(&mut self, id: &SessionId, remaining_ms: u64, arrival: Arrival) {
        let session = self.entry(id, arrival.route, arrival.sent);
        session.extend(arrival.sent, remaining_ms);
        session.renewed = session.renewed.max(Some(arrival.sent));
    }

    /// Follows a session that owned an output when the bench last ran.
    pub fn resume(&mut self, id: &SessionId, remaining_ms: u64, now: Instant) {
        (self.entry(id, Route::Cluster, now)).extend(now, remaining_ms);
    }

    pub fn close(&mut self, id: &SessionId, end: End, arrival: Arrival) {
        self.entry(id, arrival.route, arrival.sent).closed = Some(end);
    }

    /// Takes the cluster's answer to a question put at `asked`.
    pub fn correct(&mut self, id: &SessionId, state: SessionState, asked: Instant) {
        let Some(session) = self.0.get_mut(id) else {
            return;
        };
        session.last_heard = session.last_heard.max(asked);
        match state {
            SessionState::RemainingMs(ms) => session.extend(asked, ms),
            SessionState::Closed(end) => session.closed = Some(end),
            SessionState::Expired => session.ends = session.ends.min(asked),
        }
    }

    pub fn knows(&self, id: &SessionId) -> bool {
        self.0.contains_key(id)
    }

    pub fn remaining(&self, id: &SessionId, now: Instant) -> Duration {
        let ends = self.0.get(id).map_or(now, |session| session.ends);
        ends.saturating_duration_since(now)
    }

    pub fn renewed(&self, id: &SessionId) -> Option<Instant> {
        self.0.get(id)?.renewed
    }

    pub fn check(&self, id: &SessionId, now: Instant) -> Result<(), MhsError> {
        match self.0.get(id) {
            Some(session) if session.closed.is_some() => {
                Err(MhsError::new(Code::SessionClosed, "the session was closed"))
            }
            Some(session) if now < session.ends => Ok(()),
            _ => Err(MhsError::new(Code::SessionExpired, "the session expired")),
        }
    }

    /// How it has ended, or else when it will.
    pub fn end(&self, id: &SessionId, now: Instant) -> Result<End, Instant> {
        match self.0.get(id) {
            Some(Session {
                closed: Some(end), ..
            }) => Ok(end.clone()),
            Some(session) if now < session.ends => Err(session.ends),
            _ => Ok(End::Abandoned(Cause::new("its session expired"))),
        }
    }

    fn open_at_cluster(&self, id: &SessionId) -> Option<&Session> {
        let session = self.0.get(id);
        session.filter(|it| it.route == Route::Cluster && it.closed.is_none())
    }

    pub fn is_live_at_cluster(&self, id: &SessionId, now: Instant) -> bool {
        self.open_at_cluster(id).is_some_and(|it| now < it.ends)
    }

    /// It was a session of the cluster, and ran out.
    pub fn has_lapsed(&self, id: &SessionId, now: Instant) -> bool {
        self.open_at_cluster(id).is_some_and(|it| now >= it.ends)
    }

    pub fn is_crowded(&self) -> bool {
        self.0.len() >= 2 * MAX_SESSIONS
    }

    /// One that has just gone out of use is kept for a while: an output may be given back to it.
    pub fn forget_unused(&mut self, in_use: &BTreeSet<SessionId>, now: Instant) {
        let has_room = !self.is_crowded();
        self.0.retain(|id, session| {
            if in_use.contains(id) {
                session.last_heard = now;
                return true;
            }
            has_room && now < session.last_heard + REMEMBER_UNUSED
        });
    }
}
