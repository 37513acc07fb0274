//! Callers and their sessions.

use std::borrow::Cow;
use std::sync::Arc;

use fabric_access::quota::{AuditEvent, Limit};
use fabric_access::session::{Session, SessionChange};
use fabric_access::{Caller, Standing};
use fabric_control_core::state::{Change, Outcome, Proposal, State};
use fabric_facade::methods::{FindSession, FoundSession};
use fabric_facade::sign_in::{AS_AGENT, OWN_HOST};
use fabric_facade::{AdminRequest, Handler};
use fabric_schemas::receipt::Receipt;
use fabric_schemas::secrets::token_hash;
use fabric_schemas::{CapabilityId, Code, MhsError, SessionId};
use serde_json::json;

use crate::recorder::{Recorder, unexpected_outcome};
use crate::runtime::{NoticeLog, Replica, Runtime};

const SUPERVISED: &str = "x-cap.labfabric.session_supervised.v1";
const ENDED: &str = "x-cap.labfabric.leases_ended.v1";

fn covers(session: &Session, wanted: &FindSession) -> bool {
    session.devices.iter().any(|(device, bindings)| {
        let is_bound = |wanted: &CapabilityId| bindings.iter().any(|(class, _)| class == wanted);
        wanted.device_id.as_ref().is_none_or(|id| id == device)
            && wanted.capability_id.as_ref().is_none_or(is_bound)
    })
}

pub struct Sessions {
    cluster: Arc<dyn Replica>,
    recorder: Recorder,
    notices: Arc<dyn NoticeLog>,
}

impl Sessions {
    pub fn new(runtime: &Runtime) -> Self {
        Self {
            cluster: runtime.cluster.clone(),
            recorder: Recorder::new(runtime.cluster.clone()),
            notices: runtime.notices.clone(),
        }
    }

    /// The session, live or ended.
    pub async fn find(&self, id: &SessionId) -> Result<Option<Arc<Session>>, MhsError> {
        let find = |state: &State| state.sessions.get(id).cloned();
        self.cluster.look_up(find).await
    }

    pub async fn authenticate(&self, token: &str) -> Result<Caller, MhsError> {
        let lent = token.strip_suffix(AS_AGENT);
        let hash = token_hash(lent.unwrap_or(token));
        let knows = |state: &State| {
            state
                .access
                .tokens
                .contains_key(&hash)
                .then(|| state.access.clone())
        };
        let access = self.cluster.look_up(knows).await?;
        let access = access.ok_or_else(|| {
            MhsError::new(Code::Unauthenticated, "this facility has no such token")
        })?;
        let mut token = Cow::Borrowed(&access.tokens[&hash]);
        if lent.is_some() {
            let agent = token.principal.clone().into_agent(OWN_HOST);
            token.to_mut().principal = agent;
        }
        let token = &*token;
        let now = self.cluster.now();
        let mut caller = access.caller(token, self.cluster.state().directory, now);
        if let Some(sign_in) = &token.sign_in {
            if sign_in.signed_out {
                let error = MhsError::new(Code::Unauthenticated, "you have signed out");
                caller = Err(error.reason("signed_out").remedy("Sign in again."));
            } else if let Ok(caller) = &mut caller
                && sign_in.confirmation.good_until <= now
            {
                caller.standing = Standing::Due;
            }
        }
        if let Err(error) = &caller {
            let notice = AuditEvent::Refusal {
                method: "authenticate".to_owned(),
                device_id: None,
                capability_id: None,
                command_id: None,
                session_id: None,
                error: error.clone().detail("token_id", &token.token_id),
            };
            self.notices.note(&token.principal, notice);
            self.notices.stored().await;
        }
        caller
    }

    pub async fn change(&self, change: SessionChange) -> Result<Arc<Session>, MhsError> {
        let opens = matches!(change, SessionChange::Open(_));
        // Only later writes read a note, so no other member need have applied it.
        let is_note = matches!(change, SessionChange::Note(..));
        let receipt = match &change {
            SessionChange::Open(session) => self.supervision_receipt(session),
            SessionChange::Close(id) | SessionChange::Abandon(id, _) => self.closing_receipt(id),
            _ => None,
        };
        let proposal = match receipt {
            Some(receipt) => Proposal::recorded(Change::Session(change), &receipt),
            None => Proposal::new(self.cluster.new_id(), Change::Session(change)),
        };
        let outcome = match is_note {
            true => self.cluster.write(&proposal).await?,
            false => self.cluster.write_everywhere(&proposal).await?,
        };
        let Outcome::Session(session) = outcome else {
            return Err(unexpected_outcome());
        };
        if opens {
            let (state, by) = (self.cluster.state(), &session.principal);
            let live = state.sessions.live_of(&by.id, state.time).count();
            self.notices
                .check_soft_limit(&state, by, Limit::Sessions, live);
        }
        Ok(session)
    }

    /// The record of who answers for a session on R3 equipment.
    fn supervision_receipt(&self, session: &Session) -> Option<Receipt> {
        let devices: Vec<_> = session.devices.keys().collect();
        let input = json!({"responsible": session.responsible.as_ref()?, "device_ids": devices});
        let receipt = self.recorder.receipt(&session.principal, SUPERVISED, input);
        Some(session.claim(receipt))
    }

    /// The record of the leases that end because their session is closed, if it has any.
    fn closing_receipt(&self, id: &SessionId) -> Option<Receipt> {
        let state = self.cluster.state();
        let leases = state.leases_in(std::slice::from_ref(id), self.cluster.now());
        let session = state.sessions.get(id).filter(|_| !leases.is_empty())?;
        let input = json!({"leases": leases, "reason": "their session was closed"});
        let receipt = self.recorder.receipt(&session.principal, ENDED, input);
        Some(session.claim(receipt))
    }
}

/// It answers from this member's own copy of the state, so it needs no quorum.
impl Handler<FindSession> for Sessions {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        wanted: FindSession,
    ) -> Result<FoundSession, MhsError> {
        let caller = request.caller;
        let state = self.cluster.state();
        let found = (state
            .sessions
            .live_of(&caller.principal.id, self.cluster.now()))
        .filter(|it| it.opened_with.token_id == caller.credential().token_id)
        .filter(|it| covers(it, &wanted))
        .filter(|it| {
            state
                .plans
                .values()
                .all(|plan| plan.spec.session.id != it.id)
        })
        .max_by_key(|it| it.expires_at);
        let session_id = found.map(|it| it.id.clone());
        Ok(FoundSession { session_id })
    }
}
