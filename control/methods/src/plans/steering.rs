//! The methods that read, submit, list, pause, resume and cancel plans.

use std::sync::Arc;
use std::time::Instant;

use fabric_access::Caller;
use fabric_access::quota::MAX_PRIORITY;
use fabric_access::session::Session;
use fabric_control_core::state::{
    Change, Outcome, Pause, PlanChange, PlanEntry, PlanSpec, State, final_receipt_id, unknown_plan,
};
use fabric_facade::methods::{
    CancelPlan, ListPlans, PausePlan, PlanDocument, PlanList, PlanView, ReadPlan, ResumePlan,
    RunPlan,
};
use fabric_facade::{AdminRequest, Handler, OperationAction, invalid_param};
use fabric_plan::{Plan, PlanId};
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, Digest, MhsError, Object, OperationId};
use fabric_source::Source;
use serde_json::json;

use super::gates::add_approval;
use super::resolve::{ResolvedPlan, refusal};
use super::view::{self, find_plan, may_see, show_plan};
use crate::recorder::Recorder;
use crate::runtime::{Replica, Runtime};

const SUBMITTED: &str = "x-cap.labfabric.plan_submitted.v1";
const PAUSED: &str = "x-cap.labfabric.plan_paused.v1";
const RESUMED: &str = "x-cap.labfabric.plan_resumed.v1";
const CANCELLED: &str = "x-cap.labfabric.plan_cancelled.v1";

/// Four times the largest document, which leaves room for comments.
const MAX_FILE_BYTES: usize = 256 * 1024;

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
    CancelAtOnce,
}

pub struct Plans {
    cluster: Arc<dyn Replica>,
    recorder: Recorder,
}

impl Plans {
    pub fn new(runtime: &Runtime) -> Self {
        Self {
            cluster: runtime.cluster.clone(),
            recorder: Recorder::new(runtime.cluster.clone()),
        }
    }

    /// None if there has been no plan with this id, as far back as the record goes.
    async fn plan_receipt(&self, id: PlanId) -> Result<Option<Receipt>, MhsError> {
        let state = self.cluster.state();
        let entry = state.plans.get(&id);
        if entry.is_none_or(|entry| !entry.is_live())
            && let Some(recorded) = self.recorded_receipt(id).await?
        {
            return Ok(Some(recorded));
        }
        Ok(entry.map(|entry| {
            let by = entry.spec.session.principal.clone();
            let blank = self.recorder.receipt_of(entry.spec.own_act(), by);
            let view = view::of(entry, &state, self.cluster.now());
            match entry.progress.ended_at {
                // Its receipt has been archived, and only that says whether its outputs went off.
                Some(at) => entry.final_receipt(blank, at, false),
                None => {
                    entry.interim_receipt(blank, &view.state.to_string(), view.waits_for.as_deref())
                }
            }
        }))
    }

    async fn recorded_receipt(&self, id: PlanId) -> Result<Option<Receipt>, MhsError> {
        let receipt_id = final_receipt_id(id);
        let found = self.cluster.find_receipt(receipt_id);
        let Some((run, place)) = found.await?.filter(|(run, _)| run.bench.is_none()) else {
            return Ok(None);
        };
        let receipt = serde_json::from_str(&run.receipts[place].1).map_err(|error| {
            let message = format!("the receipt of plan {id} cannot be read: {error}");
            MhsError::new(Code::Internal, message)
        })?;
        Ok(Some(Receipt {
            evidence: self.recorder.link_of(receipt_id).await,
            ..receipt
        }))
    }

