//! The facility's callers. Each call goes to one chosen process, and into the history.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use fabric_access::session::MAX_TTL_S;
use fabric_facade::client::{Client, decode};
use fabric_schemas::{Code, MhsError, SessionId};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::facility::{Facility, Host};
use crate::history::{Call, History};
use crate::persist;
use crate::request::{Command, Request};

/// At a bench's own endpoint, each is that bench's operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Caller {
    Agent,
    /// The agent, in a session that holds every lease and always names it.
    Tenant,
    Operator,
}

impl Caller {
    const ALL: [Self; 3] = [Self::Agent, Self::Tenant, Self::Operator];

    fn of(request: &Request) -> Self {
        match request {
            Request::Command(Command { lease: Some(_), .. })
            | Request::Acquire(..)
            | Request::Release(_) => Self::Tenant,
            Request::Command(_) | Request::Stop(_) | Request::Permit(..) | Request::Plan(_) => {
                Self::Agent
            }
            Request::Open(..) | Request::Close { .. } => Self::Agent,
            Request::SwitchOn(..) | Request::Bake(..) => Self::Agent,
            _ => Self::Operator,
        }
    }

    fn holder(self) -> &'static str {
        match self {
            Self::Agent | Self::Tenant => "agent",
            Self::Operator => "operator",
        }
    }
}

pub struct Callers {
    clients: BTreeMap<(Host, Caller), Client>,
    sessions: BTreeMap<Caller, SessionId>,
    /// Those of the benches' own endpoints, which a restart ends.
    local_sessions: Mutex<BTreeMap<Host, SessionId>>,
    history: Arc<History>,
}

async fn open_session(client: &Client) -> Result<SessionId, MhsError> {
    let params = json!({"ttl_s": MAX_TTL_S});
    decode(&client.call("mhs.session.open", params).await?["session_id"])
}

impl Callers {
    pub async fn open(facility: &Facility, history: Arc<History>) -> anyhow::Result<Self> {
        let (mut clients, mut sessions) = (BTreeMap::new(), BTreeMap::new());
        for caller in Caller::ALL {
            for host in facility.size.hosts() {
                clients.insert((host, caller), facility.client(host, caller.holder())?);
            }
            let client = &clients[&(Host::Member(1), caller)];
            let session = persist(|| async move { Ok(open_session(client).await?) });
            sessions.insert(caller, session.await?);
        }
        Ok(Self {
            clients,
            sessions,
            local_sessions: Mutex::default(),
            history,
        })
    }

    /// It must be awaited to its end, or the history would lack a call that may have acted.
    pub async fn call(&self, via: Host, request: Request) -> Arc<Call> {
        self.call_in(None, via, request).await
    }

    /// [`Self::call`], in a session of the agent's that is not one of the standing ones.
    pub async fn call_in(
        &self,
        session: Option<&SessionId>,
        via: Host,
        request: Request,
    ) -> Arc<Call> {
        let began = Instant::now();
        let mut answer = self.send(session, via, &request).await;
        if (answer.as_ref()).is_err_and(|error| error.code == Code::SessionUnknown)
            && !via.is_member()
        {
            self.local_sessions.lock().remove(&via);
            answer = self.send(session, via, &request).await;
        }
        let ended = Instant::now();
        self.history.add(Call {
            receipt: answer.as_ref().ok().and_then(|result| decode(result).ok()),
            via,
            request,
            session: session.cloned(),
            began,
            ended,
            answer,
        })
    }

    pub async fn command(&self, via: Host, command: &Command) -> Arc<Call> {
        self.call(via, Request::Command(command.clone())).await
    }

    async fn send(
        &self,
        session: Option<&SessionId>,
        via: Host,
        request: &Request,
    ) -> Result<Value, MhsError> {
        let (caller, (method, mut params)) = (Caller::of(request), request.wire());
        if let Some(session) = session {
            params["session_id"] = json!(session);
        } else if request.needs_session() {
            params["session_id"] = json!(self.session(via, caller).await?);
        }
        self.clients[&(via, caller)].call(method, params).await
    }

    async fn session(&self, via: Host, caller: Caller) -> Result<SessionId, MhsError> {
        if via.is_member() {
            return Ok(self.sessions[&caller].clone());
        }
        if let Some(session) = self.local_sessions.lock().get(&via) {
            return Ok(session.clone());
        }
        let session = open_session(&self.clients[&(via, caller)]).await?;
        self.local_sessions.lock().insert(via, session.clone());
        Ok(session)
    }
}
