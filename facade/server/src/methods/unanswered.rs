//! `x-fabric.sessions.note`: what lets any member tell a call from the repeat of an unanswered one.

use fabric_access::session::SessionChange;
use fabric_access::unanswered::CallEvent;
use fabric_schemas::json;

use super::{InSession, Outcome};

pub async fn note(call: &InSession<'_>) -> Outcome {
    let event: CallEvent = call.params()?;
    call.authority()?;
    let change = SessionChange::Note(call.session.id.clone(), event);
    let session = call.endpoint.change_session(change).await?;
    let first = (session.unanswered).command_id(&event.digest, call.endpoint.now());
    Ok(json::to_raw(&serde_json::json!({"command_id": first})))
}