    /// False if another call with the same id came first.
    async fn submit(
        &self,
        request: &AdminRequest<'_>,
        session: &Session,
        run: &RunPlan,
    ) -> Result<bool, MhsError> {
        (request.caller.quota).admit_priority(&request.caller.principal.id, run.priority)?;
        let (state, digest) = (self.cluster.state(), digest_of(run)?);
        let mut own = (state.plans.values()).filter(|entry| may_see(request.caller, entry));
        let known = own.find(|entry| entry.spec.digest == digest);
        let document = (run.plan.as_ref()).or(known.map(|entry| &entry.spec.document));
        let document = document.ok_or_else(|| {
            invalid_param("composition_ref", "no listed plan has it; send `plan`")
        })?;
        let (now, ids) = (self.cluster.now(), &mut self.cluster.id_source());
        let resolved =
            ResolvedPlan::of(document, &run.inputs, request.caller, session, &state, now)
                .and_then(ResolvedPlan::without_problems)
                .map_err(refusal)?;
        let mut spec = PlanSpec {
            priority: run.priority,
            ..resolved.spec(run.command_id, document, request.caller, now, ids)
        };
        let (caller, own_state) = (request.caller.clone(), state.clone());
        let approving = self.cluster.compute(move || {
            add_approval(&mut spec, &caller, &own_state);
            spec
        });
        let spec = approving.await?;
        let input = json!({
            "plan_id": spec.id,
            "name": spec.plan.name,
            "revision": spec.plan.revision,
            "composition_digest": digest,
            "inputs": spec.plan.inputs,
            "priority": spec.priority,
        });
        let mut receipt = self
            .recorder
            .receipt(&request.caller.principal, SUBMITTED, input);
        receipt.mode = spec.session.mode;
        let change = Change::Plan(PlanChange::Submit(Box::new(spec)));
        match self.recorder.commit(change, &session.claim(receipt)).await {
            Err(error) if error.has_reason("no_quorum") => Err(may_be_submitted(run.command_id)),
            outcome => Ok(outcome? == Outcome::Done),
        }
    }

    async fn await_end(&self, id: PlanId, deadline: Instant) {
        let has_ended = |state: &State| !state.plan(id).is_ok_and(PlanEntry::is_live);
        self.cluster.until(deadline, &has_ended).await;
    }

    async fn steer_plan(
        &self,
        caller: &Caller,
        id: PlanId,
        steering: Steering,
        reason: Option<Reason>,
    ) -> Result<PlanView, MhsError> {
        let entry = find_plan(&self.cluster, caller, id).await?;
        self.steer(caller, &entry, steering, reason.unwrap_or_default())
            .await?;
        show_plan(&self.cluster, id)
    }

    async fn steer(
        &self,
        caller: &Caller,
        entry: &PlanEntry,
        steering: Steering,
        reason: Reason,
    ) -> Result<(), MhsError> {
        let (plan, by) = (entry.spec.id, &caller.principal);
        let (input, by_operator) = (json!({ "reason": reason }), by.is_operator());
        let (tag, progress) = (self.recorder.tag(caller, reason), &entry.progress);
        let (class, change) = match steering {
            Steering::Pause => (PAUSED, PlanChange::Pause(plan, Pause { tag, by_operator })),
            Steering::Resume => (RESUMED, PlanChange::Resume { plan, by_operator }),
            // Cancels are exempt from rate limits, so one that has nothing to end must not fill the log.
            Steering::Cancel | Steering::CancelAtOnce if progress.verdict.is_some() => {
                return Ok(());
            }
            Steering::Cancel
                if progress.ending.is_some()
                    && progress.questions.is_empty()
                    && progress.paused.is_none() =>
            {
                return Ok(());
            }
            Steering::Cancel => (
                CANCELLED,
                PlanChange::CancelInOrder {
                    plan,
                    tag,
                    by_operator,
                },
            ),
            Steering::CancelAtOnce => (CANCELLED, PlanChange::Cancel(plan, tag)),
        };
        let receipt = self.recorder.receipt_on_plan(&entry.spec, by, class, input);
        self.recorder
            .commit(Change::Plan(change), &receipt)
            .await
            .map(drop)
    }

    /// None unless the operation is a plan of the caller's.
    pub async fn plan_as_operation(
        &self,
        caller: &Caller,
        operation: &OperationId,
        action: OperationAction,
    ) -> Option<Result<Receipt, MhsError>> {
        let id = operation.plan()?;
        let state = self.cluster.state();
        let entry = (state.plans.get(&id)).filter(|entry| may_see(caller, entry))?;
        let serve = async {
            if let OperationAction::Cancel(deadline) = action {
                self.steer(caller, entry, Steering::Cancel, Reason::default())
                    .await?;
                self.await_end(id, deadline.into_std()).await;
            }
            self.plan_receipt(id).await?.ok_or_else(|| unknown_plan(id))
        };
        Some(serve.await)
    }
}

