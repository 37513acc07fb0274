//! From a request, through operators' decisions, to a permit.

use std::sync::Arc;
use std::time::Duration;

use fabric_access::Caller;
use fabric_access::permit::{IssuedPermit, Permit, PermitRequest, PermitSubject};
use fabric_access::quota::Limit;
use fabric_control_core::acts::facility_mode;
use fabric_control_core::state::{
    APPROVAL_REQUESTED, Approval, ApprovalChange, Change, DECIDE_WITHIN, Outcome, Signoff,
    signature,
};
use fabric_evidence::signature::Meaning;
use fabric_facade::methods::{
    ApprovalList, ApprovalState, ApprovalView, Approver, DecideApproval, DecidedApproval,
    ListApprovals,
};
use fabric_facade::{AdminRequest, Handler};
use fabric_proto::bench::BenchCall;
use fabric_proto::reply::StopEpoch;
use fabric_schemas::manifest::RiskClass;
use fabric_schemas::principal::person_tag;
use fabric_schemas::receipt::{ApprovalEntry, ConsentMethod, Receipt, input_digest};
use fabric_schemas::{ApprovalId, CapabilityId, Code, MhsError, PermitId, Timestamp};
use serde_json::{Value, json};

use crate::recorder::Recorder;
use crate::runtime::{BenchLinks, NoticeLog, Replica, Runtime};

const DECIDED: &str = "x-cap.labfabric.approval_decided.v1";
/// What is asked for when an operator's own act needs a second person.
const CHANGE_OF_CONTROLS: &str = "x-cap.labfabric.change_of_controls.v1";

/// How often a call starts over, because another has collected or withdrawn its approval.
const MAX_ROUNDS: usize = 4;
/// If the bench has not said by then whether it was stopped, the decision goes ahead.
const ASK_BENCH_WITHIN: Duration = Duration::from_secs(2);

/// Why the requester has no permit yet, or will get none.
fn no_permit(approval: &Approval) -> MhsError {
    let id = &approval.approval_id;
    let error = match approval.denial() {
        Some(denial) => denial,
        None => {
            let missing =
                usize::from(approval.permit_request.approvers) - approval.approved_by.len();
            let whom = if missing == 1 {
                "an operator"
            } else {
                "two operators"
            };
            let message =
                format!("it awaits {whom}, who can run `labfabric approvals approve {id}`");
            MhsError::new(Code::ApprovalRequired, message).detail("approvals_missing", missing)
        }
    };
    error
        .detail("approval_id", id)
        .detail("expires_at", approval.expires_at)
}

/// An operator who denies must not take an error about an id to mean that nothing will happen.
fn late_denial(mut error: MhsError, approve: bool) -> MhsError {
    if approve || !error.has_reason("approval_unknown") {
        return error;
    }
    error.message = format!("your denial did not count: {}", error.message);
    error.remedy("If another operator approved it first, it may be acting now. Look at the device, and stop it if it must not.")
}

fn consents(signoffs: &[Signoff], permit_id: &PermitId) -> Vec<ApprovalEntry> {
    let consent = |signoff: &Signoff| ApprovalEntry {
        permit_id: permit_id.clone(),
        principal: signoff.by.clone(),
        method: match signoffs.len() {
            1 => ConsentMethod::HumanClick,
            _ => ConsentMethod::DualControl,
        },
        approved_at: signoff.at,
        evidence_ref: Some(signoff.receipt_id.to_string()),
    };
    signoffs.iter().map(consent).collect()
}

/// The approver's name and the person behind it, if an operator issued its token.
fn counts_as(signoff: &Signoff) -> Option<(String, String)> {
    let (name, holder) = (&signoff.by, signoff.holder.as_ref()?.to_string());
    let is_signed_in = person_tag(name).is_some();
    (!is_signed_in && *name != holder).then(|| (name.clone(), holder))
}

