//! `x-fabric.sessions.find`: a session to go on in where none can be opened.

use fabric_access::session::Session;
use fabric_facade::Errand;
use fabric_schemas::{CapabilityId, DeviceId};
use serde::Deserialize;
use serde_json::json;

use super::{Answer, Member, answer};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Wanted {
    device_id: Option<DeviceId>,
    capability_id: Option<CapabilityId>,
}

impl Wanted {
    fn is_met_by(&self, session: &Session) -> bool {
        session.devices.iter().any(|(device, bindings)| {
            let is_bound =
                |wanted: &CapabilityId| bindings.iter().any(|(class, _)| class == wanted);
            self.device_id.as_ref().is_none_or(|id| id == device)
                && self.capability_id.as_ref().is_none_or(is_bound)
        })
    }
}

impl Member {
    /// It answers from this member's own copy of the state, so it needs no quorum.
    pub(super) fn find_session(&self, errand: &Errand<'_>) -> Answer {
        let (wanted, caller) = (errand.params::<Wanted>()?, errand.caller);
        let state = self.cluster.state();
        let found = (state
            .sessions
            .live_of(&caller.principal.id, self.cluster.now()))
        .filter(|it| it.opened_with.token_id == caller.credential().token_id)
        .filter(|it| wanted.is_met_by(it))
        .filter(|it| {
            state
                .plans
                .values()
                .all(|plan| plan.spec.session.id != it.id)
        })
        .max_by_key(|it| it.expires_at);
        answer(json!({"session_id": found.map(|it| &it.id)}))
    }
}