impl Handler<RunPlan> for Plans {
    async fn handle(&self, request: &AdminRequest<'_>, run: RunPlan) -> Result<Receipt, MhsError> {
        let session = request.session()?;
        let (id, digest) = (run.command_id, digest_of(&run)?);
        if run.priority > MAX_PRIORITY {
            let cause = format!("it is {}, not 0 to {MAX_PRIORITY}", run.priority);
            return Err(invalid_param("priority", &cause));
        }
        self.cluster.catch_up().await?;
        let is_new =
            self.plan_receipt(id).await?.is_none() && self.submit(request, session, &run).await?;
        // From here on the plan may exist, so any failure must tell the caller to repeat this call.
        let own = async || match self
            .plan_receipt(id)
            .await
            .map_err(|_| may_be_submitted(id))?
        {
            Some(receipt) if answers(&receipt, &run, request.caller, digest) => Ok(receipt),
            Some(_) => {
                let message = "this `command_id` belongs to another plan, input or principal";
                Err(MhsError::new(Code::CommandIdReuse, message))
            }
            None => Err(may_be_submitted(id)),
        };
        own().await?;
        self.await_end(id, request.deadline.into_std()).await;
        let (receipt, replayed) = (own().await?, !is_new);
        Ok(Receipt {
            replayed,
            ..receipt
        })
    }
}

impl Handler<ReadPlan> for Plans {
    async fn handle(
        &self,
        _: &AdminRequest<'_>,
        params: ReadPlan,
    ) -> Result<PlanDocument, MhsError> {
        if params.text.len() > MAX_FILE_BYTES {
            return Err(invalid_param("text", "a plan's file has at most 256 KiB"));
        }
        let invalid = |message: String| {
            let error = MhsError::new(Code::InvalidParams, message).reason("plan_invalid");
            error.remedy("Correct the plan.")
        };
        let read = fabric_plan::read(&Source::new("plan", &params.text));
        let plan = read.map_err(|mistake| match mistake.line {
            Some(line) => invalid(format!("line {line}: {}", mistake.message)).detail("line", line),
            None => invalid(mistake.message),
        })?;
        let compiled = Plan::compile(&plan, &Object::new(), self.cluster.endpoint_id());
        let compiled = compiled.map_err(|mistakes| {
            invalid(Vec::from_iter(mistakes.iter().map(ToString::to_string)).join("; "))
        })?;
        let device_ids = compiled.session_devices().into_iter().cloned().collect();
        Ok(PlanDocument { plan, device_ids })
    }
}

impl Handler<ListPlans> for Plans {
    async fn handle(&self, request: &AdminRequest<'_>, _: ListPlans) -> Result<PlanList, MhsError> {
        let (state, now) = (self.cluster.state(), self.cluster.now());
        let own = (state.plans.values()).filter(|entry| may_see(request.caller, entry));
        let mut own: Vec<_> = own.collect();
        own.sort_by_key(|entry| std::cmp::Reverse(entry.spec.serial));
        let plans: Vec<_> = own
            .iter()
            .map(|entry| view::of(entry, &state, now))
            .collect();
        Ok(PlanList { plans })
    }
}

impl Handler<PausePlan> for Plans {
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

impl Handler<ResumePlan> for Plans {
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

impl Handler<CancelPlan> for Plans {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: CancelPlan,
    ) -> Result<PlanView, MhsError> {
        let steering = match params.skip_finally {
            true => Steering::CancelAtOnce,
            false => Steering::Cancel,
        };
        self.steer_plan(request.caller, params.plan_id, steering, params.reason)
            .await
    }
}

fn may_be_submitted(id: PlanId) -> MhsError {
    let message = "this member lost touch with the cluster, and the plan may have been submitted";
    MhsError::new(Code::OutcomeUnknown, message)
        .detail("command_id", id)
        .remedy("Repeat the call with the same `command_id`: it never starts a second plan.")
}