/// For a call that needs nobody's approval, the grant that allows it stands in.
fn consent_by_rule(
    permit_request: &PermitRequest,
    permit_id: &PermitId,
    now: Timestamp,
) -> ApprovalEntry {
    ApprovalEntry {
        permit_id: permit_id.clone(),
        principal: format!(
            "grant:{}",
            permit_request.grant.as_deref().unwrap_or_default()
        ),
        method: ConsentMethod::PolicyRule,
        approved_at: now,
        evidence_ref: None,
    }
}

#[derive(Clone)]
pub struct Approvals {
    cluster: Arc<dyn Replica>,
    recorder: Recorder,
    benches: Arc<dyn BenchLinks>,
    notices: Arc<dyn NoticeLog>,
}

impl Approvals {
    pub fn new(runtime: &Runtime) -> Self {
        Self {
            cluster: runtime.cluster.clone(),
            recorder: Recorder::new(runtime.cluster.clone()),
            benches: runtime.benches.clone(),
            notices: runtime.notices.clone(),
        }
    }

    pub async fn request_permit(
        &self,
        caller: &Caller,
        permit_request: PermitRequest,
        ttl: Duration,
    ) -> Result<IssuedPermit, MhsError> {
        for _ in 0..MAX_ROUNDS {
            let (state, now) = (self.cluster.state(), self.cluster.now());
            let issued = match state.approval_for(&permit_request, now) {
                _ if permit_request.approvers == 0 => {
                    self.issue(caller, &permit_request, None, &[], ttl).await?
                }
                None if let Some(signoffs) = state.signoffs_for_step(&permit_request) => {
                    self.issue(caller, &permit_request, None, signoffs, ttl)
                        .await?
                }
                Some(held) if held.is_granted() => {
                    let (id, signoffs) = (held.approval_id.clone(), &held.approved_by);
                    self.issue(caller, &permit_request, Some(id), signoffs, ttl)
                        .await?
                }
                Some(held) => return Err(no_permit(held)),
                None => self
                    .ask_operators(caller, &permit_request)
                    .await
                    .map(|()| None)?,
            };
            if let Some(issued) = issued {
                return Ok(issued);
            }
            self.cluster.catch_up().await?;
        }
        let message = "other calls keep collecting the approvals for this same request";
        Err(MhsError::new(Code::Overloaded, message))
    }

    /// For an act with which one operator could get around the rules that need two. It fails with
    /// the id of an approval until another person has given that, and then succeeds once.
    pub async fn require_second_person(
        &self,
        caller: &Caller,
        act: &str,
        particulars: Value,
    ) -> Result<(), MhsError> {
        let (class, by) = (
            CapabilityId::literal(CHANGE_OF_CONTROLS),
            &caller.principal.id,
        );
        // With the holder in it, the approver cannot collect it by issuing a token in the caller's name.
        let input = json!({"change": particulars, "by": caller.holder.to_string()});
        let permit_request = PermitRequest {
            subject: PermitSubject {
                principal: by.clone(),
                session_id: None,
                device_id: self.cluster.endpoint_id().control_device(),
                input_digest: input_digest(&class, None, &input),
                capability_id: class,
                resource: None,
                stop_epoch: 0,
            },
            input,
            summary: format!("{by} asks to {act}."),
            hazards: Vec::new(),
            mode: facility_mode(&self.cluster.state()),
            risk_class: RiskClass::default(),
            approvers: 1,
            grant: None,
            requester: Some(caller.holder.clone()),
        };
        let asking = self.request_permit(caller, permit_request, Duration::ZERO);
        asking.await.map(drop).map_err(|error| match error.code {
            Code::ApprovalRequired => error.remedy(format!(
                "It takes two people to {}. Repeat it within 5 minutes of the other's approval.",
                fabric_schemas::json::abridge(act, 400)
            )),
            _ => error,
        })
    }

