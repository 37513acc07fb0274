//! Commands that outlast their answer.

use fabric_proto::bench::{BenchCall, OperationSummary};
use fabric_schemas::manifest::Verb;
use fabric_schemas::receipt::Status;
use fabric_schemas::stop::recordable_reason;
use fabric_schemas::{CapabilityId, Code, DeviceId, MhsError, OperationId, json};
use serde::{Deserialize, Serialize};

use super::call::{Coverage, benches};
use super::{InSession, Outcome, delegated};

pub async fn get(call: &InSession<'_>) -> Outcome {
    if let Some(of_plan) = delegated::offer(call, None).await {
        return of_plan;
    }
    route(call, |operation_id| BenchCall::GetOperation {
        principal: call.caller.principal.clone(),
        operation_id,
    })
    .await
}

pub async fn cancel(call: &InSession<'_>) -> Outcome {
    if let Some(of_plan) = delegated::offer(call, None).await {
        return of_plan;
    }
    if call.caller.credential().scopes.is_some() {
        check_scope(call).await?;
    }
    // A cancel makes things safer, so a reason that cannot be read does not hold it up.
    let given = call
        .params
        .get("x-fabric")
        .and_then(|it| it["reason"].as_str());
    route(call, |operation_id| BenchCall::CancelOperation {
        principal: call.caller.principal.clone(),
        reason: given.map(recordable_reason),
        operation_id,
    })
    .await
}

/// A token may end only such work as it could have begun.
async fn check_scope(call: &InSession<'_>) -> Result<(), MhsError> {
    #[derive(Deserialize)]
    struct Work {
        device_id: DeviceId,
        capability_id: CapabilityId,
    }
    let receipt = get(call).await?;
    let is_in_scope = serde_json::from_str(receipt.get()).is_ok_and(|work: Work| {
        let (id, class) = (&work.device_id, &work.capability_id);
        let devices = call.endpoint.devices();
        let mut bindings =
            (devices.get(id).into_iter()).flat_map(|it| &it.description.capabilities);
        let binding = bindings.find(|it| it.capability_id == *class);
        let op = binding.map_or(Verb::Invoke, |it| it.required_right());
        call.caller.credential().allows(op, id, class.as_str())
    });
    let message = "the scopes of this token leave out what the operation does";
    (is_in_scope.then_some(())).ok_or_else(|| MhsError::new(Code::ScopeInsufficient, message))
}

pub async fn list(call: &InSession<'_>) -> Outcome {
    #[derive(Deserialize)]
    struct Params {
        state: Option<Status>,
    }
    #[derive(Serialize)]
    struct Listed {
        operations: Vec<OperationSummary>,
        #[serde(rename = "x-fabric")]
        coverage: Coverage,
    }
    let (Params { state }, device) = (call.params()?, call.named_device()?);
    let asked = match &device {
        Some(id) => benches([&call.covered(id)?.device_id]),
        None => benches(call.session.devices.keys()),
    };
    let list = |_: &_| BenchCall::ListOperations {
        session_id: call.session.id.clone(),
    };
    let answers = call.ask_each::<Vec<OperationSummary>>(asked, call.briefly(), list);
    let answers = answers.await.some()?;
    let coverage = answers.coverage();
    let mut operations: Vec<_> = answers.given.into_values().flatten().collect();
    operations.retain(|operation| {
        device.as_ref().is_none_or(|id| *id == operation.device_id)
            && state.is_none_or(|state| state == operation.state)
    });
    operations.sort_by_key(|operation| operation.accepted_at);
    Ok(json::to_raw(&Listed {
        operations,
        coverage,
    }))
}

/// Tries each bench that could have minted the id. Mostly that is one.
async fn route(call: &InSession<'_>, question: impl Fn(OperationId) -> BenchCall) -> Outcome {
    #[derive(Deserialize)]
    struct Params {
        operation_id: String,
    }
    let Params { operation_id } = call.params()?;
    let mut refusal = MhsError::new(
        Code::OperationUnknown,
        "this principal has no such operation",
    );
    let Ok(id) = operation_id.parse::<OperationId>() else {
        return Err(refusal);
    };
    let mut candidates = benches(call.endpoint.devices().keys());
    candidates.retain(|bench| id.may_belong_to(bench));
    for bench in &candidates {
        match call
            .endpoint
            .ask(bench, question(id.clone()), call.origin(), call.deadline)
            .await
        {
            Err(error) if error.code == Code::OperationUnknown => {}
            Err(error) => refusal = error,
            receipt => return receipt,
        }
    }
    Err(refusal)
}
