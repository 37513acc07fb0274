//! The sessions that the projection opens, each for one purpose and no more (TPT-036, TPT-048).

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::num::NonZeroU64;
use std::time::Duration;

use fabric_access::rights::CapabilitySelector;
use fabric_access::session::MAX_TTL_S;
use fabric_facade::methods::{
    CloseSession, FindSession, Heartbeat, MethodId, OpenSession, SessionAdditions, SessionHandle,
};
use fabric_facade::{IntoRequest, Readable, Request};
use fabric_schemas::labels::Labels;
use fabric_schemas::manifest::{Binding, Manifest};
use fabric_schemas::{CapabilityId, Code, DeviceId, MhsError, SessionId};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::describe::acts;
use super::{Presence, Projection};

const TTL_S: u64 = 3600;
/// Of a session that acts for a connected host. If the server is killed, its outputs go off within
/// this time. It outlasts a heartbeat that waits for a silent member, and an election after that.
const CONNECTED_TTL_S: u64 = 30;
const CONNECTED_HEARTBEAT: Duration = Duration::from_secs(5);
/// Of a session that acts for a host on HTTP. It outlasts a wait for an approval.
pub const VISIT_TTL_S: u64 = 1260;
/// A command renews such a session, unless that was done this recently.
const VISIT_HEARTBEAT: Duration = Duration::from_secs(60);
/// A heartbeat is a write to the cluster.
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(50);
/// Of one session, beside each other. One that hangs must not hold up the next.
const MAX_OPEN_HEARTBEATS: usize = 16;
/// Of one token. The one that was used longest ago makes way, if nothing depends on it.
const MAX_HELD: usize = 256;
/// How many sessions one call tries to retire.
const MAX_RETIRE_TRIES: usize = 16;
const AFTER_LAPSE: &str = "What that session had switched on may have gone off: mhs__safety shows. \
                           Call the tool again, which opens a new session.";

#[derive(Clone, PartialEq, Eq)]
pub struct Scope {
    device_ids: BTreeSet<DeviceId>,
    /// Empty: all that the token is granted.
    capabilities: Vec<CapabilityId>,
    ttl_s: u64,
    purpose: Purpose,
    /// How often it is renewed unasked, for as long as the server runs.
    heartbeat: Option<Duration>,
    labels: Labels,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Reading,
    Commanding,
    Reserving,
}

impl Scope {
    /// It can also ask for the safe state. It begins no work, so it needs nobody's approval.
    pub fn reading(device: &Manifest) -> Self {
        let measures = device
            .description
            .capabilities
            .iter()
            .filter(|it| !acts(it))
            .map(|it| it.capability_id.clone());
        let safe_state = CapabilityId::literal(CapabilityId::SAFE_STATE);
        Self {
            device_ids: [device.device_id.clone()].into(),
            capabilities: measures.chain([safe_state]).collect(),
            ttl_s: TTL_S,
            purpose: Purpose::Reading,
            heartbeat: None,
            labels: Labels::default(),
        }
    }

    /// It has one device, so that each output can be handed over by itself.
    pub fn commanding(device: &Manifest, binding: &Binding, presence: Presence) -> Self {
        let longest_ms = binding.constraints.max_duration_ms.unwrap_or_default();
        let longest_s = longest_ms.div_ceil(1000);
        let (ttl_s, heartbeat) = match (acts(binding), presence) {
            // A call begins with at least a third of the session left, which must outlast the work.
            (false, _) => ((3 * longest_s).max(TTL_S), None),
            (true, Presence::Stateless) => (
                (longest_s + 2 * VISIT_HEARTBEAT.as_secs()).max(VISIT_TTL_S),
                None,
            ),
            (true, Presence::Connected) => {
                let pause = feeding_pause(device).unwrap_or(CONNECTED_HEARTBEAT);
                (CONNECTED_TTL_S, Some(pause.min(CONNECTED_HEARTBEAT)))
            }
        };
        Self {
            device_ids: [device.device_id.clone()].into(),
            capabilities: vec![binding.capability_id.clone()],
            ttl_s: ttl_s.min(MAX_TTL_S),
            purpose: Purpose::Commanding,
            heartbeat,
            labels: Labels::default(),
        }
    }

    /// For a lease, which ends with its session, or for a plan.
    pub fn reserving(device_ids: BTreeSet<DeviceId>) -> Self {
        Self {
            device_ids,
            capabilities: Vec::new(),
            ttl_s: MAX_TTL_S,
            purpose: Purpose::Reserving,
            heartbeat: None,
            labels: Labels::default(),
        }
    }