    /// A request's receipts belong to the session that asked.
    fn in_session_of(&self, permit_request: &PermitRequest, receipt: Receipt) -> Receipt {
        let (state, id) = (
            self.cluster.state(),
            permit_request.subject.session_id.as_ref(),
        );
        match id.and_then(|id| state.sessions.get(id)) {
            Some(session) => session.claim(receipt),
            None => receipt,
        }
    }

    async fn ask_operators(
        &self,
        caller: &Caller,
        permit_request: &PermitRequest,
    ) -> Result<(), MhsError> {
        let (by, now) = (&caller.principal, self.cluster.now());
        let approval = Approval {
            approval_id: self.cluster.new_id(),
            permit_request: permit_request.clone(),
            requested_at: now,
            expires_at: now.plus(DECIDE_WITHIN),
            approved_by: Vec::new(),
            denied: None,
        };
        let receipt = self.in_session_of(
            permit_request,
            self.recorder.receipt(by, APPROVAL_REQUESTED, &approval),
        );
        self.recorder
            .commit(
                Change::Approval(ApprovalChange::Ask(Box::new(approval))),
                &receipt,
            )
            .await?;
        let state = self.cluster.state();
        let pending = state.pending_approvals_of(&by.id, now);
        self.notices
            .check_soft_limit(&state, by, Limit::Approvals, pending);
        Ok(())
    }

    /// None if the approval was collected or withdrawn meanwhile.
    async fn issue(
        &self,
        caller: &Caller,
        permit_request: &PermitRequest,
        approval_id: Option<ApprovalId>,
        signoffs: &[Signoff],
        ttl: Duration,
    ) -> Result<Option<IssuedPermit>, MhsError> {
        let (id, now) = (self.cluster.new_id::<PermitId>(), self.cluster.now());
        let permit = Permit {
            approvals: match signoffs {
                [] => vec![consent_by_rule(permit_request, &id, now)],
                _ => consents(signoffs, &id),
            },
            counts_as: signoffs.iter().filter_map(counts_as).collect(),
            id,
            serial: 0,
            subject: permit_request.subject.clone(),
            expires_at: now.plus(ttl),
        };
        let input = json!({
            "permit_id": permit.id,
            "approval_id": approval_id,
            "scope": permit.subject,
            "expires_at": permit.expires_at,
        });
        let receipt = self
            .recorder
            .receipt(&caller.principal, CapabilityId::PERMIT, input);
        let mut receipt = self.in_session_of(permit_request, receipt);
        permit.note_in(&mut receipt);
        let change = ApprovalChange::Issue(approval_id, Box::new(permit.clone()));
        if self
            .recorder
            .commit(Change::Approval(change), &receipt)
            .await?
            != Outcome::Done
        {
            return Ok(None);
        }
        let evidence = self.recorder.link_of(receipt.receipt_id).await;
        Ok(Some(IssuedPermit { permit, evidence }))
    }

    /// While the provider is down nobody can sign in. Two people with tokens must then be able to
    /// lift the need for it, so a change of controls takes a token's word.
    fn sign_in_to_spend(
        &self,
        caller: &Caller,
        approval: &Approval,
    ) -> Result<Option<Timestamp>, MhsError> {
        let is_exempt = caller.principal.person.is_none()
            && approval.permit_request.subject.capability_id == CHANGE_OF_CONTROLS;
        match is_exempt {
            true => Ok(None),
            false => self.cluster.state().sign_in_to_spend(caller),
        }
    }

    /// Only the bench knows of a stop whose receipt is not yet in the record.
    async fn was_stopped(&self, permit_request: &PermitRequest) -> bool {
        let subject = &permit_request.subject;
        let (Some(bench), Some(resource)) = (subject.device_id.bench(), &subject.resource) else {
            return false;
        };
        let preview = BenchCall::Preview {
            device_id: subject.device_id.clone(),
            capability_id: subject.capability_id.clone(),
            resource: resource.clone(),
            input: permit_request.input.clone(),
        };

        let reply = self.benches.call(&bench, preview, ASK_BENCH_WITHIN).await;
        match reply.and_then(StopEpoch::try_from) {
            Ok(now) => now.epoch != subject.stop_epoch,
            Err(error) => error.code == Code::EstopEngaged,
        }
    }
}

