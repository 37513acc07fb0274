//! Opening, renewing and closing a session.

use std::collections::BTreeMap;

use fabric_access::quota::Limit;
use fabric_access::session::{MAX_SUBSCRIPTIONS, Session, SessionChange};
use fabric_proto::bench::{BenchCall, SessionTally};
use fabric_schemas::manifest::Mode;
use fabric_schemas::owner::{Cause, Cut, MAX_CLIENT_BYTES};
use fabric_schemas::principal::WirePrincipal;
use fabric_schemas::secrets::redact;
use fabric_schemas::stop::recordable_reason;
use fabric_schemas::{CapabilityId, DeviceId, Digest, Name, OperationId, ResourceId};
use fabric_schemas::{Labels, MhsError, SessionId, Timestamp, json};
use serde::{Deserialize, Serialize};

use super::call::{Answers, Coverage, benches, invalid_param, only};
use super::commands::additions;
use super::discovery::FidelitySummary;
use super::{Call, InSession, Outcome, actor, permits, safety};
use fabric_access::rights::Wanted;

#[derive(Serialize)]
struct Opened<'a> {
    session_id: &'a SessionId,
    principal: WirePrincipal,
    #[serde(skip_serializing_if = "Option::is_none")]
    responsible: Option<&'a str>,
    mode: Mode,
    device_ids: Vec<&'a DeviceId>,
    granted: Vec<Granted<'a>>,
    ttl_s: u64,
    expires_at: Timestamp,
    safety_context: safety::Context,
    /// By device, for those that are simulated.
    fidelity_context: BTreeMap<&'a DeviceId, FidelitySummary>,
    limits: Limits,
    #[serde(rename = "x-fabric")]
    additions: Additions,
}

/// The `x-fabric` member of the params and of the result. A misspelt member is refused, because
/// a run whose labels were dropped cannot be labelled afterwards.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Additions {
    labels: Labels,
    #[serde(skip_serializing_if = "Option::is_none")]
    client: Option<String>,
}

impl Additions {
    fn of(call: &Call<'_>) -> Result<Self, MhsError> {
        if call.params.contains_key("labels") {
            let cause = r#"a session's labels go in "x-fabric": {"labels": {…}}"#;
            return Err(invalid_param("labels", cause));
        }
        let given: Self = additions(call)?;
        let fits = |it: &String| (1..=MAX_CLIENT_BYTES).contains(&it.len()) && redact(it) == *it;
        if !given.client.as_ref().is_none_or(fits) {
            let cause = format!("it takes 1 to {MAX_CLIENT_BYTES} bytes, and no token");
            return Err(invalid_param("x-fabric.client", &cause));
        }
        Ok(given)
    }
}

#[derive(Serialize)]
struct Granted<'a> {
    device_id: &'a DeviceId,
    capability_id: &'a CapabilityId,
    resource: &'a ResourceId,
}

#[derive(Serialize)]
struct Limits {
    max_open_operations: u32,
    max_subscriptions: usize,
    max_rate_per_s: u32,
}

#[derive(Serialize)]
struct Summary {
    commands: u64,
    completed: u64,
    rejected: u64,
    failed: u64,
    cancelled: u64,
    unknown: u64,
    /// Null unless the session's receipts stand in exactly one bench's chain.
    receipts_head: Option<Digest>,
    receipts_heads: BTreeMap<Name, Digest>,
    cancellation_pending: bool,
    operation_ids: Vec<OperationId>,
}

