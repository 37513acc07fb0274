//! Methods whose state is the cluster's. The table says who may call them; the endpoint serves them.

use fabric_access::session::Session;

use super::{Call, InSession, Kind, Outcome, kind, not_found};
use fabric_facade::Errand;

pub async fn call(call: &Call<'_>) -> Outcome {
    pass_on(call, None).await
}

pub async fn in_session(call: &InSession<'_>) -> Outcome {
    pass_on(call, Some(&call.session)).await
}

async fn pass_on(call: &Call<'_>, session: Option<&Session>) -> Outcome {
    if kind(call.method) == Kind::Effect {
        call.authority()?;
    }
    (offer(call, session).await).unwrap_or_else(|| Err(not_found(call.method)))
}

/// None if it is not the endpoint's own to serve.
pub async fn offer(call: &Call<'_>, session: Option<&Session>) -> Option<Outcome> {
    let errand = Errand {
        method: call.method,
        caller: call.caller,
        session,
        params: &call.params,
        deadline: call.deadline,
    };
    call.endpoint.administer(errand).await
}
