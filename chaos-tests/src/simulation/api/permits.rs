//! From a request for a permit, through an operator's decision, to the permit.

use std::rc::Rc;
use std::time::Duration;

use fabric_access::permit::{Permit, PermitRequest, PermitSubject};
use fabric_control_core::state::{
    Approval, ApprovalChange, Change, DECIDE_WITHIN, Outcome, Signoff,
};
use fabric_proto::bench::BenchCall;
use fabric_proto::reply::StopEpoch;
use fabric_schemas::custody::OperatorNote;
use fabric_schemas::manifest::Mode;
use fabric_schemas::receipt::{ApprovalEntry, ConsentMethod, input_digest};
use fabric_schemas::{ApprovalId, CapabilityId, Code, MhsError, PermitId, ResourceId};
use serde_json::{Value, json};

use crate::facility::Device;
use crate::simulation::cluster::Cluster;
use crate::simulation::member::Member;
use crate::simulation::received::{Received, Served, device_id, patience};

const REQUESTED: &str = "x-cap.labfabric.approval_requested.v1";
const DECIDED: &str = "x-cap.labfabric.approval_decided.v1";
const PERMIT_LASTS: Duration = Duration::from_secs(120);

pub fn list(member: &Member) -> Value {
    let state = member.cluster.state();
    let pending = state
        .live_approvals(member.cluster.time())
        .filter(|it| it.is_pending());
    json!({"approvals": pending.collect::<Vec<_>>()})
}

pub async fn request(member: &Rc<Member>, received: &Received, device: Device) -> Served {
    let cluster = &member.cluster;
    cluster.authority()?;
    let petition = petition(member, received, device).await?;
    let (state, now) = (cluster.state(), cluster.time());
    let approval_id = match state.approval_for(&petition, now) {
        Some(approval) if approval.is_granted() => return issue(cluster, received, approval).await,
        Some(approval) => approval.approval_id.clone(),
        None => {
            let id: ApprovalId = cluster.world.new_id();
            let approval = Box::new(Approval {
                approval_id: id.clone(),
                petition,
                requested_at: now,
                expires_at: now.plus(DECIDE_WITHIN),
                approved_by: Vec::new(),
                denied: None,
            });
            let receipt = cluster.receipt(&received.caller.principal, REQUESTED, json!(approval));
            cluster
                .enact(Change::Approval(ApprovalChange::Ask(approval)), &receipt)
                .await?;
            id
        }
    };
    Err(
        MhsError::new(Code::ApprovalRequired, "it awaits an operator")
            .detail("approval_id", approval_id),
    )
}

async fn petition(
    member: &Rc<Member>,
    received: &Received,
    device: Device,
) -> Result<PermitRequest, MhsError> {
    let capability_id = CapabilityId::literal(CapabilityId::CONFIGURE);
    let resource = ResourceId::literal("output");
    let input = received.params["input"].clone();
    let preview = BenchCall::Preview {
        device_id: device_id(device),
        capability_id: capability_id.clone(),
        resource: resource.clone(),
        input: input.clone(),
    };
    let deadline = received.arrived + patience(&received.request);
    let epoch = member
        .call_bench(&device.host().name(), preview, received.arrived, deadline)
        .await?;
    Ok(PermitRequest {
        subject: PermitSubject {
            principal: received.caller.principal.id.clone(),
            session_id: Some(received.session().id.clone()),
            device_id: device_id(device),
            input_digest: input_digest(&capability_id, Some(&resource), &input),
            capability_id,
            resource: Some(resource),
            stop_epoch: StopEpoch::try_from(epoch)?.epoch,
        },
        input,
        summary: String::new(),
        hazards: Vec::new(),
        mode: Mode::Simulated,
        risk_class: Default::default(),
        approvers: 1,
        grant: None,
    })
}

async fn issue(cluster: &Cluster, received: &Received, approval: &Approval) -> Served {
    let id: PermitId = cluster.world.new_id();
    let consent = |signoff: &Signoff| ApprovalEntry {
        permit_id: id.clone(),
        principal: signoff.by.clone(),
        method: ConsentMethod::HumanClick,
        approved_at: signoff.at,
        evidence_ref: None,
    };
    let permit = Box::new(Permit {
        approvals: approval.approved_by.iter().map(consent).collect(),
        id: id.clone(),
        serial: 0,
        subject: approval.petition.subject.clone(),
        expires_at: cluster.time().plus(PERMIT_LASTS),
    });
    let granted = json!({ "permit_id": id });
    let receipt = cluster.receipt(
        &received.caller.principal,
        CapabilityId::PERMIT,
        granted.clone(),
    );
    let change = ApprovalChange::Issue(Some(approval.approval_id.clone()), permit);
    match cluster.enact(Change::Approval(change), &receipt).await? {
        Outcome::Done => Ok(granted),
        _ => Err(MhsError::new(
            Code::Overloaded,
            "another call has collected the approval",
        )),
    }
}

pub async fn decide(
    member: &Member,
    received: &Received,
    id: &ApprovalId,
    approve: bool,
) -> Served {
    let (cluster, by) = (&member.cluster, &received.caller.principal);
    let receipt = cluster.receipt(by, DECIDED, json!({"approval_id": id, "approve": approve}));
    let (by, at) = (by.id.clone(), cluster.time());
    let change = match approve {
        true => ApprovalChange::Approve(
            id.clone(),
            Signoff {
                by,
                at,
                receipt_id: receipt.receipt_id,
            },
        ),
        false => ApprovalChange::Deny(
            id.clone(),
            OperatorNote {
                by,
                at,
                reason: Default::default(),
            },
        ),
    };
    cluster.enact(Change::Approval(change), &receipt).await?;
    Ok(json!({ "approval_id": id }))
}
