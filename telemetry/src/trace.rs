//! Spans, and which trace a call belongs to.

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use fabric_schemas::{Digest, MhsError};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanBuilder, SpanKind, Status, TraceContextExt};
use opentelemetry::{Context, KeyValue, SpanId, TraceId};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator, SdkTracer};

use crate::key;

const TRACEPARENT: &str = "traceparent";

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

thread_local! {
    /// The trace of the root span that this thread is starting, if its caller has chosen one.
    static CHOSEN: Cell<Option<TraceId>> = const { Cell::new(None) };
}

pub(crate) fn install(tracer: SdkTracer) {
    TRACER.get_or_init(|| tracer);
}

/// The SDK takes a root span's trace id from its generator, and in no other way.
#[derive(Debug, Default)]
pub(crate) struct Ids(RandomIdGenerator);

impl IdGenerator for Ids {
    fn new_trace_id(&self) -> TraceId {
        CHOSEN.get().unwrap_or_else(|| self.0.new_trace_id())
    }

    fn new_span_id(&self) -> SpanId {
        self.0.new_span_id()
    }
}

/// It ends when its last clone is dropped. A process that does not trace only passes its
/// caller's context on.
#[derive(Clone, Default)]
pub struct Span {
    context: Context,
    began: Option<SystemTime>,
}

impl Span {
    /// The span of a call that this process serves. `label` is the caller's `trace_id`.
    pub fn serve(name: &'static str, traceparent: Option<&str>, label: Option<&str>) -> Self {
        let parent = [traceparent, label].into_iter().flatten().find_map(remote);
        let parent = parent.unwrap_or_default();
        let Some(tracer) = TRACER.get() else {
            let (context, began) = (parent, None);
            return Self { context, began };
        };
        let began = SystemTime::now();
        CHOSEN.set(label.map(trace_of));
        let span = SpanBuilder::from_name(name)
            .with_kind(SpanKind::Server)
            .with_start_time(began)
            .start_with_context(tracer, &parent);
        CHOSEN.set(None);
        Self {
            began: span.is_recording().then_some(began),
            context: parent.with_span(span),
        }
    }

    pub fn is_recording(&self) -> bool {
        self.began.is_some()
    }

    /// What the next process continues from.
    pub fn traceparent(&self) -> Option<String> {
        if !self.context.has_active_span() {
            return None;
        }
        let mut headers = HashMap::new();
        TraceContextPropagator::new().inject_context(&self.context, &mut headers);
        headers.remove(TRACEPARENT)
    }

    pub fn trace_id(&self) -> Option<String> {
        let id = self.context.span().span_context().trace_id();
        (id != TraceId::INVALID).then(|| id.to_string())
    }

    pub fn set(&self, key: &'static str, value: impl ToString) {
        if self.is_recording() {
            (self.context.span()).set_attribute(KeyValue::new(key, value.to_string()));
        }
    }

    /// Only the code leaves the process: a message may quote an input.
    pub fn fail(&self, error: &MhsError) {
        self.set(key::ERROR_TYPE, &error.code);
        self.context.span().set_status(Status::error(""));
    }

    /// Adds a child that is over already. Its times count from this span's start.
    pub fn part(&self, name: &'static str, during: Range<Duration>) {
        if let Some((tracer, began)) = TRACER.get().zip(self.began) {
            SpanBuilder::from_name(name)
                .with_start_time(began + during.start)
                .start_with_context(tracer, &self.context)
                .end_with_timestamp(began + during.end);
        }
    }
}

/// None unless it is a valid W3C `traceparent`.
fn remote(traceparent: &str) -> Option<Context> {
    // The propagator takes numbers of any width.
    let widths = traceparent.split('-').map(str::len).take(4);
    widths.eq([2, 32, 16, 2]).then_some(())?;
    let headers = HashMap::from([(TRACEPARENT.to_owned(), traceparent.to_owned())]);
    let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
    context.has_active_span().then_some(context)
}

/// 32 hex digits, or a UUID, name their trace. Any other text stands for its hash.
fn trace_of(label: &str) -> TraceId {
    let digits = label.replace('-', "");
    let named = TraceId::from_hex(&digits).ok();
    let named = named.filter(|id| digits.len() == 32 && *id != TraceId::INVALID);
    named.unwrap_or_else(|| {
        let Digest(hash) = Digest::of_bytes(label.as_bytes());
        TraceId::from_bytes(std::array::from_fn(|index| hash[index]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

    #[test]
    fn a_label_names_its_trace_or_stands_for_its_hash() {
        for (label, trace) in [
            (TRACE, TRACE),
            ("4BF92F35-77B3-4DA6-A3CE-929D0E0E4736", TRACE),
            ("abc", "ba7816bf8f01cfea414140de5dae2223"),
        ] {
            assert_eq!(trace_of(label).to_string(), trace);
        }
        assert_ne!(trace_of(&"0".repeat(32)), TraceId::INVALID);
    }

    #[test]
    fn a_process_that_does_not_trace_passes_on_a_valid_parent_and_no_other() {
        let parent = format!("00-{TRACE}-00f067aa0ba902b7-01");
        let span = Span::serve("call", Some(&parent), Some("run 7"));
        assert_eq!(span.traceparent().as_ref(), Some(&parent));
        assert_eq!(span.trace_id().as_deref(), Some(TRACE));
        for broken in [&parent[1..], &parent.replace("-00f0", "-f0"), "00"] {
            let broken = Span::serve("call", Some(broken), None);
            assert_eq!((broken.traceparent(), broken.trace_id()), (None, None));
        }
    }
}
