//! Asking for a permit (SAFE-032), and for a person to answer for a session (SESS-003).

use std::time::Duration;

use fabric_access::permit::{
    IssuedPermit, MAX_APPROVED_INPUT_BYTES, MAX_PERMIT_TTL_S, PermitRequest, PermitSubject,
};
use fabric_access::rights::{self, SessionScope};
use fabric_facade::clearance::check_depth;
use fabric_facade::methods::{GrantedPermit, PermitScope, PermitTerms, RequestPermit};
use fabric_facade::{invalid_param, owner, refuse_tokens};
use fabric_proto::bench::BenchCall;
use fabric_proto::reply::StopEpoch;
use fabric_schemas::manifest::RiskClass;
use fabric_schemas::receipt::input_digest;
use fabric_schemas::{CapabilityId, Code, DeviceId, Digest, MhsError, ResourceId, json};
use serde_json::{Value, json};

use super::{Answer, Call, Serve};

const DEFAULT_TTL_S: u64 = 120;

impl Serve for RequestPermit {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let call = &call.in_session()?;
        let device = call.device(self.device_id.as_ref())?;
        let (caller, device_id, class) = (call.caller, &device.device_id, &self.capability_id);
        let named = self.resource.as_ref();
        let binding = rights::admit_command(caller, call.session, &device, class, named)?;
        let binding = binding.ok_or_else(|| {
            MhsError::new(
                Code::NotBound,
                format!("{device_id} has no such binding of {class}"),
            )
        })?;
        refuse_tokens(&call.params)?;
        let (input, digest) = shown_input(&self, &binding.resource)?;
        call.authority()?;

        // Nobody is asked to approve what the bench would refuse anyway.
        let preview = BenchCall::Preview {
            device_id: device_id.clone(),
            capability_id: class.clone(),
            resource: binding.resource.clone(),
            input: input.clone(),
        };
        let StopEpoch { epoch: stop_epoch } =
            call.ask(&owner(device_id)?, preview, call.deadline).await?;
        let session = &call.session.id;
        let permit_request =
            PermitRequest::for_command(caller, session, &device, binding, input, stop_epoch);
        let ttl_s = (self.ttl_s).map_or(DEFAULT_TTL_S, |asked| asked.get().min(MAX_PERMIT_TTL_S));
        let issued =
            call.endpoint
                .request_permit(caller, permit_request, Duration::from_secs(ttl_s));
        let IssuedPermit { permit, evidence } = issued.await?;
        let terms = PermitTerms {
            capability_id: class.clone(),
            resource: binding.resource.clone(),
            input_digest: digest,
            expires_at: permit.expires_at,
            single_use: true,
        };
        let scope = PermitScope {
            terms: terms.clone(),
            device_id: device_id.clone(),
            principal: caller.principal.id.clone(),
            session_id: call.session.id.clone(),
        };
        let granted = GrantedPermit {
            permit_id: permit.id,
            terms,
            scope,
            approvals: permit.approvals,
            evidence,
        };
        Ok(granted.into())
    }
}

/// The input that an operator will be shown, and its digest. A digest alone shows nothing.
fn shown_input(params: &RequestPermit, resource: &ResourceId) -> Result<(Value, Digest), MhsError> {
    let input = params.input.clone().unwrap_or_else(|| json!({}));
    check_depth(&input, 0)?;
    if json::canonical(&input).len() > MAX_APPROVED_INPUT_BYTES {
        let message = format!("an input for approval may take {MAX_APPROVED_INPUT_BYTES} bytes");
        return Err(MhsError::new(Code::PayloadTooLarge, message).remedy("Ask for it in parts."));
    }
    let digest = input_digest(&params.capability_id, Some(resource), &input);
    if params.input_digest.is_none_or(|claimed| claimed == digest) {
        return Ok((input, digest));
    }
    Err(match params.input {
        None => invalid_param("input", "an operator must see the input, so send it too"),
        Some(_) => {
            let cause =
                format!("the capability, the resource `{resource}` and the input give {digest}");
            invalid_param("input_digest", &cause).reason("input_digest_mismatch")
        }
    })
}

/// The person who answers for the session, if it acts on R3 equipment. That is the caller, if a
/// person. Otherwise it is the operator who approves the session: a name in a request proves nothing.
pub async fn responsible(
    call: &Call<'_>,
    scope: &SessionScope,
) -> Result<Option<String>, MhsError> {
    let (principal, Some(first)) = (&call.caller.principal, scope.hazardous.first()) else {
        return Ok(None);
    };
    if principal.is_person() {
        return Ok(Some(principal.id.clone()));
    }
    call.authority()?;
    let class = CapabilityId::literal(CapabilityId::SUPERVISE);
    let input = json!({"device_ids": scope.hazardous, "ttl_s": scope.ttl_s});
    let paths: Vec<_> = scope.hazardous.iter().map(DeviceId::path).collect();
    let permit_request = PermitRequest {
        subject: PermitSubject {
            principal: principal.id.clone(),
            session_id: None,
            device_id: first.clone(),
            input_digest: input_digest(&class, None, &input),
            capability_id: class,
            resource: None,
            stop_epoch: 0,
        },
        input,
        summary: format!(
            "{} asks to open a session on the R3 equipment {}. \
             Whoever approves it is its responsible person until it ends.",
            principal.id,
            paths.join(", ")
        ),
        hazards: Vec::new(),
        mode: scope.mode,
        risk_class: RiskClass::R3,
        approvers: 1,
        grant: None,
        requester: None,
    };
    let issued = call
        .endpoint
        .request_permit(call.caller, permit_request, Duration::ZERO)
        .await?;
    Ok(issued
        .permit
        .approvals
        .into_iter()
        .next()
        .map(|consent| consent.principal))
}