impl Handler<ListApprovals> for Approvals {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        _: ListApprovals,
    ) -> Result<ApprovalList, MhsError> {
        let (state, by) = (self.cluster.state(), &request.caller.principal);
        let pending = state
            .live_approvals(self.cluster.now())
            .filter(|it| it.is_pending());
        let shown =
            pending.filter(|it| by.is_operator() || it.permit_request.subject.principal == by.id);
        let approvals = shown.map(|it| {
            let allowed = state.check_approver(it, &by.id, Some(&request.caller.holder));
            view(it, allowed.err().map(|refusal| refusal.message.clone()))
        });
        let approvals = approvals.collect();
        Ok(ApprovalList { approvals })
    }
}

impl Handler<DecideApproval> for Approvals {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: DecideApproval,
    ) -> Result<DecidedApproval, MhsError> {
        let DecideApproval {
            approval_id: id,
            approve,
            reason,
        } = params;
        let (by, now) = (&request.caller.principal, self.cluster.now());
        self.cluster
            .look_up(|state| state.approvals.get(&id).map(drop))
            .await?;
        let asked = self.cluster.state().approval(&id, now).cloned();
        let asked = asked.map_err(|error| late_denial(error, approve))?;
        if approve && asked.is_pending() && self.was_stopped(&asked.permit_request).await {
            let message = format!("the device has been stopped since {id} was asked for");
            return Err(MhsError::new(Code::InvalidParams, message)
                .reason("approval_unknown")
                .remedy("After the reset, whoever still wants it must ask again."));
        }
        let mut input = json!({
            "approval_id": id,
            "approve": approve,
            "reason": reason,
            "scope": asked.permit_request.subject,
            "summary": asked.permit_request.summary,
        });
        if approve {
            input["signature"] = json!(signature(request.caller, Meaning::Approval, now));
        }
        let receipt = self.recorder.receipt(by, DECIDED, input);
        let change = if approve {
            let signoff = Signoff {
                by: by.id.clone(),
                at: now,
                receipt_id: receipt.receipt_id,
                holder: Some(request.caller.holder.clone()),
                signed_in_at: self.sign_in_to_spend(request.caller, &asked)?,
            };
            ApprovalChange::Approve(id.clone(), signoff)
        } else {
            ApprovalChange::Deny(
                id.clone(),
                self.recorder
                    .tag(request.caller, reason.unwrap_or_default()),
            )
        };
        self.recorder
            .commit(Change::Approval(change), &receipt)
            .await
            .map_err(|error| late_denial(error, approve))?;
        let is_pending =
            (self.cluster.state().approvals.get(&id)).is_some_and(|it| it.is_pending());
        let state = match (approve, is_pending) {
            (false, _) => ApprovalState::Denied,
            (true, true) => ApprovalState::Pending,
            (true, false) => ApprovalState::Approved,
        };
        Ok(DecidedApproval {
            approval_id: id,
            state,
            summary: asked.permit_request.summary.clone(),
        })
    }
}

fn view(approval: &Approval, refusal: Option<String>) -> ApprovalView {
    let approver = |it: &Signoff| Approver {
        by: it.by.clone(),
        at: it.at,
        receipt_id: it.receipt_id,
    };
    ApprovalView {
        approval_id: approval.approval_id.clone(),
        permit_request: approval.permit_request.clone(),
        requested_at: approval.requested_at,
        expires_at: approval.expires_at,
        approved_by: approval.approved_by.iter().map(approver).collect(),
        refusal,
    }
}
