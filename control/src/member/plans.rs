//! The methods that submit, show and steer plans. The leader's `conductor` runs them.

mod casting;
mod conductor;
mod cuts;
mod decide;
mod outputs;
mod preflight;
mod receipt;
mod step;
mod tries;
mod view;

use std::time::Duration;

use fabric_access::Caller;
use fabric_access::quota::MAX_PRIORITY;
use fabric_access::session::Session;
use fabric_control_core::state::{
    Change, Outcome, Pause, PlanChange, PlanEntry, PlanSpec, unknown_plan,
};
use fabric_facade::methods::{
    CancelPlan, GetPlan, ListPlans, PausePlan, PlanList, PlanView, ResumePlan, RunPlan,
};
use fabric_facade::{AdminRequest, Handler, OperationAction, invalid_param};
use fabric_plan::PlanId;
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, Digest, MhsError, OperationId};
use serde_json::json;
use tokio::time::Instant;

use self::casting::Casting;
use super::{CATCH_UP_WITHIN, Member};

const SUBMITTED: &str = "x-cap.labfabric.plan_submitted.v1";
const PAUSED: &str = "x-cap.labfabric.plan_paused.v1";
const RESUMED: &str = "x-cap.labfabric.plan_resumed.v1";
pub(super) const CANCELLED: &str = "x-cap.labfabric.plan_cancelled.v1";

fn digest_of(run: &RunPlan) -> Result<Digest, MhsError> {
    match (run.plan.as_ref().map(Digest::of_json), run.composition_ref) {
        (Some(digest), Some(named)) if digest != named => {
            let cause = format!("the digest of `plan` is {digest}");
            Err(invalid_param("composition_ref", &cause))
        }
        (Some(digest), _) | (None, Some(digest)) => Ok(digest),
        (None, None) => Err(invalid_param("plan", "send the plan's document")),
    }
}

/// Whether `receipt` is of this very call.
fn answers(receipt: &Receipt, run: &RunPlan, caller: &Caller, digest: Digest) -> bool {
    let first = &receipt.vendor.fabric.input;
    let inputs = first["plan"]["inputs"].as_object();
    let mut inputs = inputs.cloned().unwrap_or_default();
    inputs.extend(run.inputs.clone());
    (receipt.principal.as_ref()).is_some_and(|it| it.id == caller.principal.id)
        && Digest::of_json(&first["plan"]) == digest
        && Digest::of_json(&first["inputs"]) == Digest::of_json(&inputs)
}

#[derive(Clone, Copy)]
enum Steering {
    Pause,
    Resume,
    Cancel,
}

/// As with a session, a narrower token of the same principal does not reach it.
fn may_reach(caller: &Caller, held: &PlanEntry) -> bool {
    let session = &held.spec.session;
    caller.principal.is_operator()
        || session.principal.id == caller.principal.id
            && caller.credential().includes(&session.opened_with)
}

impl Member {
    /// False if another call with the same id came first.
    async fn submit(
        &self,
        request: &AdminRequest<'_>,
        session: &Session,
        run: &RunPlan,
    ) -> Result<bool, MhsError> {
        (request.caller.quota).admit_priority(&request.caller.principal.id, run.priority)?;
        let (state, digest) = (self.cluster.state(), digest_of(run)?);
        let mut own = (state.plans.values()).filter(|held| may_reach(request.caller, held));
        let known = own.find(|held| held.spec.digest == digest);
        let document = (run.plan.as_ref()).or(known.map(|held| &held.spec.document));
        let document = document.ok_or_else(|| {
            invalid_param("composition_ref", "no listed plan has it; send `plan`")
        })?;
        let casting = Casting::of(document, &run.inputs, request.caller, session, &state)
            .and_then(Casting::sound)
            .map_err(casting::refusal)?;
        let spec = PlanSpec {
            priority: run.priority,
            ..casting.spec(run.command_id, document, request.caller, self.cluster.now())
        };
        let input = json!({
            "plan_id": spec.id,
            "name": spec.plan.name,
            "revision": spec.plan.revision,
            "composition_digest": digest,
            "inputs": spec.plan.inputs,
            "priority": spec.priority,
        });
        let receipt = self.account(&request.caller.principal, SUBMITTED, input);
        let change = Change::Plan(PlanChange::Submit(Box::new(spec)));
        match self.enact(change, &session.claim(receipt)).await {
            Err(error) if error.has_reason("no_quorum") => Err(in_doubt(run.command_id)),
            outcome => Ok(outcome? == Outcome::Done),
        }
    }

    async fn await_end(&self, id: PlanId, deadline: Instant) {
        let is_live = |held: &PlanEntry| held.is_live();
        (self.cluster)
            .until(deadline, |view| !view.state.plan(id).is_ok_and(is_live))
            .await;
    }

    async fn reach_plan(&self, caller: &Caller, id: PlanId) -> Result<PlanEntry, MhsError> {
        let held = self.look_up(|state| state.plans.get(&id).cloned()).await?;
        (held.filter(|held| may_reach(caller, held))).ok_or_else(|| unknown_plan(id))
    }

    fn show_plan(&self, id: PlanId) -> Result<PlanView, MhsError> {
        let state = self.cluster.state();
        Ok(view::with_steps(
            state.plan(id)?,
            &state,
            self.cluster.now(),
        ))
    }

