//! Whether the JSON documents in an entry have been read whole.

use std::mem::take;

use fabric_proto::pb::Json;
use fabric_proto::pb::entry::{
    self, approval_change, change, maintenance, plan_change, transition,
};
use serde_json::Value;

/// `kept` is `sent`, read and written again. The two must be equal, except that a document may
/// have gained members, which a later build fills with their defaults.
pub fn keeps_documents(mut sent: entry::Proposal, mut kept: entry::Proposal) -> bool {
    if sent == kept {
        return true;
    }
    let pairs = take_documents(&mut sent)
        .into_iter()
        .zip(take_documents(&mut kept));
    let mut pairs = pairs.map(|(sent, kept)| sent.parse().ok().zip(kept.parse().ok()));
    sent == kept && pairs.all(|pair| pair.is_some_and(|(sent, kept)| keeps(&sent, &kept)))
}

fn keeps(sent: &Value, kept: &Value) -> bool {
    match (sent, kept) {
        (Value::Object(sent), Value::Object(kept)) => {
            (sent.iter()).all(|(name, sent)| kept.get(name).is_some_and(|kept| keeps(sent, kept)))
        }
        (Value::Array(sent), Value::Array(kept)) => {
            sent.len() == kept.len() && sent.iter().zip(kept).all(|(sent, kept)| keeps(sent, kept))
        }
        (Value::Number(sent), Value::Number(kept)) => sent.as_f64() == kept.as_f64(),
        _ => sent == kept,
    }
}

/// One that is missing here is held to its exact text, so a mistake can only refuse an entry.
fn take_documents(proposal: &mut entry::Proposal) -> Vec<Json> {
    let documents: Vec<_> = match proposal.change.as_mut().and_then(|it| it.kind.as_mut()) {
        Some(change::Kind::Found(it)) => it.genesis.iter_mut().collect(),
        Some(change::Kind::Describe(it)) => {
            it.genesis.iter_mut().chain(&mut it.manifests).collect()
        }
        Some(change::Kind::Approval(it)) => Vec::from_iter(of_approval(it)),
        Some(change::Kind::Maintenance(it)) => Vec::from_iter(of_maintenance(it)),
        Some(change::Kind::Plan(it)) => of_plan_change(it).unwrap_or_default(),
        _ => Vec::new(),
    };
    documents.into_iter().map(take).collect()
}

fn of_approval(change: &mut entry::ApprovalChange) -> Option<&mut Json> {
    match change.kind.as_mut()? {
        approval_change::Kind::Ask(it) => it.permit_request.as_mut()?.input.as_mut(),
        _ => None,
    }
}

fn of_maintenance(change: &mut entry::Maintenance) -> Option<&mut Json> {
    match change.kind.as_mut()? {
        maintenance::Kind::Pin(it) => it.pin.as_mut()?.profile.as_mut(),
        maintenance::Kind::Report(report) => Some(report),
        maintenance::Kind::HandOver(it) => it.former.as_mut()?.genesis.as_mut(),
        _ => None,
    }
}

fn of_plan_change(change: &mut entry::PlanChange) -> Option<Vec<&mut Json>> {
    let result = match change.kind.as_mut()? {
        plan_change::Kind::Submit(it) => {
            let shown = it.approval.as_mut().and_then(|it| it.input.as_mut());
            return Some(
                it.document
                    .iter_mut()
                    .chain(&mut it.plan)
                    .chain(shown)
                    .collect(),
            );
        }
        plan_change::Kind::Confirm(it) => return Some(it.output.iter_mut().collect()),
        plan_change::Kind::Decide(it) => it.decision.as_mut()?.resolved.as_mut()?,
        plan_change::Kind::Advance(it) => match it.next.as_mut()?.kind.as_mut()? {
            transition::Kind::Halt(error) => return Some(vec![error]),
            transition::Kind::BreakOff(it) => return Some(it.cause.iter_mut().collect()),
            transition::Kind::AskApproval(it) => {
                return Some(it.permit_request.as_mut()?.input.iter_mut().collect());
            }
            transition::Kind::End(it) => it.result.as_mut()?,
            _ => return None,
        },
        _ => return None,
    };
    let documents = [&mut result.output, &mut result.error, &mut result.receipt];
    Some(documents.into_iter().flatten().collect())
}
