//! The facility's callers. Each call goes to one chosen process, and into the history.

use std::collections::BTreeMap;
use std::sync::Arc;

use fabric_facade::decode;
use fabric_schemas::{Code, MhsError, SessionId};
use parking_lot::Mutex;

use crate::facility::Host;
use crate::history::{Call, History};
use crate::request::{Command, Request};
use crate::testbed::{Holder, Reply, Testbed, persist};

/// Each has a standing session at the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Caller {
    Agent,
    /// The agent, in a session that holds every lease and always names it.
    LeaseHolder,
    Operator,
}

impl Caller {
    const ALL: [Self; 3] = [Self::Agent, Self::LeaseHolder, Self::Operator];

    fn of(request: &Request) -> Self {
        match request {
            Request::Command(Command { lease: Some(_), .. })
            | Request::Acquire(..)
            | Request::Release(_) => Self::LeaseHolder,
            Request::Command(_) | Request::Stop(_) | Request::Permit(..) | Request::Plan(_) => {
                Self::Agent
            }
            Request::Open(..) | Request::Close { .. } => Self::Agent,
            Request::SwitchOn(..) | Request::Bake(..) => Self::Agent,
            _ => Self::Operator,
        }
    }

    fn holder(self) -> Holder {
        match self {
            Self::Agent | Self::LeaseHolder => Holder::Agent,
            Self::Operator => Holder::Operator,
        }
    }
}

pub struct Callers<T> {
    facility: Arc<T>,
    sessions: BTreeMap<Caller, SessionId>,
    /// Those of the benches' own endpoints, which a restart ends.
    local_sessions: Mutex<BTreeMap<Host, SessionId>>,
    history: Arc<History>,
}

async fn open_session(
    facility: &impl Testbed,
    via: Host,
    caller: Caller,
) -> Result<SessionId, MhsError> {
    let reply = facility.send(via, caller.holder(), None, &Request::OpenStanding);
    decode(&reply.await.answer?["session_id"])
}

impl<T: Testbed> Callers<T> {
    pub async fn open(facility: Arc<T>, history: Arc<History>) -> anyhow::Result<Self> {
        let mut sessions = BTreeMap::new();
        for caller in Caller::ALL {
            let open = || async { Ok(open_session(&*facility, Host::Member(1), caller).await?) };
            sessions.insert(caller, persist(&*facility, open).await?);
        }
        Ok(Self {
            facility,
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
        let began = self.facility.now();
        let mut reply = self.send(session, via, &request).await;
        if (reply.answer.as_ref()).is_err_and(|error| error.code == Code::SessionUnknown)
            && !via.is_member()
        {
            self.local_sessions.lock().remove(&via);
            reply = self.send(session, via, &request).await;
        }
        let Reply { answer, arrived } = reply;
        let ended = self.facility.now();
        self.history.add(Call {
            receipt: answer.as_ref().ok().and_then(|result| decode(result).ok()),
            via,
            request,
            session: session.cloned(),
            began,
            arrived,
            ended,
            answer,
        })
    }

    pub async fn command(&self, via: Host, command: &Command) -> Arc<Call> {
        self.call(via, Request::Command(command.clone())).await
    }

    async fn send(&self, session: Option<&SessionId>, via: Host, request: &Request) -> Reply {
        let caller = Caller::of(request);
        let session = match session {
            None if request.needs_session() => match self.session(via, caller).await {
                Ok(standing) => Some(standing),
                Err(error) => {
                    return Reply {
                        answer: Err(error),
                        arrived: None,
                    };
                }
            },
            named => named.cloned(),
        };
        let holder = caller.holder();
        self.facility
            .send(via, holder, session.as_ref(), request)
            .await
    }

    async fn session(&self, via: Host, caller: Caller) -> Result<SessionId, MhsError> {
        if via.is_member() {
            return Ok(self.sessions[&caller].clone());
        }
        if let Some(session) = self.local_sessions.lock().get(&via) {
            return Ok(session.clone());
        }
        let session = open_session(&*self.facility, via, caller).await?;
        self.local_sessions.lock().insert(via, session.clone());
        Ok(session)
    }
}
