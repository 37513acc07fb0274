//! Requests for permits that await operators, and the permits that they become.

use std::sync::Arc;
use std::time::Duration;

use fabric_access::Holder;
use fabric_access::permit::{Permit, PermitRequest, PermitSubject};
use fabric_access::quota::Limit;
use fabric_access::session::unknown_session;
use fabric_schemas::custody::OperatorNote;
use fabric_schemas::{ApprovalId, Code, MhsError, ReceiptId, Timestamp};
use serde::{Deserialize, Serialize};

use super::limits::{DECISION_STANDS, MAX_APPROVALS, MAX_PERMITS};
use super::{Effects, Outcome, RowKey, State};

/// The class of the receipt of a request.
pub const APPROVAL_REQUESTED: &str = "x-cap.labfabric.approval_requested.v1";
/// How long operators have to decide.
pub const DECIDE_WITHIN: Duration = Duration::from_secs(15 * 60);
const RETRY_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Serialize, Deserialize)]
pub struct Approval {
    pub approval_id: ApprovalId,
    #[serde(flatten)]
    pub permit_request: PermitRequest,
    pub requested_at: Timestamp,
    pub expires_at: Timestamp,
    pub approved_by: Vec<Signoff>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub denied: Option<OperatorNote>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Signoff {
    pub by: String,
    pub at: Timestamp,
    pub receipt_id: ReceiptId,
    /// The person whom `by` counts as. Release 0.1.0 noted none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
    /// The time of the sign-in that it spends, if the facility requires one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signed_in_at: Option<Timestamp>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApprovalChange {
    Ask(Box<Approval>),
    Approve(ApprovalId, Signoff),
    Deny(ApprovalId, OperatorNote),
    /// Uses the approval up, if the permit needs one.
    Issue(Option<ApprovalId>, Box<Permit>),
}

impl Approval {
    pub fn is_granted(&self) -> bool {
        self.denied.is_none() && self.approved_by.len() >= self.permit_request.approvers.into()
    }

    pub fn is_pending(&self) -> bool {
        self.denied.is_none() && !self.is_granted()
    }

    /// What its requester is told, if it was denied.
    pub fn denial(&self) -> Option<MhsError> {
        let tag = self.denied.as_ref()?;
        let error = MhsError::new(Code::Forbidden, format!("it was denied {tag}"));
        let remedy = "Do not ask for the same again; act on the operator's reason.";
        Some(error.reason("approval_denied").remedy(remedy))
    }

    /// Neither a new session nor a stop lets a principal ask again for what it was denied.
    fn denies(&self, asked: &PermitSubject) -> bool {
        let own = &self.permit_request.subject;
        self.denied.is_some()
            && (&own.principal, &own.device_id, own.input_digest)
                == (&asked.principal, &asked.device_id, asked.input_digest)
    }

    /// Whether a stop voids it: it is for a command, and could still give a permit.
    fn is_stoppable(&self) -> bool {
        self.denied.is_none() && self.permit_request.subject.session_id.is_some()
    }
}

fn refuse(code: Code, reason: &str, message: String) -> MhsError {
    let remedy = "`labfabric approvals list` shows what awaits whom.";
    MhsError::new(code, message).reason(reason).remedy(remedy)
}

impl State {
    /// Those that have not expired, and whose session has not ended. A denial outlasts its session.
    pub fn live_approvals(&self, now: Timestamp) -> impl Iterator<Item = &Arc<Approval>> {
        self.approvals.values().filter(move |approval| {
            let session = approval.permit_request.subject.session_id.as_ref();
            // A plan asks for its approval before its session opens.
            let is_live = |id| {
                self.session_end(id) > now
                    || self.plan_in_session(id).is_some_and(|it| it.is_queued())
            };
            approval.expires_at > now && (approval.denied.is_some() || session.is_none_or(is_live))
        })
    }

