//! A command's spans and duration. The spans come from its receipt's steps, so the two agree.

use std::time::Duration;

use fabric_schemas::receipt::{Receipt, StepKind};
use fabric_telemetry::{Span, key, metrics};

use super::Operation;

impl Operation {
    /// Puts the command in its caller's trace, and the trace's id in its receipt.
    pub fn trace(&self, traceparent: Option<&str>, label: Option<String>) {
        let span =
            (self.span).get_or_init(|| Span::serve("command", traceparent, label.as_deref()));
        let id = span.trace_id();
        self.amend(|receipt| {
            span.set(key::DEVICE, receipt.device_id.path());
            span.set(key::CAPABILITY, &receipt.capability_id);
            span.set(key::COMMAND_ID, receipt.command_id);
            let origin = &mut receipt.vendor.fabric;
            origin.trace_id = label.or_else(|| id.clone());
            origin.w3c_trace_id = id.filter(|id| origin.trace_id.as_ref() != Some(id));
        });
    }

    /// For the moment at which `receipt`, the final one, has become durable.
    pub(super) fn observe(&self, receipt: &Receipt) {
        let now = self.began.elapsed();
        if !self.nature.long_running {
            metrics::command(&receipt.device_id, now);
        }
        let Some(span) = self.span.get().filter(|span| span.is_recording()) else {
            return;
        };
        span.set(key::RECEIPT_ID, receipt.receipt_id);
        span.set(key::STATUS, receipt.status);
        receipt.error.iter().for_each(|error| span.fail(error));

        let ended = self.state.lock().ending.unwrap_or(now);
        let at = |kind| {
            let mut steps = receipt.vendor.fabric.steps.iter();
            let step = steps.find(|step| step.step == kind)?;
            Some(Duration::from_micros(step.at_us))
        };
        let (checked, answered) = (at(StepKind::Checked), at(StepKind::Answered));
        for (name, from, to) in [
            ("envelope", Some(Duration::ZERO), checked.or(Some(ended))),
            ("journal intent", checked, at(StepKind::Journalled)),
            ("driver", at(StepKind::Dispatched), answered.or(Some(ended))),
            ("readback", answered, at(StepKind::ReadBack)),
            ("journal receipt", Some(ended), Some(now)),
        ] {
            if let Some((from, to)) = from.zip(to) {
                span.part(name, from..to);
            }
        }
    }
}
