//! What operators are told of each call: its duration, and its span.

use fabric_facade::methods::{Kind, MethodId};
use fabric_schemas::MhsError;
use fabric_telemetry::{Span, key, metrics};
use serde_json::Value;
use tokio::time::Instant;

use crate::admission::Arrival;
use crate::methods::{self, Call};

pub struct Observed {
    method: &'static str,
    arrived: Instant,
    span: Span,
}

impl Observed {
    /// Polls and heartbeats get a span only in a trace of their caller's.
    pub fn begin(method: &str, arrival: &Arrival, call: &mut Call<'_>) -> Self {
        let id = MethodId::from_name(method);
        let method = id.map_or(key::OTHER, MethodId::name);
        let parent = arrival.traceparent.as_deref();
        let label = call.params.get("trace_id").and_then(Value::as_str);
        if parent.or(label).is_some() || matches!(methods::kind(id), Kind::Effect | Kind::Urgent) {
            call.span = Span::serve(method, parent, label);
            call.span.set(key::RPC_SYSTEM, "jsonrpc");
            call.span.set(key::RPC_METHOD, method);
            call.span.set(key::USER, &arrival.caller.principal.id);
        }
        Self {
            method,
            arrived: arrival.at,
            span: call.span.clone(),
        }
    }

    pub fn end(self, error: Option<&MhsError>) {
        metrics::call(self.method, error, self.arrived.elapsed());
        error.into_iter().for_each(|error| self.span.fail(error));
    }
}