    pub fn approval(&self, id: &ApprovalId, now: Timestamp) -> Result<&Arc<Approval>, MhsError> {
        let found = self.live_approvals(now).find(|it| it.approval_id == *id);
        found.ok_or_else(|| {
            let message =
                format!("{id} has expired, was used or voided by a stop, or was never asked for");
            refuse(Code::InvalidParams, "approval_unknown", message)
        })
    }

    /// The denial of the same act, or else the approval that was asked for with just this request.
    pub fn approval_for(
        &self,
        permit_request: &PermitRequest,
        now: Timestamp,
    ) -> Option<&Arc<Approval>> {
        let denial = (self.live_approvals(now)).find(|held| held.denies(&permit_request.subject));
        denial.or_else(|| {
            self.live_approvals(now).find(|held| {
                (&held.permit_request.subject, held.permit_request.approvers)
                    == (&permit_request.subject, permit_request.approvers)
            })
        })
    }

    /// Those that have not expired, and whose session has not ended.
    pub fn permits_of(&self, principal: &str, now: Timestamp) -> Vec<Permit> {
        let is_live = |permit: &&Permit| {
            let session = permit.subject.session_id.as_ref();
            permit.subject.principal == principal
                && permit.expires_at > now
                && session.is_some_and(|id| self.session_end(id) > now)
        };
        self.permits.iter().filter(is_live).cloned().collect()
    }

    pub fn pending_approvals_of(&self, principal: &str, now: Timestamp) -> usize {
        let own = self
            .live_approvals(now)
            .filter(|it| it.permit_request.subject.principal == principal);
        own.filter(|approval| approval.is_pending()).count()
    }

    pub(super) fn change_approval(
        &mut self,
        change: ApprovalChange,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        let approval = match change {
            ApprovalChange::Ask(approval) => return self.ask(*approval, effects),
            ApprovalChange::Issue(id, permit) => return self.issue(id, *permit, effects),
            ApprovalChange::Approve(id, signoff) => {
                let mut approval = self.undecided(&id, &signoff)?;
                if let (Some(holder), Some(at)) = (signoff.holder.clone(), signoff.signed_in_at) {
                    Arc::make_mut(&mut self.access).spend_sign_in(holder, at, self.time)?;
                    effects.changed.insert(RowKey::Access);
                }
                approval.approved_by.push(signoff);
                approval
            }
            ApprovalChange::Deny(id, tag) => Approval {
                denied: Some(tag),
                // Until the permit is collected, any operator may still deny it.
                ..Approval::clone(self.approval(&id, self.time)?)
            },
        };
        let expires_at = match approval.is_pending() {
            true => approval.expires_at,
            false => self.time.plus(DECISION_STANDS),
        };
        self.put_approval(
            Approval {
                expires_at,
                ..approval
            },
            effects,
        );
        Ok(Outcome::Done)
    }

    /// The approval, if this sign-off may be added to it.
    fn undecided(&self, id: &ApprovalId, signoff: &Signoff) -> Result<Approval, MhsError> {
        let approval = self.approval(id, self.time)?;
        let is_own = approval.permit_request.subject.principal == signoff.by;
        if !approval.is_pending() && !is_own {
            return Err(refuse(
                Code::InvalidParams,
                "already_decided",
                format!("{id} has been decided"),
            ));
        }
        self.check_approver(approval, &signoff.by, signoff.holder.as_ref())?;
        Ok(Approval::clone(approval))
    }