    /// A plan's receipts have the labels of the session that submits it.
    pub fn labelled(self, labels: Labels) -> Self {
        Self { labels, ..self }
    }
}

fn feeding_pause(device: &Manifest) -> Option<Duration> {
    let watchdog_ms = device.description.watchdog_ms?;
    Some(Duration::from_millis(watchdog_ms / 3).max(SHORTEST_HEARTBEAT))
}

#[derive(Clone)]
struct HeldSession {
    id: SessionId,
    scope: Scope,
    renewed: Instant,
}

impl HeldSession {
    /// One with a heartbeat stays even if it has lapsed, so that the next command learns of that.
    fn has_time_left(&self) -> bool {
        self.scope.heartbeat.is_some() || self.renewed.elapsed().as_secs() < self.scope.ttl_s
    }
}

#[derive(Default)]
pub struct Sessions(Mutex<Pool>);

#[derive(Default)]
struct Pool {
    /// The one that was used last comes last.
    held: Vec<HeldSession>,
    has_ended: bool,
}

impl Sessions {
    /// Gives up all that are held. None is held from then on.
    pub fn end(&self) -> Vec<SessionId> {
        let mut pool = self.0.lock();
        pool.has_ended = true;
        pool.held.drain(..).map(|held| held.id).collect()
    }

    pub fn is_empty(&self) -> bool {
        !self.0.lock().held.iter().any(HeldSession::has_time_left)
    }

    pub fn commanding(&self) -> Vec<SessionId> {
        let pool = self.0.lock();
        let held = pool
            .held
            .iter()
            .filter(|it| it.scope.purpose == Purpose::Commanding);
        held.map(|it| it.id.clone()).collect()
    }

    pub fn covering(&self, device: &DeviceId) -> Option<SessionId> {
        let pool = self.0.lock();
        let covers = |it: &&HeldSession| it.has_time_left() && it.scope.device_ids.contains(device);
        pool.held.iter().rfind(covers).map(|it| it.id.clone())
    }

    pub fn forget(&self, id: &SessionId) {
        self.0.lock().held.retain(|it| it.id != *id);
    }

    fn holds(&self, id: &SessionId) -> bool {
        self.0.lock().held.iter().any(|it| it.id == *id)
    }

    /// A model may choose among these sessions, and bring no other. One that is not for commands
    /// lasts too long to own an output.
    pub fn own(&self, id: &str) -> Result<SessionId, MhsError> {
        let pool = self.0.lock();
        let held =
            (pool.held.iter()).find(|it| it.id == id && it.scope.purpose == Purpose::Commanding);
        held.map(|held| held.id.clone()).ok_or_else(|| {
            MhsError::new(
                Code::SessionUnknown,
                "this server did not open that session for commands",
            )
            .remedy("Leave session_id out.")
        })
    }

    fn find(&self, scope: &Scope) -> Option<HeldSession> {
        let mut pool = self.0.lock();
        pool.held.retain(HeldSession::has_time_left);
        let place = pool.held.iter().position(|it| it.scope == *scope)?;
        pool.held[place..].rotate_left(1);
        pool.held.last().cloned()
    }

    /// The session to use, or None if the host has gone. A permit is bound to its session, so of
    /// two that were opened at once for one scope, the first stays.
    fn keep(&self, opened: HeldSession) -> Option<SessionId> {
        let mut pool = self.0.lock();
        let rival = pool.held.iter().find(|it| it.scope == opened.scope);
        if rival.is_some() || pool.has_ended {
            return rival.map(|it| it.id.clone());
        }
        pool.held.push(opened);
        pool.held.last().map(|it| it.id.clone())
    }

    /// The one that was used longest ago, if the table is full.
    fn least_recently_used(&self) -> Option<HeldSession> {
        let pool = self.0.lock();
        pool.held
            .first()
            .filter(|_| pool.held.len() >= MAX_HELD)
            .cloned()
    }

    /// False if it has been used since it was the oldest.
    fn remove_oldest(&self, id: &SessionId) -> bool {
        let mut pool = self.0.lock();
        let is_oldest = pool.held.first().is_some_and(|it| it.id == *id);
        is_oldest.then(|| pool.held.remove(0)).is_some()
    }

    fn mark_renewed(&self, id: &SessionId, at: Instant) {
        let mut pool = self.0.lock();
        (pool.held.iter_mut().filter(|it| it.id == *id)).for_each(|it| it.renewed = at);
    }
}

