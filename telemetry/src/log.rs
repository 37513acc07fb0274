//! The process's log: standard error, and a collector once there is one.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use opentelemetry_appender_tracing::layer::OpenTelemetryTracingBridge;
use opentelemetry_sdk::logs::{SdkLogger, SdkLoggerProvider};
use parking_lot::Mutex;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer};

/// How often the log repeats one complaint of an exporter. A dead collector fails every batch.
const COMPLAIN_EVERY: Duration = Duration::from_secs(60);

static COLLECTOR: OnceLock<OpenTelemetryTracingBridge<SdkLoggerProvider, SdkLogger>> =
    OnceLock::new();

pub fn start(filter: EnvFilter) {
    let terminal = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        // A log that cannot be written must not take a bench down.
        .log_internal_errors(false);
    let registry = tracing_subscriber::registry().with(filter);
    registry.with(Relay::default()).with(terminal).init();
}

pub(crate) fn send_to(provider: &SdkLoggerProvider) {
    COLLECTOR.get_or_init(|| OpenTelemetryTracingBridge::new(provider));
}

/// Passes events to the collector, and keeps the exporters' own out of it and few.
#[derive(Default)]
struct Relay {
    complained: Mutex<HashMap<&'static str, Instant>>,
}

fn is_of_exporter(event: &Event<'_>) -> bool {
    event.metadata().target().starts_with("opentelemetry")
}

impl<S> Layer<S> for Relay
where
    S: Subscriber + for<'a> tracing_subscriber::registry::LookupSpan<'a>,
{
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        if !is_of_exporter(event) {
            return true;
        }
        let (mut complained, name) = (self.complained.lock(), event.metadata().name());
        let is_due = (complained.get(name)).is_none_or(|at| at.elapsed() >= COMPLAIN_EVERY);
        if is_due {
            complained.insert(name, Instant::now());
        }
        is_due
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        if let Some(collector) = COLLECTOR.get().filter(|_| !is_of_exporter(event)) {
            collector.on_event(event, context);
        }
    }
}
