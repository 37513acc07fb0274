//! When the sessions that this bench has heard of end, on its own monotonic clock.
//! It needs no cluster to end them.

use std::collections::HashMap;
use std::time::Duration;

use fabric_schemas::bench::Actor;
use fabric_schemas::session::{MAX_SESSIONS, MAX_TTL_S};
use fabric_schemas::{Code, MhsError, SessionId};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::context::{Arrival, Route};

/// An unused entry only guards against calls that overtook each other, so it goes soon.
const REMEMBER_UNUSED: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
struct Standing {
    route: Route,
    ends: Instant,
    /// The latest heartbeat.
    renewed: Option<Instant>,
    closed: bool,
    touched: Instant,
}

/// Follows one session. While one is held, the bench keeps that session up to date.
#[derive(Clone)]
pub struct Tenure(watch::Receiver<Standing>);

impl Tenure {
    pub fn check(&self) -> Result<(), MhsError> {
        let standing = *self.0.borrow();
        if standing.closed {
            Err(MhsError::new(Code::SessionClosed, "the session was closed"))
        } else if Instant::now() >= standing.ends {
            Err(MhsError::new(Code::SessionExpired, "the session expired"))
        } else {
            Ok(())
        }
    }

    pub fn renewed(&self) -> Option<Instant> {
        self.0.borrow().renewed
    }

    /// Waits for the session to end, and says how it did.
    pub async fn ended(&self) -> MhsError {
        let mut standing = self.0.clone();
        loop {
            let ends = standing.borrow_and_update().ends;
            if let Err(how) = self.check() {
                return how;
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

    pub fn close(&self, id: &SessionId, arrival: Arrival) {
        self.change(id, arrival, |standing| standing.closed = true);
    }

    /// Takes the cluster's answer to a question put at `asked`. It makes up for a lost push.
    pub fn correct(&self, id: &SessionId, remaining_ms: u64, asked: Instant) {
        if let Some(standing) = self.0.lock().get(id) {
            standing.send_modify(|standing| {
                standing.ends = match remaining_ms {
                    0 => standing.ends.min(asked),
                    _ => standing.ends.max(after(asked, remaining_ms)),
                };
            });
        }
    }

    /// The cluster's live sessions that work or a subscription depends on.
    pub fn followed(&self) -> Vec<SessionId> {
        let sessions = self.0.lock();
        let followed = sessions.iter().filter(|(_, standing)| {
            standing.receiver_count() > 0
                && standing.borrow().route == Route::Cluster
                && Tenure(standing.subscribe()).check().is_ok()
        });
        followed.map(|(id, _)| id.clone()).collect()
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
                closed: false,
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