pub fn has_lapsed(error: &MhsError) -> bool {
    use Code::{ModeMismatch, SessionClosed, SessionExpired, SessionUnknown};
    matches!(
        error.code,
        SessionExpired | SessionUnknown | SessionClosed | ModeMismatch
    )
}

impl Projection {
    /// `is_harmless`: it is wanted for a call that a member serves without a quorum.
    pub(super) async fn session(
        &self,
        scope: &Scope,
        is_harmless: bool,
    ) -> Result<SessionId, MhsError> {
        if let Some(HeldSession { id, renewed, .. }) = self.memory.sessions.find(scope) {
            let fresh_for = match scope.purpose {
                // A look or a cancel must not extend an output past the time that was stated.
                Purpose::Commanding if is_harmless => Duration::MAX,
                Purpose::Commanding => VISIT_HEARTBEAT,
                _ => Duration::from_secs(scope.ttl_s * 2 / 3),
            };
            let is_fresh = scope.heartbeat.is_some() || renewed.elapsed() < fresh_for;
            // After any other error it still has time left, and a read needs no quorum.
            if is_fresh || !self.renew(&id).await.is_err_and(|it| has_lapsed(&it)) {
                return Ok(id);
            }
        }
        match self.open(scope, is_harmless).await {
            Err(error) if is_harmless && error.code == Code::Unavailable => {
                let class =
                    (scope.capabilities.first()).filter(|_| scope.purpose == Purpose::Commanding);
                self.session_elsewhere(scope.device_ids.first(), class)
                    .await
                    .ok_or(error)
            }
            opened => opened,
        }
    }

    pub(super) async fn renew(&self, id: &SessionId) -> Result<(), MhsError> {
        let now = Instant::now();
        self.call_in(id, Heartbeat {}).await?;
        self.memory.sessions.mark_renewed(id, now);
        Ok(())
    }

    /// Sends heartbeats until the session has lapsed.
    async fn beat(&self, id: &SessionId, pause: Duration, goes_on: impl Fn() -> bool + Sync) {
        let ticks = stream::unfold(Duration::ZERO, |wait| async move {
            sleep(wait).await;
            Some(((), pause))
        });
        let beat = |()| self.call(Heartbeat {}.in_session(id));
        let beats = ticks
            .take_while(|()| std::future::ready(goes_on()))
            .map(beat);
        let has_ended =
            |beat: Result<_, _>| std::future::ready(beat.is_err_and(|it| has_lapsed(&it)));
        beats
            .buffer_unordered(MAX_OPEN_HEARTBEATS)
            .any(has_ended)
            .await;
    }

    /// Over HTTP a watchdog is fed only while a call waits, so that it notices a host that has gone.
    pub(super) async fn feed_watchdog(&self, device: &Manifest, session: &SessionId) -> Infallible {
        let is_fed =
            self.memory.presence == Presence::Connected && self.memory.sessions.holds(session);
        if let Some(pause) = feeding_pause(device).filter(|_| !is_fed) {
            self.beat(session, pause, || true).await;
        }
        std::future::pending().await
    }

    /// A live session that the token opened elsewhere. It serves one call: it is never held,
    /// renewed or closed from here.
    pub(super) async fn session_elsewhere(
        &self,
        device: Option<&DeviceId>,
        class: Option<&CapabilityId>,
    ) -> Option<SessionId> {
        let find = FindSession {
            device_id: device.cloned(),
            capability_id: class.cloned(),
        };
        self.call(find).await.ok()?.session_id
    }

    async fn open(&self, scope: &Scope, is_harmless: bool) -> Result<SessionId, MhsError> {
        // A switch-off or a read may pass the bound. The facility's limit on sessions still holds.
        if !self.make_room().await && !is_harmless {
            let message =
                format!("this host has {MAX_HELD} sessions, and the oldest own outputs or work");
            return Err(MhsError::new(Code::OperationLimit, message)
                .remedy("Switch an output off or hand one over, then call again."));
        }
        let renewed = Instant::now();
        let capabilities = scope.capabilities.iter().map(ToString::to_string);
        let open = OpenSession {
            device_ids: scope.device_ids.clone(),
            capabilities: capabilities.map(CapabilitySelector::Pattern).collect(),
            ttl_s: NonZeroU64::new(scope.ttl_s),
            additions: SessionAdditions {
                client: Some(self.memory.client.clone()),
                labels: scope.labels.clone(),
            },
            ..OpenSession::default()
        };
        let SessionHandle { session_id: id } = self.call(open.read_as()).await?;
        let held = HeldSession {
            id: id.clone(),
            scope: scope.clone(),
            renewed,
        };
        let kept = self.memory.sessions.keep(held);
        if kept.as_ref() != Some(&id) {
            self.discard(&id).await;
        } else if let Some(pause) = scope.heartbeat {
            let server = self.clone();
            tokio::spawn(async move {
                sleep(pause).await;
                server
                    .beat(&id, pause, || server.memory.sessions.holds(&id))
                    .await;
            });
        }
        kept.ok_or_else(|| MhsError::new(Code::TransportClosed, "the host has gone"))
    }

