//! Sessions and their subscriptions, as a state machine with no clock of its own.
//!
//! The control cluster runs it under raft; a bench runs one for its local endpoint.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::events::Selector;
use fabric_schemas::manifest::Mode;
use fabric_schemas::owner::{Cause, End, SessionState};
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::time::millis;
use fabric_schemas::{
    CapabilityId, Code, DeviceId, Labels, MhsError, ResourceId, SessionId, SubscriptionId,
    Timestamp,
};
use serde::{Deserialize, Serialize};

use crate::Credential;
use crate::unanswered::{CallEvent, Unanswered};

pub const MAX_TTL_S: u64 = 86_400;
pub const MAX_SUBSCRIPTIONS: usize = 64;
/// Live and ended sessions together. Ended ones make way first.
pub const MAX_SESSIONS: usize = 10_000;
/// How long an ended session is still told apart from one that never existed.
pub const REMEMBER_ENDED: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub id: SessionId,
    pub principal: Principal,
    /// It ends with this token, and only one whose scopes are as wide may use it.
    #[serde(default)]
    pub opened_with: Credential,
    /// The person who answers for what it does on R3 equipment.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub responsible: Option<String>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// Sessions of one principal with the same client hear of each other's cut outputs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client: Option<String>,
    pub mode: Mode,
    pub ttl_s: u64,
    /// Set when the session is opened or renewed, from the time of that change.
    pub expires_at: Timestamp,
    pub closed_at: Option<Timestamp>,
    /// Present if it was closed, and not in order.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub abandoned: Option<Cause>,
    /// The devices it covers, each with the bindings it may call. It never widens.
    pub devices: BTreeMap<DeviceId, Vec<(CapabilityId, ResourceId)>>,
    pub subscriptions: BTreeMap<SubscriptionId, Subscription>,
    /// They outlast the session, for as long as it is remembered.
    #[serde(default, skip_serializing_if = "Unanswered::is_empty")]
    pub unanswered: Unanswered,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subscription {
    pub selectors: Vec<Selector>,
    pub rate_hz: Option<f64>,
    /// How many event streams have carried it. Each numbers its events in a range of its own.
    pub attachments: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SessionChange {
    Open(Box<Session>),
    Renew(SessionId),
    Close(SessionId),
    Subscribe(SessionId, SubscriptionId, Subscription),
    Unsubscribe(SessionId, SubscriptionId),
    /// An event stream takes these subscriptions over from any earlier stream.
    Attach(SessionId, Vec<SubscriptionId>),
    /// Closes it, and its outputs go to their safe state.
    Abandon(SessionId, Cause),
    /// Changes the principal's note of a call, in whichever of its sessions has that.
    Note(SessionId, CallEvent),
}

impl Session {
    /// The same receipt, as one of this session's.
    pub fn claim(&self, mut receipt: Receipt) -> Receipt {
        receipt.session_id = self.id.clone();
        receipt.vendor.fabric.labels = self.labels.clone();
        receipt
    }

    /// The time it has left, or why it has none.
    pub fn remaining(&self, now: Timestamp) -> Result<Duration, MhsError> {
        if let Some(closed_at) = self.closed_at {
            let message = format!("the session was closed at {closed_at}");
            return Err(MhsError::new(Code::SessionClosed, message));
        }
        if now >= self.expires_at {
            let message = format!("the session expired at {}", self.expires_at);
            return Err(MhsError::new(Code::SessionExpired, message));
        }
        Ok(self.expires_at.since(now))
    }

    /// How it was closed. It means nothing until it has been.
    pub fn end(&self) -> End {
        self.abandoned.clone().map_or(End::InOrder, End::Abandoned)
    }

    pub fn state(&self, now: Timestamp) -> SessionState {
        match self.remaining(now) {
            Ok(remaining) => SessionState::RemainingMs(millis(remaining)),
            Err(_) if self.closed_at.is_some() => SessionState::Closed(self.end()),
            Err(_) => SessionState::Expired,
        }
    }

    pub fn ends_at(&self) -> Timestamp {
        self.closed_at.unwrap_or(self.expires_at)
    }

    fn renew(&mut self, now: Timestamp) {
        let end = now.plus(Duration::from_secs(self.ttl_s));
        self.expires_at = end.min(self.opened_with.expires_at.unwrap_or(end));
    }
}

/// The refusal for a session that does not exist or is another principal's.
pub fn unknown_session() -> MhsError {
    MhsError::new(Code::SessionUnknown, "this principal has no such session")
}

/// The refusal of a token that is narrower than the one that opened a session.
pub fn out_of_scope() -> MhsError {
    let message = "the session was opened with a token whose scopes are wider than this one's";
    MhsError::new(Code::ScopeInsufficient, message)
}

/// What a change did, so that a store can follow it.
#[derive(Debug)]
pub struct Changed {
    pub session: Arc<Session>,
    pub forgotten: Vec<SessionId>,
}

#[derive(Clone, Debug, Default)]
pub struct Sessions(BTreeMap<SessionId, Arc<Session>>);

impl Sessions {
    pub fn get(&self, id: &SessionId) -> Option<&Arc<Session>> {
        self.0.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Session>> {
        self.0.values()
    }

    pub fn ids(&self) -> impl Iterator<Item = &SessionId> {
        self.0.keys()
    }

    pub fn live_of(&self, principal: &str, now: Timestamp) -> impl Iterator<Item = &Arc<Session>> {
        let own = self.iter().filter(move |it| it.principal.id == principal);
        own.filter(move |it| it.closed_at.is_none() && it.expires_at > now)
    }

    /// Applies a change at `now`. A refused change alters nothing.
    pub fn apply(&mut self, change: SessionChange, now: Timestamp) -> Result<Changed, MhsError> {
        match change {
            SessionChange::Open(session) => self.open(*session, now),
            SessionChange::Renew(id) => self.alter(&id, now, |session| {
                session.renew(now);
                Ok(())
            }),
            SessionChange::Close(id) => self.close(&id, None, now),
            SessionChange::Abandon(id, cause) => self.close(&id, Some(cause), now),
            SessionChange::Subscribe(id, subscription_id, subscription) => {
                self.alter(&id, now, |session| {
                    if session.subscriptions.len() >= MAX_SUBSCRIPTIONS {
                        let message =
                            format!("a session holds at most {MAX_SUBSCRIPTIONS} subscriptions");
                        return Err(MhsError::new(Code::SubscriptionLimit, message));
                    }
                    session.subscriptions.insert(subscription_id, subscription);
                    Ok(())
                })
            }
            SessionChange::Unsubscribe(id, subscription_id) => self.alter(&id, now, |session| {
                let removed = session.subscriptions.remove(&subscription_id);
                removed.map(drop).ok_or_else(unknown_subscription)
            }),
            SessionChange::Note(id, event) => self.note(&id, event, now),
            SessionChange::Attach(id, subscription_ids) => self.alter(&id, now, |session| {
                for subscription_id in &subscription_ids {
                    if let Some(subscription) = session.subscriptions.get_mut(subscription_id) {
                        subscription.attachments = subscription.attachments.saturating_add(1);
                    }
                }
                Ok(())
            }),
        }
    }

    fn open(&mut self, mut session: Session, now: Timestamp) -> Result<Changed, MhsError> {
        let forgotten = self.to_forget(now);
        if self.0.len() - forgotten.len() >= MAX_SESSIONS {
            let message = format!("the endpoint already has {MAX_SESSIONS} live sessions");
            return Err(MhsError::new(Code::ConnectionLimit, message).reason("session_limit"));
        }
        for id in &forgotten {
            self.0.remove(id);
        }
        session.renew(now);
        let session = Arc::new(session);
        self.0.insert(session.id.clone(), session.clone());
        Ok(Changed { session, forgotten })
    }

    fn note(
        &mut self,
        id: &SessionId,
        event: CallEvent,
        now: Timestamp,
    ) -> Result<Changed, MhsError> {
        let own = self.0.get(id).ok_or_else(unknown_session)?;
        let has_note = |it: &&Arc<Session>| {
            it.unanswered.command_id(&event.digest, now).is_some()
                && it.principal.id == own.principal.id
        };
        let mut session = Session::clone(self.iter().find(has_note).unwrap_or(own));
        session.unanswered.apply(event, now);
        let session = Arc::new(session);
        self.0.insert(session.id.clone(), session.clone());
        Ok(Changed {
            session,
            forgotten: Vec::new(),
        })
    }

    fn close(
        &mut self,
        id: &SessionId,
        abandoned: Option<Cause>,
        now: Timestamp,
    ) -> Result<Changed, MhsError> {
        self.alter(id, now, |session| {
            (session.closed_at, session.abandoned) = (Some(now), abandoned);
            session.subscriptions.clear();
            Ok(())
        })
    }

    fn to_forget(&self, now: Timestamp) -> Vec<SessionId> {
        let grace = if self.0.len() < MAX_SESSIONS {
            REMEMBER_ENDED
        } else {
            Duration::ZERO
        };
        self.iter()
            .filter(|session| session.ends_at().plus(grace) <= now)
            .map(|session| session.id.clone())
            .collect()
    }

    fn alter(
        &mut self,
        id: &SessionId,
        now: Timestamp,
        change: impl FnOnce(&mut Session) -> Result<(), MhsError>,
    ) -> Result<Changed, MhsError> {
        let slot = self.0.get_mut(id).ok_or_else(unknown_session)?;
        slot.remaining(now)?;
        let mut session = Session::clone(slot);
        change(&mut session)?;
        *slot = Arc::new(session);
        Ok(Changed {
            session: slot.clone(),
            forgotten: Vec::new(),
        })
    }
}

impl FromIterator<Session> for Sessions {
    fn from_iter<I: IntoIterator<Item = Session>>(sessions: I) -> Self {
        Self(
            sessions
                .into_iter()
                .map(|session| (session.id.clone(), Arc::new(session)))
                .collect(),
        )
    }
}

/// The refusal for a subscription that does not exist or is another session's.
pub fn unknown_subscription() -> MhsError {
    MhsError::new(
        Code::SessionUnknown,
        "this session has no such subscription",
    )
    .reason("subscription_unknown")
    .remedy("Use the id that `mhs.subscribe` returned in this session.")
}

#[cfg(test)]
mod tests {
    use fabric_schemas::principal::PrincipalKind;

    use super::*;

    fn at(seconds: u64) -> Timestamp {
        Timestamp::from_ms(seconds * 1000)
    }

    fn open(sessions: &mut Sessions, now: Timestamp) -> Changed {
        let session = Session {
            id: SessionId::generate(),
            principal: Principal::new("agent:a", PrincipalKind::Agent),
            opened_with: Credential {
                expires_at: Some(now.plus(Duration::from_secs(25))),
                ..Credential::default()
            },
            responsible: None,
            labels: Labels::default(),
            mode: Mode::Simulated,
            ttl_s: 10,
            expires_at: Timestamp::default(),
            closed_at: None,
            abandoned: None,
            client: None,
            devices: BTreeMap::new(),
            subscriptions: BTreeMap::new(),
            unanswered: Default::default(),
        };
        sessions
            .apply(SessionChange::Open(Box::new(session)), now)
            .unwrap()
    }

    #[test]
    fn only_a_live_session_can_be_renewed() {
        let mut sessions = Sessions::default();
        let id = open(&mut sessions, at(0)).session.id.clone();
        let renewed = sessions
            .apply(SessionChange::Renew(id.clone()), at(9))
            .unwrap();
        assert_eq!(renewed.session.expires_at, at(19));
        let late = sessions.apply(SessionChange::Renew(id), at(19));
        assert_eq!(late.unwrap_err().code, Code::SessionExpired);
    }

    #[test]
    fn no_heartbeat_carries_a_session_past_its_token() {
        let mut sessions = Sessions::default();
        let id = open(&mut sessions, at(0)).session.id.clone();
        let ends = [9, 18, 24].map(|seconds| {
            let renewed = sessions.apply(SessionChange::Renew(id.clone()), at(seconds));
            renewed.unwrap().session.expires_at
        });
        assert_eq!(ends, [at(19), at(25), at(25)]);
    }

    #[test]
    fn an_ended_session_is_remembered_for_an_hour() {
        let mut sessions = Sessions::default();
        let id = open(&mut sessions, at(0)).session.id.clone();
        sessions
            .apply(SessionChange::Close(id.clone()), at(1))
            .unwrap();
        assert!(open(&mut sessions, at(3600)).forgotten.is_empty());
        assert_eq!(open(&mut sessions, at(3601)).forgotten, [id]);
    }
}
