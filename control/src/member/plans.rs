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
use fabric_facade::{Errand, invalid_param};
use fabric_plan::PlanId;
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, Digest, MhsError, Object, OperationId};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use self::casting::Casting;
use super::{Answer, CATCH_UP_WITHIN, Member, answer};

const SUBMITTED: &str = "x-cap.labfabric.plan_submitted.v1";
const PAUSED: &str = "x-cap.labfabric.plan_paused.v1";
const RESUMED: &str = "x-cap.labfabric.plan_resumed.v1";
pub(super) const CANCELLED: &str = "x-cap.labfabric.plan_cancelled.v1";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Run {
    command_id: PlanId,
    plan: Option<Value>,
    composition_ref: Option<Digest>,
    #[serde(default)]
    inputs: Object,
    #[serde(default)]
    priority: u8,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Which {
    plan_id: PlanId,
    #[serde(default)]
    reason: Reason,
}

impl Run {
    fn digest(&self) -> Result<Digest, MhsError> {
        match (
            self.plan.as_ref().map(Digest::of_json),
            self.composition_ref,
        ) {
            (Some(digest), Some(named)) if digest != named => {
                let cause = format!("the digest of `plan` is {digest}");
                Err(invalid_param("composition_ref", &cause))
            }
            (Some(digest), _) | (None, Some(digest)) => Ok(digest),
            (None, None) => Err(invalid_param("plan", "send the plan's document")),
        }
    }

    /// Whether `receipt` is of this very call.
    fn is_answered_by(&self, receipt: &Receipt, caller: &Caller, digest: Digest) -> bool {
        let first = &receipt.vendor.fabric.input;
        let inputs = first["plan"]["inputs"].as_object();
        let mut inputs = inputs.cloned().unwrap_or_default();
        inputs.extend(self.inputs.clone());
        (receipt.principal.as_ref()).is_some_and(|it| it.id == caller.principal.id)
            && Digest::of_json(&first["plan"]) == digest
            && Digest::of_json(&first["inputs"]) == Digest::of_json(&inputs)
    }
}

/// As with a session, a narrower token of the same principal does not reach it.
fn may_reach(caller: &Caller, held: &PlanEntry) -> bool {
    let session = &held.spec.session;
    caller.principal.is_operator()
        || session.principal.id == caller.principal.id
            && caller.credential().includes(&session.opened_with)
}

impl Member {
    pub(super) async fn run_plan(&self, errand: &Errand<'_>, session: &Session) -> Answer {
        let (run, deadline) = (errand.params::<Run>()?, errand.deadline);
        let (id, digest) = (run.command_id, run.digest()?);
        if run.priority > MAX_PRIORITY {
            let cause = format!("it is {}, not 0 to {MAX_PRIORITY}", run.priority);
            return Err(invalid_param("priority", &cause));
        }
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let is_new =
            self.plan_receipt(id).await?.is_none() && self.submit(errand, session, &run).await?;
        // The plan may have been submitted, so only this same call can say what became of it.
        let own = async || match self.plan_receipt(id).await.map_err(|_| in_doubt(id))? {
            Some(receipt) if run.is_answered_by(&receipt, errand.caller, digest) => Ok(receipt),
            Some(_) => {
                let message = "this `command_id` belongs to another plan, input or principal";
                Err(MhsError::new(Code::CommandIdReuse, message))
            }
            None => Err(in_doubt(id)),
        };
        own().await?;
        self.await_end(id, deadline).await;
        let (receipt, replayed) = (own().await?, !is_new);
        answer(Receipt {
            replayed,
            ..receipt
        })
    }

    /// False if another call with the same id came first.
    async fn submit(
        &self,
        errand: &Errand<'_>,
        session: &Session,
        run: &Run,
    ) -> Result<bool, MhsError> {
        (errand.caller.quota).admit_priority(&errand.caller.principal.id, run.priority)?;
        let (state, digest) = (self.cluster.state(), run.digest()?);
        let mut own = (state.plans.values()).filter(|held| may_reach(errand.caller, held));
        let known = own.find(|held| held.spec.digest == digest);
        let document = (run.plan.as_ref()).or(known.map(|held| &held.spec.document));
        let document = document.ok_or_else(|| {
            invalid_param("composition_ref", "no listed plan has it; send `plan`")
        })?;
        let casting = Casting::of(document, &run.inputs, errand.caller, session, &state)
            .and_then(Casting::sound)
            .map_err(casting::refusal)?;
        let spec = PlanSpec {
            priority: run.priority,
            ..casting.spec(run.command_id, document, errand.caller, self.cluster.now())
        };
        let input = json!({
            "plan_id": spec.id,
            "name": spec.plan.name,
            "revision": spec.plan.revision,
            "composition_digest": digest,
            "inputs": spec.plan.inputs,
            "priority": spec.priority,
        });
        let receipt = self.account(&errand.caller.principal, SUBMITTED, input);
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

    fn show_plan(&self, id: PlanId) -> Answer {
        let state = self.cluster.state();
        answer(view::of(state.plan(id)?, &state, self.cluster.now()).with_steps())
    }

    pub(super) async fn get_plan(&self, errand: &Errand<'_>) -> Answer {
        let Which { plan_id, .. } = errand.params()?;
        self.reach_plan(errand.caller, plan_id).await?;
        self.show_plan(plan_id)
    }

    pub(super) fn list_plans(&self, errand: &Errand<'_>) -> Answer {
        let (state, now) = (self.cluster.state(), self.cluster.now());
        let own = (state.plans.values()).filter(|held| may_reach(errand.caller, held));
        let mut own: Vec<_> = own.collect();
        own.sort_by_key(|held| std::cmp::Reverse(held.spec.serial));
        let plans: Vec<_> = own.iter().map(|held| view::of(held, &state, now)).collect();
        answer(json!({ "plans": plans }))
    }

    /// Pauses, resumes or cancels, as the method says.
    pub(super) async fn steer_plan(&self, errand: &Errand<'_>) -> Answer {
        let Which { plan_id, reason } = errand.params()?;
        let held = self.reach_plan(errand.caller, plan_id).await?;
        self.steer(errand, &held, reason).await?;
        self.show_plan(plan_id)
    }

    async fn steer(
        &self,
        errand: &Errand<'_>,
        held: &PlanEntry,
        reason: Reason,
    ) -> Result<(), MhsError> {
        let (plan, by) = (held.spec.id, &errand.caller.principal);
        let (input, by_operator) = (json!({ "reason": reason }), by.is_operator());
        let tag = self.tag(errand, reason);
        let (class, change) = match errand.method.rsplit('.').next() {
            Some("pause") => (PAUSED, PlanChange::Pause(plan, Pause { tag, by_operator })),
            Some("resume") => (RESUMED, PlanChange::Resume { plan, by_operator }),
            // No limit refuses a cancel, so one that has nothing to end is not written.
            _ if held.progress.verdict.is_some() => return Ok(()),
            _ => (CANCELLED, PlanChange::Cancel(plan, tag)),
        };
        let receipt = self.on_plan(&held.spec, by, class, input);
        self.enact(Change::Plan(change), &receipt).await.map(drop)
    }

    /// `mhs.operations.get` and `.cancel`. None unless the operation is a plan of the caller's.
    pub(super) async fn plan_as_operation(&self, errand: &Errand<'_>) -> Option<Answer> {
        let named: OperationId = errand.params.get("operation_id")?.as_str()?.parse().ok()?;
        let (id, state) = (named.plan()?, self.cluster.state());
        let held = (state.plans.get(&id)).filter(|held| may_reach(errand.caller, held))?;
        let serve = async {
            if errand.method.ends_with("cancel") {
                self.steer(errand, held, Reason::default()).await?;
                self.await_end(id, errand.deadline).await;
            }
            answer(
                self.plan_receipt(id)
                    .await?
                    .ok_or_else(|| unknown_plan(id))?,
            )
        };
        Some(serve.await)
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