    /// Retires a session if the table is full. One that owns an output or work stays: a close
    /// would leave the output on, and an end to its heartbeats would switch it off.
    async fn make_room(&self) -> bool {
        let sessions = &self.memory.sessions;
        for _ in 0..MAX_RETIRE_TRIES {
            let Some(oldest) = sessions.least_recently_used() else {
                return true;
            };
            if self.is_needed(&oldest).await {
                // That counts as a use, so the next try is of another.
                sessions.find(&oldest.scope);
            } else if sessions.remove_oldest(&oldest.id) {
                self.discard(&oldest.id).await;
            }
        }
        sessions.least_recently_used().is_none()
    }

    /// True if that cannot be found out.
    async fn is_needed(&self, HeldSession { id, scope, .. }: &HeldSession) -> bool {
        match (scope.purpose, scope.device_ids.first()) {
            (Purpose::Reserving, _) => self.memory.leases.live_in(scope),
            (Purpose::Commanding, Some(device)) => {
                // Work first: what ends between the two questions then shows as an output.
                let is_idle = self.is_idle(id).await.unwrap_or(false);
                let output = self.output(device).await;
                !is_idle || !output.is_ok_and(|it| self.owner_of(it.as_ref()).as_ref() != Some(id))
            }
            _ => false,
        }
    }

    /// It is abandoned, so that an output that it has just come to own is not left on.
    async fn discard(&self, id: &SessionId) {
        let close = CloseSession::abandoning("the MCP server no longer needs the session");
        if let Err(error) = self.call_in(id, close).await {
            tracing::debug!(%error, "a session is left to expire");
        }
    }

    /// A session that has lapsed is forgotten, so that the next call opens another.
    pub(super) async fn call_in<T: Readable>(
        &self,
        session: &SessionId,
        request: impl IntoRequest<Result = T>,
    ) -> Result<T, MhsError> {
        let outcome = self.call(request.in_session(session)).await;
        outcome.map_err(|error| {
            if !has_lapsed(&error) {
                return error;
            }
            self.memory.sessions.forget(session);
            error.remedy(AFTER_LAPSE)
        })
    }

    /// For a call that may be made again: if its session has lapsed, it is, once, in a new one.
    pub(super) async fn call_within<T: Readable>(
        &self,
        scope: &Scope,
        request: Request<T>,
    ) -> Result<T, MhsError> {
        // A renewal, which needs a quorum, must not hold up a read or a cancel.
        let is_harmless = scope.purpose == Purpose::Reading
            || matches!(
                request.method,
                MethodId::GetOperation | MethodId::CancelOperation
            );
        let session = self.session(scope, is_harmless).await?;
        match self.call_in(&session, request.clone()).await {
            Err(error) if has_lapsed(&error) => {}
            outcome => return outcome,
        }
        self.call_in(&self.session(scope, is_harmless).await?, request)
            .await
    }

    /// For a method that needs a session, whichever it is. Unless the call `is_harmless`, it renews
    /// that session, so it gets none that may own an output.
    pub(super) async fn any_scope(&self, is_harmless: bool) -> Result<Scope, MhsError> {
        let latest = self
            .memory
            .sessions
            .0
            .lock()
            .held
            .iter()
            .rfind(|it| {
                it.has_time_left() && (is_harmless || it.scope.purpose != Purpose::Commanding)
            })
            .map(|it| it.scope.clone());
        if let Some(scope) = latest {
            return Ok(scope);
        }
        let ids = self.device_ids().await?;
        let first = ids.first().ok_or_else(|| {
            MhsError::new(Code::CapabilityNotGranted, "this token may use no device")
        })?;
        Ok(Scope::reading(&self.manifest(first.as_str()).await?))
    }
}
