//! Opening, renewing and closing a session.

use std::collections::BTreeMap;

use fabric_access::quota::Limit;
use fabric_access::rights::{SessionRequest, only};
use fabric_access::session::{MAX_SUBSCRIPTIONS, Session, SessionChange};
use fabric_facade::clearance::actor;
use fabric_facade::invalid_param;
use fabric_facade::methods::{
    CloseNotes, CloseSession, ClosedSession, FidelitySummary, GrantedBinding, Heartbeat,
};
use fabric_facade::methods::{NoteCall, NotedCall, OpenSession, OpenedSession, RenewedSession};
use fabric_facade::methods::{SessionAdditions, SessionLimits, SessionSummary};
use fabric_proto::bench::{BenchCall, SessionTally};
use fabric_schemas::owner::{Cause, MAX_CLIENT_BYTES};
use fabric_schemas::secrets::redact;
use fabric_schemas::stop::recordable_reason;
use fabric_schemas::{DeviceId, MhsError, SessionId};

use super::call::{Answers, benches};
use super::{Answer, Call, Serve, permits, safety};

fn check_additions(call: &Call<'_>, given: &SessionAdditions) -> Result<(), MhsError> {
    if call.params.contains_key("labels") {
        let cause = r#"a session's labels go in "x-fabric": {"labels": {…}}"#;
        return Err(invalid_param("labels", cause));
    }
    let fits = |it: &String| (1..=MAX_CLIENT_BYTES).contains(&it.len()) && redact(it) == *it;
    if !given.client.as_ref().is_none_or(fits) {
        let cause = format!("it takes 1 to {MAX_CLIENT_BYTES} bytes, and no token");
        return Err(invalid_param("x-fabric.client", &cause));
    }
    Ok(())
}

impl Serve for OpenSession {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let additions = self.additions;
        check_additions(call, &additions)?;
        let request = SessionRequest {
            device_ids: self.device_ids,
            capabilities: self.capabilities,
            mode: self.mode,
            ttl_s: self.ttl_s,
        };
        let scope = request.scope(call.caller, &call.endpoint.devices())?;
        let session = Box::new(Session {
            responsible: permits::responsible(call, &scope).await?,
            labels: additions.labels.clone(),
            client: additions.client.clone(),
            ..scope.into_session(SessionId::generate(), call.caller)
        });
        // Asked first, so that a slow bench uses up none of the session's time.
        let safety_context = safety::context(call, &session).await;
        let session = call
            .endpoint
            .change_session(SessionChange::Open(session))
            .await?;
        let granted = session.devices.iter().flat_map(|(device_id, bindings)| {
            bindings
                .iter()
                .map(move |(capability_id, resource)| GrantedBinding {
                    device_id: device_id.clone(),
                    capability_id: capability_id.clone(),
                    resource: resource.clone(),
                })
        });
        let directory = call.endpoint.devices();
        let fidelity = |id: &DeviceId| Some((id.clone(), FidelitySummary::of(directory.get(id)?)?));
        Ok(OpenedSession {
            session_id: session.id.clone(),
            principal: (&session.principal).into(),
            responsible: session.responsible.clone(),
            mode: session.mode,
            device_ids: session.devices.keys().cloned().collect(),
            granted: granted.collect(),
            ttl_s: session.ttl_s,
            expires_at: session.expires_at,
            safety_context,
            fidelity_context: session.devices.keys().filter_map(fidelity).collect(),
            limits: SessionLimits {
                max_open_operations: call.caller.quota.threshold(Limit::Operations).hard,
                max_subscriptions: MAX_SUBSCRIPTIONS,
                max_rate_per_s: call.caller.quota.threshold(Limit::RequestRate).hard,
            },
            additions,
        }
        .into())
    }
}

impl Serve for Heartbeat {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let call = &call.in_session()?;
        let renew = SessionChange::Renew(call.session.id.clone());
        let session = call.endpoint.change_session(renew).await?;
        let remaining_ms = actor(&session, call.endpoint.now())?.session_remaining_ms;
        let renewed = |_: &_| BenchCall::SessionRenewed {
            session_id: session.id.clone(),
            remaining_ms,
        };
        let told = call.ask_each::<()>(
            benches(session.devices.keys()),
            call.brief_deadline(),
            renewed,
        );
        let (_, safety_context) = tokio::join!(told, safety::context(call, &session));
        Ok(RenewedSession {
            expires_at: session.expires_at,
            safety_context,
        }
        .into())
    }
}

impl Serve for CloseSession {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let call = &call.in_session()?;
        if call.params.contains_key("abandon") {
            let cause = r#"it goes in "x-fabric": {"abandon": "the reason"}"#;
            return Err(invalid_param("abandon", cause));
        }
        let id = call.session.id.clone();
        let close = match self.additions.and_then(|it| it.abandon) {
            Some(reason) => {
                let cause = Cause::new(recordable_reason(&reason));
                SessionChange::Abandon(id, cause.by(&call.caller.principal.id))
            }
            None => SessionChange::Close(id),
        };
        let session = call.endpoint.change_session(close).await?;
        let closed = |_: &_| BenchCall::SessionClosed {
            session_id: session.id.clone(),
            end: session.end(),
        };
        let tallies: Answers<SessionTally> = call
            .ask_each(
                benches(session.devices.keys()),
                call.brief_deadline(),
                closed,
            )
            .await;
        Ok(ClosedSession {
            closed_at: session.closed_at,
            summary: summary(&tallies),
            notes: CloseNotes {
                coverage: tallies.coverage(),
                cuts: (tallies.given.values())
                    .flat_map(|it| it.cuts.clone())
                    .collect(),
                unconfirmed: (tallies.given.into_values())
                    .flat_map(|it| it.unconfirmed)
                    .collect(),
            },
        }
        .into())
    }
}

impl Serve for NoteCall {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let call = &call.in_session()?;
        let Self(event) = self;
        call.authority()?;
        let change = SessionChange::Note(call.session.id.clone(), event);
        let session = call.endpoint.change_session(change).await?;
        let command_id = (session.unanswered).command_id(&event.digest, call.endpoint.now());
        Ok(NotedCall { command_id }.into())
    }
}

fn summary(tallies: &Answers<SessionTally>) -> SessionSummary {
    let receipts_heads: BTreeMap<_, _> = tallies
        .given
        .iter()
        .filter_map(|(bench, tally)| Some((bench.clone(), tally.receipts_head?)))
        .collect();
    let operation_ids: Vec<_> = tallies
        .given
        .values()
        .flat_map(|tally| tally.pending.clone())
        .collect();
    SessionSummary {
        commands: tallies.sum(|tally| tally.commands),
        completed: tallies.sum(|tally| tally.completed),
        rejected: tallies.sum(|tally| tally.rejected),
        failed: tallies.sum(|tally| tally.failed),
        cancelled: tallies.sum(|tally| tally.cancelled),
        unknown: tallies.sum(|tally| tally.unknown),
        receipts_head: only(receipts_heads.values().copied()),
        receipts_heads,
        // A bench that did not hear of the close may still be running the session's work.
        cancellation_pending: !operation_ids.is_empty() || !tallies.missing.is_empty(),
        operation_ids,
    }
}