pub async fn open(call: &Call<'_>) -> Outcome {
    let additions = Additions::of(call)?;
    let scope = call
        .params::<Wanted>()?
        .scope(call.caller, &call.endpoint.devices())?;
    let session = Box::new(Session {
        id: SessionId::generate(),
        principal: call.caller.principal.clone(),
        opened_with: call.caller.credential().clone(),
        responsible: permits::responsible(call, &scope).await?,
        labels: additions.labels.clone(),
        mode: scope.mode,
        ttl_s: scope.ttl_s,
        expires_at: Timestamp::default(),
        closed_at: None,
        abandoned: None,
        client: additions.client.clone(),
        devices: scope.devices,
        subscriptions: BTreeMap::new(),
        unanswered: Default::default(),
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
            .map(move |(capability_id, resource)| Granted {
                device_id,
                capability_id,
                resource,
            })
    });
    let directory = call.endpoint.devices();
    let fidelity = |id| Some((id, FidelitySummary::of(directory.get(id)?)?));
    Ok(json::to_raw(&Opened {
        session_id: &session.id,
        principal: (&session.principal).into(),
        responsible: session.responsible.as_deref(),
        mode: session.mode,
        device_ids: session.devices.keys().collect(),
        granted: granted.collect(),
        ttl_s: session.ttl_s,
        expires_at: session.expires_at,
        safety_context,
        fidelity_context: session.devices.keys().filter_map(fidelity).collect(),
        limits: Limits {
            max_open_operations: call.caller.quota.threshold(Limit::Operations).hard,
            max_subscriptions: MAX_SUBSCRIPTIONS,
            max_rate_per_s: call.caller.quota.threshold(Limit::RequestRate).hard,
        },
        additions,
    }))
}

pub async fn heartbeat(call: &InSession<'_>) -> Outcome {
    #[derive(Serialize)]
    struct Renewed {
        expires_at: Timestamp,
        safety_context: safety::Context,
    }
    let renew = SessionChange::Renew(call.session.id.clone());
    let session = call.endpoint.change_session(renew).await?;
    let remaining_ms = actor(&session, call.endpoint.now())?.session_remaining_ms;
    let renewed = |_: &_| BenchCall::SessionRenewed {
        session_id: session.id.clone(),
        remaining_ms,
    };
    let told = call.ask_each::<()>(benches(session.devices.keys()), call.briefly(), renewed);
    let (_, safety_context) = tokio::join!(told, safety::context(call, &session));
    Ok(json::to_raw(&Renewed {
        expires_at: session.expires_at,
        safety_context,
    }))
}

pub async fn close(call: &InSession<'_>) -> Outcome {
    #[derive(Serialize)]
    struct Closed {
        closed_at: Option<Timestamp>,
        summary: Summary,
        #[serde(rename = "x-fabric")]
        notes: Notes,
    }
    #[derive(Serialize)]
    struct Notes {
        #[serde(flatten)]
        coverage: Coverage,
        /// Abandoned devices that have yet to confirm their safe state.
        unconfirmed: Vec<DeviceId>,
        /// Its outputs that were cut, if no command came afterwards to be refused for that.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        cuts: Vec<Cut>,
    }
    /// A misspelt `abandon` is refused: it must not leave an output on.
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Additions {
        abandon: Option<String>,
    }
    if call.params.contains_key("abandon") {
        let cause = r#"it goes in "x-fabric": {"abandon": "the reason"}"#;
        return Err(invalid_param("abandon", cause));
    }
    let (id, Additions { abandon }) = (call.session.id.clone(), additions(call)?);
    let close = match abandon {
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
        .ask_each(benches(session.devices.keys()), call.briefly(), closed)
        .await;
    Ok(json::to_raw(&Closed {
        closed_at: session.closed_at,
        summary: Summary::of(&tallies),
        notes: Notes {
            coverage: tallies.coverage(),
            cuts: (tallies.given.values())
                .flat_map(|it| it.cuts.clone())
                .collect(),
            unconfirmed: (tallies.given.into_values())
                .flat_map(|it| it.unconfirmed)
                .collect(),
        },
    }))
}

impl Summary {
    fn of(tallies: &Answers<SessionTally>) -> Self {
        let sum = |count: fn(&SessionTally) -> u64| {
            tallies
                .given
                .values()
                .map(count)
                .fold(0, u64::saturating_add)
        };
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
        Self {
            commands: sum(|tally| tally.commands),
            completed: sum(|tally| tally.completed),
            rejected: sum(|tally| tally.rejected),
            failed: sum(|tally| tally.failed),
            cancelled: sum(|tally| tally.cancelled),
            unknown: sum(|tally| tally.unknown),
            receipts_head: only(receipts_heads.values().copied()),
            receipts_heads,
            // A bench that did not hear of the close may still be running the session's work.
            cancellation_pending: !operation_ids.is_empty() || !tallies.missing.is_empty(),
            operation_ids,
        }
    }
}
