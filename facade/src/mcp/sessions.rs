//! The sessions that the projection opens, each for one purpose and no more (TPT-036, TPT-048).

use std::collections::BTreeSet;
use std::time::Duration;

use fabric_schemas::manifest::{Binding, Manifest};
use fabric_schemas::session::MAX_TTL_S;
use fabric_schemas::{CapabilityId, Code, DeviceId, MhsError, SessionId};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Projection;
use super::describe::{acts, stops};

const TTL_S: u64 = 3600;
/// Of one token. The one that was used longest ago makes way.
const MAX_HELD: usize = 256;

#[derive(Clone, PartialEq, Eq)]
pub struct Scope {
    device_ids: BTreeSet<DeviceId>,
    /// Empty: all that the token is granted.
    capabilities: Vec<CapabilityId>,
    ttl_s: u64,
    purpose: Purpose,
    /// A member without a quorum still serves what it is for.
    is_harmless: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Reading,
    Commanding,
    Reserving,
}

impl Scope {
    pub fn reading(device: &Manifest) -> Self {
        let measures = device
            .description
            .capabilities
            .iter()
            .filter(|it| !acts(it));
        Self {
            device_ids: [device.device_id.clone()].into(),
            capabilities: measures.map(|it| it.capability_id.clone()).collect(),
            ttl_s: TTL_S,
            purpose: Purpose::Reading,
            is_harmless: true,
        }
    }

    /// A call begins with at least a third of the session left, which must outlast the work.
    pub fn commanding(device: &Manifest, binding: &Binding) -> Self {
        let longest_s = binding
            .constraints
            .max_duration_ms
            .unwrap_or_default()
            .div_ceil(1000);
        Self {
            device_ids: [device.device_id.clone()].into(),
            capabilities: vec![binding.capability_id.clone()],
            ttl_s: (3 * longest_s).clamp(TTL_S, MAX_TTL_S),
            purpose: Purpose::Commanding,
            is_harmless: !acts(binding) || stops(device, binding),
        }
    }

    /// For a lease, which ends with its session, or for a plan.
    pub fn reserving(device_ids: BTreeSet<DeviceId>) -> Self {
        Self {
            device_ids,
            capabilities: Vec::new(),
            ttl_s: MAX_TTL_S,
            purpose: Purpose::Reserving,
            is_harmless: false,
        }
    }
}

#[derive(Clone)]
struct Held {
    id: SessionId,
    scope: Scope,
    renewed: Instant,
}

impl Held {
    fn has_time_left(&self) -> bool {
        self.renewed.elapsed().as_secs() < self.scope.ttl_s
    }
}

#[derive(Default)]
pub struct Sessions(Mutex<Pool>);

