//! The core's reports, as logs, metrics and spans. A command's spans come from its receipt's steps,
//! so the two agree.

use std::time::Duration;

use fabric_fault_points::{CrashPoint, reach};
use fabric_node_core::{CommandReport, Installed, Report, Trace};
use fabric_proto::bench::Command;
use fabric_schemas::receipt::StepKind;
use fabric_telemetry::{Span, key, metrics};

use crate::context::Context;

/// Puts a command in its caller's trace.
pub fn begin_trace(command: &Command) -> Trace {
    let (parent, label) = (command.traceparent.as_deref(), command.trace_id.as_deref());
    let span = Span::serve("command", parent, label);
    span.set(key::DEVICE, command.device_id.path());
    span.set(key::CAPABILITY, &command.capability_id);
    span.set(key::COMMAND_ID, command.command_id);
    Trace {
        id: span.trace_id(),
        span: Box::new(span),
    }
}

pub fn start_series(device: &Installed) {
    if !device.description().fabric.safe_values.is_empty() {
        metrics::escapes(device.id(), 0);
    }
}

pub fn take(report: Report, context: &Context) {
    match report {
        Report::Sampled(sampled) => {
            if let Some(history) = &context.history {
                history.take(sampled);
            }
        }
        Report::Warning(device, message) => tracing::warn!(%device, message = ?message),
        Report::StopEscaped(device, reason) => {
            tracing::error!(%device, "ALARM: {reason}");
            metrics::escapes(&device, 1);
        }
        Report::StopLatency(device, took) => metrics::stop(&device, took),
        Report::Outcome(receipt) => metrics::outcome(&receipt),
        Report::Command(command) => {
            reach(CrashPoint::AfterReceipt);
            if !command.is_long_running {
                metrics::command(&command.receipt.device_id, command.durable_after);
            }
            let span = (command.trace.as_ref()).and_then(|it| it.span.downcast_ref::<Span>());
            if let Some(span) = span.filter(|span| span.is_recording()) {
                end_span(span, &command);
            }
        }
    }
}

fn end_span(span: &Span, command: &CommandReport) {
    let receipt = &command.receipt;
    span.set(key::RECEIPT_ID, receipt.receipt_id);
    span.set(key::STATUS, receipt.status);
    receipt.error.iter().for_each(|error| span.fail(error));

    let at = |kind| {
        let mut steps = receipt.vendor.fabric.steps.iter();
        let step = steps.find(|step| step.step == kind)?;
        Some(Duration::from_micros(step.at_us))
    };
    let (checked, answered) = (at(StepKind::Checked), at(StepKind::Answered));
    let ended = Some(command.ended_after);
    for (name, from, to) in [
        ("envelope", Some(Duration::ZERO), checked.or(ended)),
        ("journal intent", checked, at(StepKind::Journalled)),
        ("driver", at(StepKind::Dispatched), answered.or(ended)),
        ("readback", answered, at(StepKind::ReadBack)),
        ("journal receipt", ended, Some(command.durable_after)),
    ] {
        if let Some((from, to)) = from.zip(to) {
            span.part(name, from..to);
        }
    }
}