    pub(super) fn ask(
        &mut self,
        approval: Approval,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        let (now, asked) = (self.time, &approval.permit_request.subject);
        if self.approval_for(&approval.permit_request, now).is_some() {
            return Ok(Outcome::Unchanged);
        }
        let hard = self
            .access
            .quota(&asked.principal)
            .threshold(Limit::Approvals)
            .hard;
        if self.pending_approvals_of(&asked.principal, now) >= hard as usize {
            return Err(Limit::Approvals.refusal(&asked.principal, hard, RETRY_AFTER));
        }
        // An approval from before the device's latest stop is dropped: its permit would be refused.
        let stands = |held: &&Arc<Approval>| {
            let subject = &held.permit_request.subject;
            !held.is_stoppable()
                || subject.device_id != asked.device_id
                || subject.stop_epoch >= asked.stop_epoch
        };
        let standing: Vec<_> = self.live_approvals(now).filter(stands).cloned().collect();
        if standing.len() >= MAX_APPROVALS {
            let message = format!("the facility already has {MAX_APPROVALS} open approvals");
            return Err(MhsError::new(Code::Overloaded, message));
        }
        let standing = standing
            .into_iter()
            .map(|it| (it.approval_id.clone(), it))
            .collect();
        let former = std::mem::replace(&mut self.approvals, Arc::new(standing));
        let gone = former.keys().filter(|id| !self.approvals.contains_key(*id));
        effects.changed.extend(gone.cloned().map(RowKey::Approval));
        self.put_approval(approval, effects);
        Ok(Outcome::Done)
    }

    /// Drops the approvals for commands that a stop has overtaken.
    pub(super) fn void_approvals(
        &mut self,
        is_stopped: impl Fn(&PermitSubject) -> bool,
        effects: &mut Effects,
    ) {
        for (id, held) in self.approvals.clone().iter() {
            if held.is_stoppable() && is_stopped(&held.permit_request.subject) {
                Arc::make_mut(&mut self.approvals).remove(id);
                effects.changed.insert(RowKey::Approval(id.clone()));
            }
        }
    }

    /// The operator's token was revoked, perhaps because it was stolen. So their sign-offs no
    /// longer count, and the permits that rest on them end.
    pub(super) fn withdraw_signoffs(&mut self, operator: &str, effects: &mut Effects) {
        for held in self.approvals.clone().values() {
            if held
                .approved_by
                .iter()
                .any(|signoff| signoff.by == operator)
            {
                let mut approval = Approval::clone(held);
                approval
                    .approved_by
                    .retain(|signoff| signoff.by != operator);
                self.put_approval(approval, effects);
            }
        }
        self.withdraw_signoffs_from_plans(operator, effects);
        let permits = Arc::make_mut(&mut self.permits);
        permits.retain(|held| held.approvals.iter().all(|it| it.principal != operator));
        effects.changed.insert(RowKey::Permits);
    }

    fn put_approval(&mut self, approval: Approval, effects: &mut Effects) {
        let id = approval.approval_id.clone();
        effects.changed.insert(RowKey::Approval(id.clone()));
        Arc::make_mut(&mut self.approvals).insert(id, Arc::new(approval));
    }

    fn issue(
        &mut self,
        approval: Option<ApprovalId>,
        permit: Permit,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        let (now, serial) = (self.time, self.next_epoch()?);
        if let Some(id) = &permit.subject.session_id {
            self.sessions
                .get(id)
                .ok_or_else(unknown_session)?
                .remaining(now)?;
        }
        if let Some(id) = approval {
            // Of several calls that collect one approval, one gets the permit.
            if !self.approval(&id, now).is_ok_and(|held| held.is_granted()) {
                return Ok(Outcome::Unchanged);
            }
            Arc::make_mut(&mut self.approvals).remove(&id);
            effects.changed.insert(RowKey::Approval(id));
        } else {
            // A sign-off of its plan may have been withdrawn while this was on its way.
            let plan = (permit.subject.session_id.as_ref()).and_then(|id| self.plan_in_session(id));
            if plan.is_some_and(|it| it.signoffs().len() < permit.approvers()) {
                return Ok(Outcome::Unchanged);
            }
        }
        let permits = Arc::make_mut(&mut self.permits);
        permits.retain(|held| held.expires_at > now);
        let is_own = |held: &Permit| held.subject.principal == permit.subject.principal;
        if permits.iter().filter(|held| is_own(held)).count() >= MAX_PERMITS
            && let Some(oldest) = permits.iter().position(is_own)
        {
            permits.remove(oldest);
        }
        permits.push(Permit { serial, ..permit });
        effects.changed.insert(RowKey::Permits);
        Ok(Outcome::Done)
    }
}