    async fn steer_plan(
        &self,
        caller: &Caller,
        id: PlanId,
        steering: Steering,
        reason: Option<Reason>,
    ) -> Result<PlanView, MhsError> {
        let held = self.reach_plan(caller, id).await?;
        self.steer(caller, &held, steering, reason.unwrap_or_default())
            .await?;
        self.show_plan(id)
    }

    async fn steer(
        &self,
        caller: &Caller,
        held: &PlanEntry,
        steering: Steering,
        reason: Reason,
    ) -> Result<(), MhsError> {
        let (plan, by) = (held.spec.id, &caller.principal);
        let (input, by_operator) = (json!({ "reason": reason }), by.is_operator());
        let tag = self.tag(caller, reason);
        let (class, change) = match steering {
            Steering::Pause => (PAUSED, PlanChange::Pause(plan, Pause { tag, by_operator })),
            Steering::Resume => (RESUMED, PlanChange::Resume { plan, by_operator }),
            // No limit refuses a cancel, so one that has nothing to end is not written.
            Steering::Cancel if held.progress.verdict.is_some() => return Ok(()),
            Steering::Cancel => (CANCELLED, PlanChange::Cancel(plan, tag)),
        };
        let receipt = self.on_plan(&held.spec, by, class, input);
        self.enact(Change::Plan(change), &receipt).await.map(drop)
    }

    /// None unless the operation is a plan of the caller's.
    pub(super) async fn plan_as_operation(
        &self,
        caller: &Caller,
        operation: &OperationId,
        action: OperationAction,
    ) -> Option<Result<Receipt, MhsError>> {
        let id = operation.plan()?;
        let state = self.cluster.state();
        let held = (state.plans.get(&id)).filter(|held| may_reach(caller, held))?;
        let serve = async {
            if let OperationAction::Cancel(deadline) = action {
                self.steer(caller, held, Steering::Cancel, Reason::default())
                    .await?;
                self.await_end(id, deadline).await;
            }
            self.plan_receipt(id).await?.ok_or_else(|| unknown_plan(id))
        };
        Some(serve.await)
    }
}

impl Handler<RunPlan> for Member {
    async fn handle(&self, request: &AdminRequest<'_>, run: RunPlan) -> Result<Receipt, MhsError> {
        let session = request.session()?;
        let (id, digest) = (run.command_id, digest_of(&run)?);
        if run.priority > MAX_PRIORITY {
            let cause = format!("it is {}, not 0 to {MAX_PRIORITY}", run.priority);
            return Err(invalid_param("priority", &cause));
        }
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let is_new =
            self.plan_receipt(id).await?.is_none() && self.submit(request, session, &run).await?;
        // The plan may have been submitted, so only this same call can say what became of it.
        let own = async || match self.plan_receipt(id).await.map_err(|_| in_doubt(id))? {
            Some(receipt) if answers(&receipt, &run, request.caller, digest) => Ok(receipt),
            Some(_) => {
                let message = "this `command_id` belongs to another plan, input or principal";
                Err(MhsError::new(Code::CommandIdReuse, message))
            }
            None => Err(in_doubt(id)),
        };
        own().await?;
        self.await_end(id, request.deadline).await;
        let (receipt, replayed) = (own().await?, !is_new);
        Ok(Receipt {
            replayed,
            ..receipt
        })
    }
}

impl Handler<GetPlan> for Member {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: GetPlan,
    ) -> Result<PlanView, MhsError> {
        self.reach_plan(request.caller, params.plan_id).await?;
        self.show_plan(params.plan_id)
    }
}

impl Handler<ListPlans> for Member {
    async fn handle(&self, request: &AdminRequest<'_>, _: ListPlans) -> Result<PlanList, MhsError> {
        let (state, now) = (self.cluster.state(), self.cluster.now());
        let own = (state.plans.values()).filter(|held| may_reach(request.caller, held));
        let mut own: Vec<_> = own.collect();
        own.sort_by_key(|held| std::cmp::Reverse(held.spec.serial));
        let plans: Vec<_> = own.iter().map(|held| view::of(held, &state, now)).collect();
        Ok(PlanList { plans })
    }
}

impl Handler<PausePlan> for Member {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: PausePlan,
    ) -> Result<PlanView, MhsError> {
        self.steer_plan(
            request.caller,
            params.plan_id,
            Steering::Pause,
            params.reason,
        )
        .await
    }
}

impl Handler<ResumePlan> for Member {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: ResumePlan,
    ) -> Result<PlanView, MhsError> {
        self.steer_plan(
            request.caller,
            params.plan_id,
            Steering::Resume,
            params.reason,
        )
        .await
    }
}

impl Handler<CancelPlan> for Member {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: CancelPlan,
    ) -> Result<PlanView, MhsError> {
        self.steer_plan(
            request.caller,
            params.plan_id,
            Steering::Cancel,
            params.reason,
        )
        .await
    }
}

fn in_doubt(id: PlanId) -> MhsError {
    let message = "this member lost touch with the cluster, and the plan may have been submitted";
    MhsError::new(Code::OutcomeUnknown, message)
        .detail("command_id", id)
        .remedy("Repeat the call with the same `command_id`: it never starts a second plan.")
}

fn after(wait: Duration) -> Instant {
    Instant::now() + wait
}
