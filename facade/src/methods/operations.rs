//! Commands that outlast their answer.

use fabric_schemas::bench::{BenchCall, OperationSummary};
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, MhsError, OperationId, json};
use serde::{Deserialize, Serialize};

use super::call::{Coverage, benches};
use super::{InSession, Outcome};

pub async fn get(call: &InSession<'_>) -> Outcome {
    route(call, |operation_id| BenchCall::GetOperation {
        principal: call.caller.principal.clone(),
        operation_id,
    })
    .await
}

pub async fn cancel(call: &InSession<'_>) -> Outcome {
    route(call, |operation_id| BenchCall::CancelOperation {
        principal: call.caller.principal.clone(),
        operation_id,
    })
    .await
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
            .ask(bench, question(id.clone()), call.deadline)
            .await
        {
            Err(error) if error.code == Code::OperationUnknown => {}
            Err(error) => refusal = error,
            receipt => return receipt,
        }
    }
    Err(refusal)
}
