//! A receipt as a person reads it.

use fabric_access::permit::APPROVERS_COUNT_AS;
use fabric_facade::Document;
use fabric_schemas::manifest::Manifest;
use fabric_schemas::owner::INTERRUPTED;
use fabric_schemas::receipt::{Receipt, Status, Verification};
use fabric_schemas::{CapabilityId, Code, MhsError};
use serde_json::Value;

use super::failure::Exit;
use super::output;

/// Prints a receipt, and gives its exit code. The device's manifest supplies the units.
pub fn show(answer: &Document<Receipt>, manifest: Option<&Manifest>, json: bool) -> Exit {
    show_advising(answer, manifest, json, remedy)
}

/// The same for what `commands reconcile` gave, which is no longer worth trying.
pub fn show_reconciled(
    answer: &Document<Receipt>,
    manifest: Option<&Manifest>,
    json: bool,
) -> Exit {
    show_advising(answer, manifest, json, |receipt, error| {
        let (device, id) = (receipt.device_id.path(), receipt.command_id);
        match receipt.status {
            Status::Unknown => format!(
                "No reading shows what it did. Do not repeat it. Look at the instrument, and have \
                 an operator run `labfabric commands resolve {device} {id} --applied --reason …`, \
                 or the same with --not-applied."
            ),
            _ => remedy(receipt, error),
        }
    })
}

type Advice = fn(&Receipt, &MhsError) -> String;

fn show_advising(
    answer: &Document<Receipt>,
    manifest: Option<&Manifest>,
    json: bool,
    advice: Advice,
) -> Exit {
    let receipt = &answer.typed;
    if json {
        output::json(answer);
    } else {
        let (status, device) = (receipt.status, receipt.device_id.path());
        let (capability, mode) = (&receipt.capability_id, receipt.mode);
        output::line(format!("{status}: {capability} on {device} ({mode})"));
        let facts = facts(receipt, manifest, advice).into_iter();
        output::facts(facts.filter(|(_, fact)| !fact.is_empty()));
    }
    Exit::of_receipt(receipt.status, receipt.error.as_ref())
}

fn facts(
    receipt: &Receipt,
    manifest: Option<&Manifest>,
    advice: Advice,
) -> Vec<(&'static str, String)> {
    let bindings = manifest
        .into_iter()
        .flat_map(|m| &m.description.capabilities);
    let binding = { bindings }.find(|binding| {
        binding.capability_id == receipt.capability_id
            && receipt.resource_ids.contains(&binding.resource)
    });
    let input_schema = binding.and_then(|binding| binding.input_schema.as_ref());
    let output_schema = binding.and_then(|binding| binding.output_schema.as_ref());
    let fields = |object: Option<&Value>, schema: Option<&Value>| {
        output::fields(
            object.unwrap_or(&Value::Null),
            schema.unwrap_or(&Value::Null),
        )
    };
    let (origin, result) = (&receipt.vendor.fabric, receipt.output.as_ref());
    let mut facts = vec![("input", fields(Some(&origin.input), input_schema))];
    facts.push(match receipt.capability_id == CapabilityId::CONFIGURE {
        true => (
            "applied",
            fields(result.map(|r| &r["applied"]), input_schema),
        ),
        false => ("output", fields(result, output_schema)),
    });
    if receipt.capability_id == CapabilityId::CONFIGURE {
        let ramped = |name| (name, fields(result.map(|it| &it[name]), input_schema));
        facts.extend(["reached", "unconfirmed"].map(ramped));
    }
    let approvals = receipt.approvals.iter();
    let people = receipt.vendor.other.get(APPROVERS_COUNT_AS);
    let approvers = Vec::from_iter(approvals.map(|it| {
        let (name, at) = (&it.principal, it.approved_at);
        match people.and_then(|people| people[name].as_str()) {
            Some(person) => format!("{name} (counts as {person}) at {at}"),
            None => format!("{name} at {at}"),
        }
    }));
    facts.push(("approved by", output::word(&approvers)));
    if let Some((resolution, at)) = receipt.vendor.resolution.as_ref().zip(receipt.ended_at) {
        facts.push(("resolved", format!("at {at}, {resolution}")));
    }
    if let Some(due) = receipt.vendor.other.get("calibration_overdue") {
        facts.push((
            "warning",
            format!("its calibration was due on {}", output::word(due)),
        ));
    }
    if let Some(error) = &receipt.error {
        facts.push(("reason", error.to_string()));
        facts.push(("remedy", advice(receipt, error)));
    }
    if let Some(cancellation) = &receipt.cancellation {
        let (by, reason) = (&cancellation.requested_by, &cancellation.reason);
        facts.push(match receipt.status {
            Status::Completed => (
                "note",
                format!("it took effect, although {by} had asked it to stop: {reason}"),
            ),
            _ => ("cancelled", format!("by {by}: {reason}")),
        });
        let reached = if cancellation.safe_state_achieved {
            "reached"
        } else {
            "NOT confirmed"
        };
        facts.push(("safe state", reached.to_owned()));
    }
    if let Some(percent) = receipt
        .progress
        .as_ref()
        .and_then(|progress| progress.percent)
        && receipt.status != Status::Completed
    {
        facts.push(("progress", format!("{percent:.0}%")));
    }
    facts.extend(
        origin
            .verification
            .map(|how| ("effect", describe_verification(how).to_owned())),
    );
    facts.extend(receipt.artifacts.iter().map(|artifact| {
        let (name, size, digest) = (&artifact.name, artifact.size_bytes, artifact.digest);
        ("artifact", format!("{name}, {size} bytes, {digest}"))
    }));
    if receipt.replayed {
        facts.push((
            "replayed",
            "this is the earlier receipt; nothing acted again".to_owned(),
        ));
    }
    facts.push(("revision", output::word(&receipt.state_revision_after)));
    facts.push(("command", receipt.command_id.to_string()));
    facts
}

fn describe_verification(verification: Verification) -> &'static str {
    match verification {
        Verification::Verified => "verified by reading it back",
        Verification::Mismatch => "the reading disagrees",
        Verification::Unverifiable => {
            "as the device reports it; no readback covers the whole command"
        }
        Verification::Attested => "as an operator states it",
    }
}

/// The error's remediation, or the command that carries it out where that names an RPC method.
fn remedy(receipt: &Receipt, error: &MhsError) -> String {
    let (device, id) = (receipt.device_id.path(), receipt.command_id);
    let is_usual = error.remediation == error.code.remediation();
    match error.code {
        _ if error.has_reason("outcome_unresolved") => {
            "Settle the earlier command first: `labfabric commands list` shows it.".to_owned()
        }
        Code::OutcomeUnknown => format!(
            "Do not repeat it. Try `labfabric commands reconcile {device} {id}`, \
             or look at the instrument and use `labfabric commands resolve`."
        ),
        _ if error.has_reason(INTERRUPTED) => {
            "Nothing was sent. Look at `labfabric status`, and repeat it if the work can go on. \
             If you gave --command-id, give a new one: this one keeps this refusal."
                .to_owned()
        }
        _ if error.has_reason("permit_required") => {
            "Add --ask, to ask an operator and wait for the decision.".to_owned()
        }
        Code::EstopEngaged => format!("When it is safe, run `labfabric reset {device}`."),
        Code::EnvelopeViolation | Code::InputInvalid | Code::FieldUnknown if is_usual => {
            format!("`labfabric describe {device}` shows the fields and their limits.")
        }
        _ => error.remediation.clone(),
    }
}
