//! `x-fabric.sessions.find`: a session to go on in where none can be opened.

use fabric_access::session::Session;
use fabric_facade::methods::{FindSession, FoundSession};
use fabric_facade::{AdminRequest, Handler};
use fabric_schemas::CapabilityId;
use fabric_schemas::MhsError;

use super::Member;

fn covers(session: &Session, wanted: &FindSession) -> bool {
    session.devices.iter().any(|(device, bindings)| {
        let is_bound = |wanted: &CapabilityId| bindings.iter().any(|(class, _)| class == wanted);
        wanted.device_id.as_ref().is_none_or(|id| id == device)
            && wanted.capability_id.as_ref().is_none_or(is_bound)
    })
}

/// It answers from this member's own copy of the state, so it needs no quorum.
impl Handler<FindSession> for Member {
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