#[derive(Default)]
struct Pool {
    /// The one that was used last comes last.
    held: Vec<Held>,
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
        !self.0.lock().held.iter().any(Held::has_time_left)
    }

    pub fn commanding(&self) -> Vec<SessionId> {
        let pool = self.0.lock();
        let held = pool
            .held
            .iter()
            .filter(|it| it.scope.purpose == Purpose::Commanding);
        held.map(|it| it.id.clone()).collect()
    }

    /// A model may choose among these sessions, and bring no other.
    pub fn own(&self, id: &str) -> Result<SessionId, MhsError> {
        let pool = self.0.lock();
        let held = pool.held.iter().find(|held| held.id == id);
        held.map(|held| held.id.clone()).ok_or_else(|| {
            MhsError::new(
                Code::SessionUnknown,
                "this server did not open that session",
            )
            .remedy("Leave session_id out.")
        })
    }

    fn find(&self, scope: &Scope) -> Option<Held> {
        let mut pool = self.0.lock();
        pool.held.retain(Held::has_time_left);
        let place = pool.held.iter().position(|it| it.scope == *scope)?;
        pool.held[place..].rotate_left(1);
        pool.held.last().cloned()
    }

    /// The session to use, and one that is no longer held. A permit is bound to its session, so
    /// of two that were opened at once for one scope, the first stays.
    fn keep(&self, opened: Held) -> (Option<SessionId>, Option<Held>) {
        let mut pool = self.0.lock();
        let rival = pool.held.iter().find(|it| it.scope == opened.scope);
        if rival.is_some() || pool.has_ended {
            return (rival.map(|it| it.id.clone()), Some(opened));
        }
        let id = opened.id.clone();
        pool.held.push(opened);
        (
            Some(id),
            (pool.held.len() > MAX_HELD).then(|| pool.held.remove(0)),
        )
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
    pub(super) async fn session(&self, scope: &Scope) -> Result<SessionId, MhsError> {
        let (sessions, now) = (&self.memory.sessions, Instant::now());
        if let Some(Held { id, renewed, .. }) = sessions.find(scope) {
            if now - renewed < Duration::from_secs(scope.ttl_s * 2 / 3) {
                return Ok(id);
            }
            match self
                .call_in::<Value>(&id, "mhs.session.heartbeat", json!({}))
                .await
            {
                Ok(_) => sessions.mark_renewed(&id, now),
                Err(error) if has_lapsed(&error) => return self.open_or_borrow(scope).await,
                // It still has time left, and a read needs no quorum.
                Err(_) => {}
            }
            return Ok(id);
        }
        self.open_or_borrow(scope).await
    }

    async fn open_or_borrow(&self, scope: &Scope) -> Result<SessionId, MhsError> {
        match self.open(scope).await {
            Err(error) if scope.is_harmless && error.code == Code::Unavailable => {
                let class = scope
                    .capabilities
                    .first()
                    .filter(|_| scope.purpose == Purpose::Commanding);
                self.session_elsewhere(scope.device_ids.first(), class)
                    .await
                    .ok_or(error)
            }
            opened => opened,
        }
    }

    /// A live session that the token opened elsewhere. It serves one call: it is never held,
    /// renewed or closed from here.
    pub(super) async fn session_elsewhere(
        &self,
        device: Option<&DeviceId>,
        class: Option<&CapabilityId>,
    ) -> Option<SessionId> {
        #[derive(Deserialize)]
        struct Found {
            session_id: Option<SessionId>,
        }
        let params = json!({"device_id": device, "capability_id": class});
        let found = self.call::<Found>("x-fabric.sessions.find", params).await;
        found.ok()?.session_id
    }

    async fn open(&self, scope: &Scope) -> Result<SessionId, MhsError> {
        #[derive(Deserialize)]
        struct Opened {
            session_id: SessionId,
        }
        let renewed = Instant::now();
        let open = |capabilities: &[CapabilityId]| {
            let params = json!({"device_ids": scope.device_ids, "capabilities": capabilities, "ttl_s": scope.ttl_s});
            self.call::<Opened>("mhs.session.open", params)
        };
        let opened = match open(&scope.capabilities).await {
            // The right to read a device need not come from one of its measurements.
            Err(error)
                if error.code == Code::CapabilityNotGranted
                    && scope.purpose == Purpose::Reading =>
            {
                open(&[]).await
            }
            opened => opened,
        };
        let (id, scope) = (opened?.session_id, scope.clone());
        let (kept, surplus) = self.memory.sessions.keep(Held { id, scope, renewed });
        if let Some(surplus) = surplus {
            self.retire(surplus).await;
        }
        kept.ok_or_else(|| MhsError::new(Code::TransportClosed, "the host has gone"))
    }

    /// Closes a session unless that would end work or a lease. Otherwise it is left to expire.
    async fn retire(&self, Held { id, scope, .. }: Held) {
        let is_idle = match scope.purpose {
            Purpose::Reading => true,
            Purpose::Commanding => (self.operations_in(&id).await).is_ok_and(|it| it.is_idle()),
            Purpose::Reserving => false,
        };
        if is_idle
            && let Err(error) = self
                .call_in::<Value>(&id, "mhs.session.close", json!({}))
                .await
        {
            tracing::debug!(%error, "a session is left to expire");
        }
    }

    /// A session that has lapsed is forgotten, so that the next call opens another.
    pub(super) async fn call_in<T: DeserializeOwned>(
        &self,
        session: &SessionId,
        method: &str,
        mut params: Value,
    ) -> Result<T, MhsError> {
        params["session_id"] = session.as_str().into();
        let outcome = self.call(method, params).await;
        outcome.map_err(|error| {
            if !has_lapsed(&error) {
                return error;
            }
            self.memory
                .sessions
                .0
                .lock()
                .held
                .retain(|it| it.id != *session);
            error.remedy("Nothing was sent. Call the tool again: it opens a new session.")
        })
    }

    /// For a call that may be made again: if its session has lapsed, it is, once, in a new one.
    pub(super) async fn call_within<T: DeserializeOwned>(
        &self,
        scope: &Scope,
        method: &str,
        params: Value,
    ) -> Result<T, MhsError> {
        let session = self.session(scope).await?;
        match self.call_in(&session, method, params.clone()).await {
            Err(error) if has_lapsed(&error) => {}
            outcome => return outcome,
        }
        self.call_in(&self.session(scope).await?, method, params)
            .await
    }

    /// For a method that needs a session, whichever it is.
    pub(super) async fn any_scope(&self) -> Result<Scope, MhsError> {
        let latest = self
            .memory
            .sessions
            .0
            .lock()
            .held
            .iter()
            .rfind(|it| it.has_time_left())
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
