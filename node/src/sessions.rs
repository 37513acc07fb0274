//! When the sessions that this bench has heard of end, on its own monotonic clock.
//! It needs no cluster to end them.

use std::collections::HashMap;
use std::time::Duration;

use fabric_access::session::{MAX_SESSIONS, MAX_TTL_S};
use fabric_proto::bench::Actor;
use fabric_schemas::owner::{Cause, End, SessionState};
use fabric_schemas::{Code, MhsError, SessionId};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::context::{Arrival, Route};

/// An unused entry only guards against calls that overtook each other, so it goes soon.
const REMEMBER_UNUSED: Duration = Duration::from_secs(600);

struct Standing {
    route: Route,
    ends: Instant,
    /// The latest heartbeat.
    renewed: Option<Instant>,
    closed: Option<End>,
    touched: Instant,
}

/// Follows one session. While one is held, the bench keeps that session up to date.
#[derive(Clone)]
pub struct Tenure(watch::Receiver<Standing>);

impl Tenure {
    pub fn check(&self) -> Result<(), MhsError> {
        let standing = self.0.borrow();
        if standing.closed.is_some() {
            Err(MhsError::new(Code::SessionClosed, "the session was closed"))
        } else if Instant::now() >= standing.ends {
            Err(MhsError::new(Code::SessionExpired, "the session expired"))
        } else {
            Ok(())
        }
    }

    /// How it has ended, if it has.
    pub fn end(&self) -> Option<End> {
        let expired = || End::Abandoned(Cause::new("its session expired"));
        let closed = self.0.borrow().closed.clone();
        closed.or_else(|| self.remaining().is_zero().then(expired))
    }

    pub fn remaining(&self) -> Duration {
        self.0
            .borrow()
            .ends
            .saturating_duration_since(Instant::now())
    }

    /// It was a session of the cluster, and ran out.
    pub fn has_lapsed(&self) -> bool {
        let is_open = self.0.borrow().closed.is_none();
        let route = self.0.borrow().route;
        is_open && route == Route::Cluster && self.remaining().is_zero()
    }

    pub fn renewed(&self) -> Option<Instant> {
        self.0.borrow().renewed
    }

    /// Waits for the session to end, and says how it did.
    pub async fn ended(&self) -> End {
        let mut standing = self.0.clone();
        loop {
            let ends = standing.borrow_and_update().ends;
            if let Some(end) = self.end() {
                return end;
            }
            if let Ok(Err(_bench_is_gone)) = timeout_at(ends, standing.changed()).await {
                tokio::time::sleep_until(ends).await;
            }
        }
    }
}

#[derive(Default)]
pub struct Sessions(Mutex<HashMap<SessionId, watch::Sender<Standing>>>);

fn after(start: Instant, remaining_ms: u64) -> Instant {
    start + Duration::from_millis(remaining_ms.min(MAX_TTL_S * 1000))
}

impl Sessions {
    pub fn follow(&self, actor: &Actor, arrival: Arrival) -> Tenure {
        let ends = after(arrival.sent, actor.session_remaining_ms);
        self.change(&actor.session_id, arrival, |standing| {
            standing.ends = standing.ends.max(ends);
        })
    }

    pub fn renew(&self, id: &SessionId, remaining_ms: u64, arrival: Arrival) {
        self.change(id, arrival, |standing| {
            standing.ends = standing.ends.max(after(arrival.sent, remaining_ms));
            standing.renewed = standing.renewed.max(Some(arrival.sent));
        });
    }

    /// Follows a session that owned an output when the bench last ran.
    pub fn resume(&self, id: &SessionId, remaining_ms: u64) -> Tenure {
        let now = Instant::now();
        let arrival = Arrival {
            route: Route::Cluster,
            at_facility: now,
            sent: now,
            deadline: now,
        };
        self.change(id, arrival, |standing| {
            standing.ends = standing.ends.max(after(now, remaining_ms));
        })
    }

    pub fn close(&self, id: &SessionId, end: End, arrival: Arrival) {
        self.change(id, arrival, |standing| standing.closed = Some(end));
    }

    /// Takes the cluster's answer to a question put at `asked`. It makes up for a lost push.
    pub fn correct(&self, id: &SessionId, state: SessionState, asked: Instant) {
        if let Some(standing) = self.0.lock().get(id) {
            standing.send_modify(|standing| match state {
                SessionState::RemainingMs(ms) => {
                    standing.ends = standing.ends.max(after(asked, ms))
                }
                SessionState::Closed(end) => standing.closed = Some(end),
                SessionState::Expired => standing.ends = standing.ends.min(asked),
            });
        }
    }

    /// The cluster's live sessions that work, an output or a subscription depends on.
    pub fn followed(&self) -> Vec<SessionId> {
        let sessions = self.0.lock();
        let followed = sessions.iter().filter(|(_, standing)| {
            standing.receiver_count() > 0
                && standing.borrow().route == Route::Cluster
                && Tenure(standing.subscribe()).check().is_ok()
        });
        followed.map(|(id, _)| id.clone()).collect()
    }

    pub fn has_ended(&self, id: &SessionId) -> bool {
        let sessions = self.0.lock();
        (sessions.get(id)).is_none_or(|standing| Tenure(standing.subscribe()).check().is_err())
    }

    pub fn forget_unused(&self) {
        self.0.lock().retain(|_, standing| {
            standing.receiver_count() > 0 || standing.borrow().touched.elapsed() < REMEMBER_UNUSED
        });
    }

    fn change(
        &self,
        id: &SessionId,
        arrival: Arrival,
        change: impl FnOnce(&mut Standing),
    ) -> Tenure {
        let mut sessions = self.0.lock();
        if sessions.len() >= 2 * MAX_SESSIONS {
            sessions.retain(|_, standing| standing.receiver_count() > 0);
        }
        let standing = sessions.entry(id.clone()).or_insert_with(|| {
            watch::Sender::new(Standing {
                route: arrival.route,
                ends: arrival.sent,
                renewed: None,
                closed: None,
                touched: arrival.sent,
            })
        });
        standing.send_modify(|standing| {
            standing.touched = Instant::now();
            change(standing);
        });
        Tenure(standing.subscribe())
    }
}
