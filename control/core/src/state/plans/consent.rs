//! One approval for a whole plan. The plan keeps its operators' sign-offs, and each gated step gets
//! a permit of its own on the strength of them.

use std::sync::Arc;

use fabric_access::permit::PermitRequest;
use fabric_schemas::receipt::input_digest;
use fabric_schemas::{MhsError, SessionId};

use super::{Attempt, Consent, PlanEntry, PlanProgress};
use crate::state::{Approval, Effects, Outcome, RowKey, Signoff, State};

impl PlanEntry {
    pub fn awaits_approval(&self) -> bool {
        self.is_queued()
            && self.spec.approval.is_some()
            && !matches!(self.progress.consent, Consent::Given(_))
    }

    pub(in crate::state) fn signoffs(&self) -> &[Signoff] {
        match &self.progress.consent {
            Consent::Given(signoffs) => signoffs,
            _ => &[],
        }
    }

    /// Whether the request is for exactly the command that this attempt must send.
    fn is_approved_command(&self, attempt: &Attempt, asked: &PermitRequest) -> bool {
        let (plan, at, is_undo) = (&self.spec.plan, &attempt.at, attempt.is_undo);
        let step = &plan.steps[at.step];
        let Some(action) = step.action(is_undo).filter(|it| it.is_in_approval) else {
            return false;
        };
        let input = self
            .progress
            .in_scope(plan, at, is_undo, |it| it.input(action));
        let digest =
            input.map(|it| input_digest(&action.capability_id, action.resource.as_ref(), &it));
        step.device() == Some(&asked.subject.device_id) && digest == Ok(asked.subject.input_digest)
    }
}

impl State {
    pub(in crate::state) fn plan_in_session(&self, session: &SessionId) -> Option<&PlanEntry> {
        self.plans
            .values()
            .find(|it| it.spec.session.id == *session)
    }

    /// The sign-offs of the plan whose running step asks for this permit, if they stand for it.
    /// It evaluates the step's input, so it is for a proposer, and no part of applying an entry.
    pub fn signoffs_for_step(&self, asked: &PermitRequest) -> Option<&[Signoff]> {
        let entry = self.plan_in_session(asked.subject.session_id.as_ref()?)?;
        let is_covered = entry.signoffs().len() >= asked.approvers.into()
            && (entry.progress.running()).any(|it| entry.is_approved_command(it, asked));
        is_covered.then(|| entry.signoffs())
    }

    pub(super) fn ask_for_plan(
        &mut self,
        entry: &PlanEntry,
        approval: Approval,
        effects: &mut Effects,
    ) -> Result<Option<PlanProgress>, MhsError> {
        let is_due = entry.awaits_approval() && matches!(entry.progress.consent, Consent::NotAsked);
        if !is_due || self.ask(approval, effects)? != Outcome::Done {
            return Ok(None);
        }
        Ok(entry.progress.with(|it| it.consent = Consent::Asked))
    }

    pub(super) fn take_approval(
        &mut self,
        entry: &PlanEntry,
        effects: &mut Effects,
    ) -> Option<PlanProgress> {
        let asked = entry
            .spec
            .approval
            .as_ref()
            .filter(|_| entry.awaits_approval())?;
        let approval = self
            .approval_for(asked, self.time)
            .filter(|it| it.is_granted())?;
        let Approval {
            approval_id,
            approved_by,
            ..
        } = Approval::clone(approval);
        Arc::make_mut(&mut self.approvals).remove(&approval_id);
        effects.changed.insert(RowKey::Approval(approval_id));
        entry
            .progress
            .with(|it| it.consent = Consent::Given(approved_by))
    }

    /// From now on, each gated step that too few sign-offs remain for asks for itself.
    pub(in crate::state) fn withdraw_signoffs_from_plans(
        &mut self,
        operator: &str,
        effects: &mut Effects,
    ) {
        for (id, entry) in self.plans.clone().iter().filter(|(_, it)| it.is_live()) {
            let mut others = entry.signoffs().to_vec();
            others.retain(|signoff| signoff.by != operator);
            if others.len() < entry.signoffs().len()
                && let Some(progress) = entry
                    .progress
                    .with(|it| it.consent = Consent::Given(others))
            {
                self.set_progress(*id, progress, effects);
            }
        }
    }
}
