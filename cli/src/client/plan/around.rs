//! What a person should know beside a plan: an earlier run of it, what it leaves on, and the plans that wait.

use fabric_facade::client::Client;
use fabric_facade::methods::{ListPlans, PlanList, PlanState, PlanView};
use fabric_facade::{Document, IntoRequest};
use fabric_plan::PlanId;
use fabric_schemas::manifest::WhenAbandoned;
use fabric_schemas::owner::OutputState;
use fabric_schemas::{Code, DeviceId, MhsError};

use super::shown;
use crate::client::directory;
use crate::client::output::{self, word};

/// Those that the caller may see, newest first.
async fn under_way(client: &Client) -> Result<Vec<Document<PlanView>>, MhsError> {
    let request = ListPlans {}.read_as::<PlanList<Document<PlanView>>>();
    let mut plans = client.send(request).await?.plans;
    plans.retain(|plan| plan.ended_at.is_none());
    Ok(plans)
}

/// The plans that go on only once a person acts: all, or those that use one of `devices`.
pub async fn waiting_for_people(
    client: &Client,
    devices: Option<&[DeviceId]>,
) -> Result<Vec<Document<PlanView>>, MhsError> {
    let mut plans = match under_way(client).await {
        // A bench's own endpoint has no plans, and some tokens may see none.
        Err(error) if error.code == Code::MethodNotFound || error.code.area() == "AUTH" => {
            Vec::new()
        }
        plans => plans?,
    };
    plans.retain(|plan| {
        let is_used = |id: &DeviceId| plan.device_ids.contains(id);
        matches!(
            plan.state,
            PlanState::Paused
                | PlanState::AwaitingApproval
                | PlanState::AwaitingDecision
                | PlanState::AwaitingPerson
        ) && devices.is_none_or(|devices| devices.iter().any(is_used))
    });
    Ok(plans)
}

pub fn show_waiting(plans: &[Document<PlanView>]) {
    if plans.is_empty() {
        return;
    }
    output::line("");
    let row = |plan: &Document<PlanView>| {
        [
            word(&plan.plan_id),
            word(&plan.name),
            word(&plan.principal),
            word(&plan.state),
            shown::waiting(plan),
        ]
    };
    let header = ["PLAN", "NAME", "PRINCIPAL", "STATE", "WAITS"];
    output::table(header, plans.iter().map(row));
}

/// Warns of an earlier run of the same document by the same principal that has not ended.
pub async fn note_duplicate(client: &Client, id: PlanId) {
    let plans = under_way(client).await.unwrap_or_default();
    let mut from_this = plans.iter().skip_while(|it| it.plan_id != id);
    let Some(this) = from_this.next() else {
        return;
    };
    let is_same = |it: &&Document<PlanView>| {
        it.composition_digest == this.composition_digest && it.principal == this.principal
    };
    if let Some(earlier) = from_this.filter(is_same).last() {
        let other = earlier.plan_id;
        let state = if earlier.state == PlanState::Queued {
            "queued"
        } else {
            "running"
        };
        output::note(format!(
            "warning: the same plan is already {state} as {other}. This is another \
             run of it; `labfabric plan cancel {id}` cancels this one."
        ));
    }
}

/// Names the outputs that stay on although their plan has been cut short.
pub async fn note_held(client: &Client, plan: &PlanView) {
    use PlanState::{Cancelled, Ending, Failed, Unknown};

    if !matches!(plan.state, Ending | Cancelled | Failed | Unknown) {
        return;
    }
    let plan_id = plan.plan_id.to_string();
    let statuses = client.survey().await;
    for device in &plan.device_ids {
        let on = statuses.get(device).and_then(|it| it.output.as_ref());
        let is_its_own = on.is_some_and(|on| {
            on.state != OutputState::SwitchingOff
                && on.labels.iter().any(|it| it == ("plan", &plan_id))
        });
        if is_its_own
            && let Ok(manifest) = directory::manifest(client, device).await
            && manifest.description.fabric.when_abandoned == WhenAbandoned::Hold
        {
            let device = device.path();
            let until = (manifest.description.watchdog_ms)
                .map(|ms| format!(" until its {ms} ms watchdog runs out"))
                .unwrap_or_default();
            output::note(format!(
                "{device} STAYS ON{until}, because it has `when_abandoned = \"hold\"`; \
                 `labfabric safe {device}` switches it off."
            ));
        }
    }
}
