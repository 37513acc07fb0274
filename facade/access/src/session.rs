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
use crate::share::{Holdings, Pool};
use crate::unanswered::{CallEvent, UnansweredCalls};

pub const MAX_TTL_S: u64 = 86_400;
pub const MAX_SUBSCRIPTIONS: usize = 64;
/// Live and ended sessions together. Ended ones make way first.
pub const MAX_SESSIONS: usize = 10_000;
pub const LIVE_SESSIONS: Pool = Pool {
    size: MAX_SESSIONS,
    reserve: 2500,
    small_share: 64,
};
/// Pairs of a stream and a device, in all subscriptions. A bench that is away refuses none.
pub const SUBSCRIBED_STREAMS: Pool = Pool {
    size: 262_144,
    reserve: 65_536,
    small_share: 4096,
};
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
    /// The devices that are simulated, whatever `mode` is. Only a plan's session has any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub simulated: Vec<DeviceId>,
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
    #[serde(default, skip_serializing_if = "UnansweredCalls::is_empty")]
    pub unanswered: UnansweredCalls,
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

    fn is_live(&self, now: Timestamp) -> bool {
        self.closed_at.is_none() && now < self.expires_at
    }

    fn subscribed_streams(&self) -> usize {
        let subscriptions = self.subscriptions.values();
        subscriptions.map(|it| it.selectors.len()).sum()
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
        own.filter(move |it| it.is_live(now))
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
                self.subscribe(&id, subscription_id, subscription, now)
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
        let live = self.iter().filter(|it| it.is_live(now));
        let live: Holdings = live.map(|it| (&it.principal, 1)).collect();
        if !live.has_room(&LIVE_SESSIONS, &session.principal) {
            let (who, total) = (&session.principal.id, live.total());
            let own = live.of(who);
            let message = format!("the endpoint has {total} live sessions, and {who} has {own}");
            return Err(MhsError::new(Code::ConnectionLimit, message)
                .reason("session_limit")
                .remedy("Close the sessions that you no longer need."));
        }
        let forgotten = self.to_forget(now);
        for id in &forgotten {
            self.0.remove(id);
        }
        session.renew(now);
        let session = Arc::new(session);
        self.0.insert(session.id.clone(), session.clone());
        Ok(Changed { session, forgotten })
    }

    fn subscribe(
        &mut self,
        id: &SessionId,
        subscription_id: SubscriptionId,
        subscription: Subscription,
        now: Timestamp,
    ) -> Result<Changed, MhsError> {
        let own = self.0.get(id).ok_or_else(unknown_session)?;
        own.remaining(now)?;
        if own.subscriptions.len() >= MAX_SUBSCRIPTIONS {
            let message = format!("a session holds at most {MAX_SUBSCRIPTIONS} subscriptions");
            return Err(MhsError::new(Code::SubscriptionLimit, message));
        }
        let (live, expired): (Vec<_>, Vec<_>) = (self.iter())
            .filter(|it| !it.subscriptions.is_empty())
            .partition(|it| it.is_live(now));
        let streams: Holdings = (live.iter())
            .map(|it| (&it.principal, it.subscribed_streams()))
            .collect();
        if !streams.has_room(&SUBSCRIBED_STREAMS, &own.principal) {
            let (who, total) = (&own.principal.id, streams.total());
            let own = streams.of(who);
            let message = format!("subscriptions cover {total} device streams, {own} for {who}");
            return Err(MhsError::new(Code::SubscriptionLimit, message));
        }
        // A session that has expired keeps its subscriptions for as long as it is remembered.
        let unused: usize = expired.iter().map(|it| it.subscribed_streams()).sum();
        let forgotten = match unused > SUBSCRIBED_STREAMS.size {
            true => expired.iter().map(|it| it.id.clone()).collect(),
            false => Vec::new(),
        };
        let changed = self.alter(id, now, |session| {
            session.subscriptions.insert(subscription_id, subscription);
            Ok(())
        })?;
        for id in &forgotten {
            self.0.remove(id);
        }
        Ok(Changed {
            forgotten,
            ..changed
        })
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

    /// In a full table, the principal with the most ended sessions loses them early. So one that
    /// opens and closes sessions without pause cannot flush out the notes of others' calls.
    fn to_forget(&self, now: Timestamp) -> Vec<SessionId> {
        let ended = || self.iter().filter(|it| !it.is_live(now));
        let crowding: Holdings = match self.0.len() >= MAX_SESSIONS {
            true => ended().map(|it| (&it.principal, 1)).collect(),
            false => Holdings::default(),
        };
        let largest = crowding.largest();
        ended()
            .filter(|it| {
                it.ends_at().plus(REMEMBER_ENDED) <= now || largest == Some(&it.principal.id)
            })
            .map(|it| it.id.clone())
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
    use std::collections::BTreeSet;

    use fabric_schemas::principal::PrincipalKind;

    use super::*;

    fn at(seconds: u64) -> Timestamp {
        Timestamp::from_ms(seconds * 1000)
    }

    fn session(principal: &str, kind: PrincipalKind, now: Timestamp) -> Session {
        Session {
            id: SessionId::generate(),
            principal: Principal::new(principal, kind),
            opened_with: Credential {
                expires_at: Some(now.plus(Duration::from_secs(25))),
                ..Credential::default()
            },
            responsible: None,
            labels: Labels::default(),
            mode: Mode::Simulated,
            ttl_s: 10,
            expires_at: Timestamp::default(),
            simulated: Vec::new(),
            closed_at: None,
            abandoned: None,
            client: None,
            devices: BTreeMap::new(),
            subscriptions: BTreeMap::new(),
            unanswered: Default::default(),
        }
    }

    fn open(sessions: &mut Sessions, now: Timestamp) -> Changed {
        let session = session("agent:a", PrincipalKind::Agent, now);
        sessions.open(session, now).unwrap()
    }

    /// Sessions that expire at second 10.
    fn many(principal: &str, count: usize) -> impl Iterator<Item = Session> {
        (0..count).map(move |_| Session {
            expires_at: at(10),
            ..session(principal, PrincipalKind::Agent, at(0))
        })
    }

    #[test]
    fn a_crowd_of_sessions_leaves_room_for_a_newcomer_and_a_full_table_for_an_operator() {
        let opens = |sessions: &mut Sessions, principal, kind| {
            sessions
                .open(session(principal, kind, at(0)), at(0))
                .is_ok()
        };
        let mut crowded: Sessions = many("flood", 7500).collect();
        assert!(!opens(&mut crowded, "flood", PrincipalKind::Agent));
        assert!(opens(&mut crowded, "modest", PrincipalKind::Agent));

        let mut full: Sessions = many("flood", MAX_SESSIONS).collect();
        assert!(!opens(&mut full, "modest", PrincipalKind::Agent));
        assert!(opens(&mut full, "operator", PrincipalKind::Operator));
    }

    #[test]
    fn a_full_table_forgets_the_ended_sessions_of_whoever_filled_it() {
        let ended = many("flood", MAX_SESSIONS - 1).chain(many("modest", 1));
        let mut sessions: Sessions = ended.collect();
        open(&mut sessions, at(11));
        let left = BTreeSet::from_iter(sessions.iter().map(|it| it.principal.id.as_str()));
        assert_eq!(left, ["agent:a", "modest"].into());
    }

    #[test]
    fn one_principal_cannot_subscribe_to_all_the_streams_that_an_endpoint_keeps() {
        let selector = Selector {
            stream: fabric_schemas::events::Stream::State,
            device_id: DeviceId::literal("mhs://demo/b1/psu"),
            resource_id: None,
            capability_id: None,
        };
        let subscribes = |sessions: &mut Sessions, principal, streams, now| {
            let opened = sessions.open(session(principal, PrincipalKind::Agent, now), now);
            let subscription = Subscription {
                selectors: vec![selector.clone(); streams],
                rate_hz: None,
                attachments: 0,
            };
            let id = opened.unwrap().session.id.clone();
            let changed = sessions.subscribe(&id, SubscriptionId::generate(), subscription, now);
            changed.map(|it| it.forgotten.len()).ok()
        };
        let (sessions, most) = (&mut Sessions::default(), 196_608);
        assert_eq!(subscribes(sessions, "flood", most, at(0)), Some(0));
        assert_eq!(subscribes(sessions, "flood", 1, at(0)), None);
        assert_eq!(subscribes(sessions, "modest", 1, at(0)), Some(0));
        assert_eq!(subscribes(sessions, "flood", most, at(20)), Some(0));
        assert_eq!(subscribes(sessions, "flood", 1, at(40)), Some(3));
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
