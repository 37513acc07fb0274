//! Commands that outlast their answer.

use fabric_facade::methods::{CancelOperation, GetOperation, ListOperations, OperationList};
use fabric_facade::{OperationAction, read_answer};
use fabric_proto::bench::{BenchCall, OperationSummary};
use fabric_schemas::manifest::Verb;
use fabric_schemas::stop::recordable_reason;
use fabric_schemas::{CapabilityId, Code, DeviceId, MhsError, OperationId, RawJson};
use serde::Deserialize;

use super::call::benches;
use super::{Answer, Call, Encoded, Serve};

impl Serve for GetOperation {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let id = self.operation_id.parse().map_err(|_| unknown_operation())?;
        match call
            .endpoint
            .plan_operation(call.caller, &id, OperationAction::Get)
            .await
        {
            Some(receipt) => Ok(receipt?.into()),
            None => receipt_at_bench(call, &id).await.map(Encoded::from_bench),
        }
    }
}

impl Serve for CancelOperation {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let id = self.operation_id.parse().map_err(|_| unknown_operation())?;
        let action = OperationAction::Cancel(call.deadline);
        if let Some(receipt) = call.endpoint.plan_operation(call.caller, &id, action).await {
            return Ok(receipt?.into());
        }
        if call.caller.credential().scopes.is_some() {
            check_scope(call, &id).await?;
        }
        let cancel = BenchCall::CancelOperation {
            principal: call.caller.principal.clone(),
            reason: self.additions.map(|it| recordable_reason(&it.reason)),
            operation_id: id.clone(),
        };
        route(call, &id, cancel).await.map(Encoded::from_bench)
    }
}

async fn receipt_at_bench(call: &Call<'_>, id: &OperationId) -> Result<RawJson, MhsError> {
    let get = BenchCall::GetOperation {
        principal: call.caller.principal.clone(),
        operation_id: id.clone(),
    };
    route(call, id, get).await
}

/// A token may end only such work as it could have begun.
async fn check_scope(call: &Call<'_>, id: &OperationId) -> Result<(), MhsError> {
    #[derive(Deserialize)]
    struct Work {
        device_id: DeviceId,
        capability_id: CapabilityId,
    }
    let receipt = receipt_at_bench(call, id).await?;
    let is_in_scope = read_answer(&receipt).is_ok_and(|work: Work| {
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

impl Serve for ListOperations {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let call = &call.in_session()?;
        let Self {
            device_id: device,
            state,
        } = self;
        let asked = match &device {
            Some(id) => benches([&call.device(Some(id))?.device_id]),
            None => benches(call.session.devices.keys()),
        };
        let list = |_: &_| BenchCall::ListOperations {
            session_id: call.session.id.clone(),
        };
        let answers = call.ask_each::<Vec<OperationSummary>>(asked, call.brief_deadline(), list);
        let answers = answers.await.some()?;
        let coverage = answers.coverage();
        let mut operations: Vec<_> = answers.given.into_values().flatten().collect();
        operations.retain(|operation| {
            device.as_ref().is_none_or(|id| *id == operation.device_id)
                && state.is_none_or(|state| state == operation.state)
        });
        operations.sort_by_key(|operation| operation.accepted_at);
        Ok(OperationList {
            operations,
            coverage,
        }
        .into())
    }
}

/// Tries each bench that could have minted the id. Mostly that is one.
async fn route(
    call: &Call<'_>,
    id: &OperationId,
    question: BenchCall,
) -> Result<RawJson, MhsError> {
    let mut refusal = unknown_operation();
    let mut candidates = benches(call.endpoint.devices().keys());
    candidates.retain(|bench| id.may_belong_to(bench));
    for bench in &candidates {
        match call
            .endpoint
            .ask(bench, question.clone(), call.origin(), call.deadline)
            .await
        {
            Err(error) if error.code == Code::OperationUnknown => {}
            Err(error) => refusal = error,
            Ok(receipt) => return receipt.try_into(),
        }
    }
    Err(refusal)
}

fn unknown_operation() -> MhsError {
    MhsError::new(
        Code::OperationUnknown,
        "this principal has no such operation",
    )
}
