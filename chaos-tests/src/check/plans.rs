//! A plan repeats no step, keeps its steps in order, and ends with one receipt that is true.

use fabric_drivers::faults::Fault;
use fabric_drivers::simulated::Actuation;
use fabric_plan::CLASS;
use fabric_schemas::receipt::{Receipt, Status};
use serde::Deserialize;

use super::{Case, Promise, Verdict};
use crate::plans::{FINALLY, Plan, SECOND_BRANCH, Shape, submitted};
use crate::request::Request;

#[derive(Deserialize)]
struct Child {
    step: String,
    status: Status,
}

fn arrivals<'a>(case: &'a Case, plan: &Plan, place: usize) -> &'a [&'a Actuation] {
    let (device, amount) = plan.doses[place];
    &case.attempts[&(device, amount.to_bits())].arrivals
}

/// How often an operator may have had the step sent again, having found that it did nothing.
fn repeats_ordered(case: &Case, of: &Plan, step: usize) -> usize {
    let orders = case
        .observed
        .calls
        .iter()
        .filter_map(|call| match call.request {
            Request::DecidePlan {
                plan,
                question,
                place,
                repeats: true,
                ..
            } if (plan, place) == (of.id, step) => Some(question),
            _ => None,
        });
    orders.collect::<std::collections::BTreeSet<_>>().len()
}

pub fn check_steps(case: &Case, verdict: &mut Verdict) {
    for (plan, _) in submitted(&case.observed.calls) {
        let (mut latest, mut before_previous) = (None, None);
        for (place, (device, amount)) in plan.doses.iter().enumerate() {
            let arrivals = arrivals(case, plan, place);
            let must_follow = match place == SECOND_BRANCH && plan.shape != Shape::Straight {
                true => before_previous,
                false => latest,
            };
            before_previous = latest;
            let Some(first) = arrivals.first() else {
                continue;
            };
            let step = format!("step {place} of plan {}, {amount} on {device},", plan.id);
            let acted = arrivals.iter().filter(|it| it.took_effect()).count();
            let is_once = acted <= 1 && arrivals.len() <= 1 + repeats_ordered(case, plan, place);
            verdict.expect(Promise::Plans, is_once, || {
                format!("{step} ran {} times", arrivals.len())
            });
            verdict.expect(Promise::Plans, Some(first.at) > must_follow, || {
                format!(
                    "{step} ran at {}, before an earlier one",
                    case.time(first.at)
                )
            });
            latest = latest.max(arrivals.last().map(|it| it.at));
        }
    }
}

pub fn check_receipts(case: &Case, verdict: &mut Verdict) {
    for (plan, _) in submitted(&case.observed.calls) {
        let own: Vec<_> = (case
            .recorded(plan.id)
            .filter(|it| it.capability_id == CLASS))
        .collect();
        let untruth = match own[..] {
            [receipt] => untruth(case, plan, receipt),
            _ => Some(format!("has {} receipts in the record", own.len())),
        };
        verdict.expect(Promise::Plans, untruth.is_none(), || {
            format!("plan {} {}", plan.id, untruth.unwrap_or_default())
        });
    }
}

fn untruth(case: &Case, plan: &Plan, receipt: &Receipt) -> Option<String> {
    let children = receipt.output.as_ref().map(|it| &it["child_receipts"]);
    let Some(children) = children.and_then(|it| Vec::<Child>::deserialize(it).ok()) else {
        return Some("lists no children".to_owned());
    };
    if plan.shape != Shape::Straight
        && receipt.status == Status::Cancelled
        && receipt.started_at.is_some()
        && children
            .iter()
            .all(|child| child.step != plan.step_name(FINALLY))
    {
        return Some("was cancelled, and left out its `finally`".to_owned());
    }
    (0..plan.doses.len()).find_map(|place| {
        let (name, arrivals) = (plan.step_name(place), arrivals(case, plan, place));
        let mut own = children.iter().filter(|child| child.step == name);
        let is_completed = receipt.status == Status::Completed
            || own.clone().any(|child| child.status == Status::Completed);
        // A pump has no readback, so a stuck one seems to act.
        let seems_done = |it: &&Actuation| it.took_effect() || it.fault == Some(Fault::Stuck);
        if is_completed && !arrivals.iter().any(seems_done) {
            Some(format!(
                "says that step {place} completed, and it did not act"
            ))
        } else if !arrivals.is_empty() && own.all(|child| child.status == Status::Rejected) {
            Some(format!("says that step {place} never ran, and it arrived"))
        } else {
            None
        }
    })
}
