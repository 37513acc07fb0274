//! Submitting, showing, cancelling and deciding plans.

use std::rc::Rc;
use std::time::Duration;

use fabric_access::session::Session;
use fabric_control_core::state::{
    AttemptResult, Change, Choice, Decision, PlanChange, PlanEntry, PlanSpec, QuestionKind,
    is_still_running,
};
use fabric_plan::{Plan, PlanId, Work};
use fabric_proto::bench::{BenchCall, CommandRef};
use fabric_schemas::custody::OperatorNote;
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, Digest, MhsError};
use serde_json::json;

use crate::request::Request;
use crate::simulation::cluster::Cluster;
use crate::simulation::member::Member;
use crate::simulation::received::{Received, Served, patience, receipt};

const STEERED: &str = "x-cap.labfabric.plan_steered.v1";
const SESSION_TTL: Duration = Duration::from_secs(60);

async fn entry(cluster: &Cluster, id: PlanId) -> Result<PlanEntry, MhsError> {
    cluster.catch_up().await?;
    cluster.state().plan(id).cloned()
}

async fn change(
    cluster: &Cluster,
    received: &Received,
    change: PlanChange,
) -> Result<(), MhsError> {
    let receipt = cluster.receipt(&received.caller.principal, STEERED, json!({}));
    cluster
        .enact(Change::Plan(change), &receipt)
        .await
        .map(drop)
}

/// It answers with the plan's interim receipt, whatever has become of the plan.
pub async fn run(cluster: &Cluster, received: &Received, id: PlanId) -> Served {
    cluster.catch_up().await?;
    if cluster.state().plan(id).is_err() {
        let submit = PlanChange::Submit(Box::new(resolve(cluster, received, id)));
        change(cluster, received, submit).await.map_err(|error| {
            match error.has_reason("no_quorum") {
                true => MhsError::new(Code::OutcomeUnknown, "the plan may have been submitted"),
                false => error,
            }
        })?;
    }
    let state = cluster.state();
    let entry = state.plan(id)?;
    let blank = cluster.receipt_of(entry.spec.own_act(), &received.caller.principal);
    Ok(json!(entry.interim_receipt(blank, "running", None)))
}

/// Each device of the workload has one resource.
fn resolve(cluster: &Cluster, received: &Received, id: PlanId) -> PlanSpec {
    let (world, document) = (&cluster.world, &received.params["plan"]);
    let plan = Plan::compile(document, &Default::default(), &world.endpoint);
    let mut plan = plan.expect("the workload's plans are sound");
    let devices = Vec::from_iter(plan.steps.iter().map(|step| step.device().cloned()));
    let directory = cluster.state().directory;
    for (step, device) in plan.steps.iter_mut().zip(&devices) {
        if let (Work::Command { action, .. }, Some(device)) = (&mut step.work, device) {
            let mut bindings = directory[device].description.capabilities.iter();
            let binding = bindings.find(|it| it.capability_id == action.capability_id);
            action.resource = binding.map(|it| it.resource.clone());
            action.is_idempotent = binding.is_some_and(|it| it.guards.idempotent == Some(true));
        }
    }
    let mut session = Session {
        id: world.new_id(),
        ttl_s: SESSION_TTL.as_secs(),
        ..received.session().clone()
    };
    session
        .devices
        .retain(|device, _| devices.contains(&Some(device.clone())));
    PlanSpec {
        id,
        document: document.clone(),
        digest: Digest::of_json(document),
        plan,
        priority: 0,
        acted_on: session.devices.keys().cloned().collect(),
        session,
        lease: world.new_id(),
        submitted_at: cluster.time(),
        serial: 0,
    }
}

pub async fn show(cluster: &Cluster, id: PlanId) -> Served {
    let entry = entry(cluster, id).await?;
    let progress = &entry.progress;
    let (status, error) = entry.outcome().filter(|_| !entry.is_live()).unzip();
    let question = progress.question.and(progress.attempts.last()).map(|attempt| {
        json!({"number": progress.question_number(), "step": entry.spec.plan.steps[attempt.step].name})
    });
    Ok(json!({
        "state": status.unwrap_or(Status::Running),
        "ended_at": progress.ended_at,
        "question": question,
        "error": error.flatten().or(progress.failure.clone()),
    }))
}

pub async fn cancel(cluster: &Cluster, received: &Received, id: PlanId) -> Served {
    let tag = OperatorNote {
        by: received.caller.principal.id.clone(),
        at: cluster.time(),
        reason: Default::default(),
    };
    change(cluster, received, PlanChange::Cancel(id, tag)).await?;
    show(cluster, id).await
}

pub async fn decide(member: &Rc<Member>, received: &Received) -> Served {
    let Request::DecidePlan {
        plan,
        question,
        repeats,
        ..
    } = received.request
    else {
        panic!("{} is no decision", received.request);
    };
    let cluster = &member.cluster;
    let choice = if repeats {
        Choice::Retry
    } else {
        Choice::Continue
    };
    let PlanEntry { spec, progress } = entry(cluster, plan).await?;
    let attempt = progress.check_choice(question, choice)?;
    let resolved = match spec.command_of(attempt) {
        Some(command) if progress.question == Some(QuestionKind::Unknown) => {
            let principal = received.caller.principal.clone();
            Some(
                attest(
                    member,
                    received,
                    CommandRef {
                        principal,
                        ..command
                    },
                    !repeats,
                )
                .await?,
            )
        }
        _ => None,
    };
    let decision = Box::new(Decision {
        question,
        choice,
        resolved,
    });
    change(cluster, received, PlanChange::Decide(plan, decision)).await?;
    show(cluster, plan).await
}

/// The bench's word on a command. Where it has none, it is given the operator's.
async fn attest(
    member: &Rc<Member>,
    received: &Received,
    command: CommandRef,
    applied: bool,
) -> Result<AttemptResult, MhsError> {
    let bench = command.device_id.bench().expect("it is a bench's device");
    let deadline = received.arrived + patience(&received.request);
    let ask = async |call| {
        receipt(
            member
                .call_bench(&bench, call, received.arrived, deadline)
                .await?,
        )
    };
    let found = match ask(BenchCall::GetCommand(command.clone())).await {
        Err(error) if error.has_reason("command_unknown") => return Ok(AttemptResult::never_ran()),
        found => found?,
    };
    if is_still_running(&found) {
        return Err(MhsError::new(
            Code::DeviceBusy,
            "the step's command is still running",
        ));
    }
    let reason = "its log says so".to_owned();
    Ok(AttemptResult::of(&match found.status {
        Status::Unknown => {
            ask(BenchCall::Resolve {
                command,
                applied,
                reason,
            })
            .await?
        }
        _ => found,
    }))
}
