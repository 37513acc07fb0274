//! Where the signals go, as the standard `OTEL_*` variables say.

use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use opentelemetry::KeyValue;
use opentelemetry::metrics::MeterProvider;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{LogExporter, MetricExporter, SpanExporter, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::logs::SdkLoggerProvider;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::resource::EnvResourceDetector;
use opentelemetry_sdk::trace::SdkTracerProvider;

use crate::{SCOPE, log, metrics, trace};

/// How long an ending process waits for its collector.
const FLUSH_WITHIN: Duration = Duration::from_secs(2);

/// Whose signals they are.
pub struct Process<'a> {
    pub service: &'static str,
    pub facility: &'a str,
    pub name: &'a str,
}

#[derive(Debug, thiserror::Error)]
pub enum TelemetryError {
    #[error("{name} is {value:?}; it can be {choices}")]
    Choice {
        name: String,
        value: String,
        choices: String,
    },
    #[error("the OTEL_* variables cannot be used: {0}")]
    Exporter(#[from] opentelemetry_otlp::ExporterBuildError),
    #[error("metrics cannot be kept: {0}")]
    Metrics(#[from] opentelemetry_sdk::error::OTelSdkError),
}

pub struct Telemetry {
    traces: Option<SdkTracerProvider>,
    logs: Option<SdkLoggerProvider>,
    meters: SdkMeterProvider,
}

/// How one signal travels.
#[derive(Debug, PartialEq)]
enum Route {
    Nowhere,
    /// As the exporter finds out by itself.
    Usual,
    /// By itself the exporter would trust no certificate.
    SecureGrpc,
}

impl Route {
    /// Nothing is sent unless an endpoint or the exporter is named.
    fn of(signal: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, TelemetryError> {
        let lower = |name: &str| variable(name).map(|value| value.to_ascii_lowercase());
        let choice = |name: &str, choices: &[&str]| match lower(name) {
            Some(value) if !choices.contains(&value.as_str()) => Err(TelemetryError::Choice {
                name: name.to_owned(),
                value,
                choices: choices.join(" or "),
            }),
            value => Ok(value),
        };
        let setting = |what: &str| {
            let own = format!("OTEL_EXPORTER_OTLP_{signal}_{what}");
            variable(&own).map_or_else(|| format!("OTEL_EXPORTER_OTLP_{what}"), |_| own.clone())
        };
        if lower("OTEL_SDK_DISABLED").as_deref() == Some("true") {
            return Ok(Self::Nowhere);
        }
        let endpoint = lower(&setting("ENDPOINT"));
        let exporters: &[_] = match signal {
            "METRICS" => &["otlp", "prometheus", "none"],
            _ => &["otlp", "none"],
        };
        let exporter = choice(&format!("OTEL_{signal}_EXPORTER"), exporters)?;
        if !exporter.map_or(endpoint.is_some(), |named| named == "otlp") {
            return Ok(Self::Nowhere);
        }
        let protocol = choice(&setting("PROTOCOL"), &["http/protobuf", "grpc"])?;
        let is_plain = endpoint.is_none_or(|url| url.starts_with("http://"));
        Ok(match protocol.as_deref() {
            Some("grpc") if !is_plain => Self::SecureGrpc,
            _ => Self::Usual,
        })
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

macro_rules! exporter {
    ($kind:ident, $signal:literal) => {
        match Route::of($signal, variable)? {
            Route::Nowhere => None,
            Route::Usual => Some($kind::builder().build()?),
            Route::SecureGrpc => {
                let tls = ClientTlsConfig::new().with_enabled_roots();
                Some($kind::builder().with_tonic().with_tls_config(tls).build()?)
            }
        }
    };
}

impl Telemetry {
    /// Call it once, inside the runtime. Each exporter has its own thread and a bounded queue.
    pub fn start(process: &Process<'_>) -> Result<Self, TelemetryError> {
        #[expect(deprecated, reason = "ring is the provider that builds without cmake")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let resource = process.resource();

        let traces = exporter!(SpanExporter, "TRACES").map(|exporter| {
            SdkTracerProvider::builder()
                .with_resource(resource.clone())
                .with_id_generator(trace::Ids::default())
                .with_batch_exporter(exporter)
                .build()
        });
        if let Some(provider) = &traces {
            trace::install(provider.tracer(SCOPE));
        }

        let logs = exporter!(LogExporter, "LOGS").map(|exporter| {
            let provider = SdkLoggerProvider::builder().with_resource(resource.clone());
            provider.with_batch_exporter(exporter).build()
        });
        logs.iter().for_each(log::send_to);

        let registry = prometheus::Registry::new();
        let scraped = opentelemetry_prometheus::exporter()
            .with_registry(registry.clone())
            .scope_info_enabled(false);
        let mut meters = SdkMeterProvider::builder()
            .with_resource(resource)
            .with_reader(scraped.build()?);
        if let Some(exporter) = exporter!(MetricExporter, "METRICS") {
            meters = meters.with_periodic_exporter(exporter);
        }
        let meters = meters.build();
        metrics::install(&meters.meter(SCOPE), registry);
        Ok(Self {
            traces,
            logs,
            meters,
        })
    }

    /// Sends what is queued, if the collector is quick about it. It blocks.
    pub fn finish(self) {
        let (sending, sent) = mpsc::channel::<()>();
        thread::spawn(move || {
            let _until_done = sending;
            // The exporters log their own failures.
            let _ = self.traces.map(|provider| provider.shutdown());
            let _ = self.logs.map(|provider| provider.shutdown());
            let _ = self.meters.shutdown();
        });
        let _ = sent.recv_timeout(FLUSH_WITHIN);
    }
}

impl Process<'_> {
    /// The environment has the last word on each attribute.
    fn resource(&self) -> Resource {
        let named = variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name));
        Resource::builder()
            .with_service_name(self.service)
            .with_attributes([
                KeyValue::new("service.namespace", self.facility.to_owned()),
                KeyValue::new("service.instance.id", self.name.to_owned()),
                KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
            ])
            .with_detector(Box::new(EnvResourceDetector::new()))
            .with_attributes(named)
            .build()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `settings` are `NAME=value`, without `OTEL_`, and with `~` for `EXPORTER_OTLP_`.
    fn route(settings: &str) -> Result<Route, String> {
        let settings = settings.replace('~', "EXPORTER_OTLP_");
        let variable = |name: &str| {
            let mut pairs = settings.split(' ').filter_map(|pair| pair.split_once('='));
            let found = pairs.find(|(key, _)| name.strip_prefix("OTEL_") == Some(key));
            found.map(|(_, value)| value.to_owned())
        };
        Route::of("TRACES", variable).map_err(|error| error.to_string())
    }

    #[test]
    fn a_signal_is_sent_only_when_asked_for() {
        for (settings, expected) in [
            ("", Route::Nowhere),
            ("~PROTOCOL=grpc", Route::Nowhere),
            ("~LOGS_ENDPOINT=http://c", Route::Nowhere),
            ("~ENDPOINT=http://c TRACES_EXPORTER=none", Route::Nowhere),
            ("~ENDPOINT=http://c SDK_DISABLED=TRUE", Route::Nowhere),
            ("TRACES_EXPORTER=otlp", Route::Usual),
            ("~TRACES_ENDPOINT=https://c", Route::Usual),
            ("~ENDPOINT=http://c ~PROTOCOL=grpc", Route::Usual),
            ("~ENDPOINT=https://c ~PROTOCOL=GRPC", Route::SecureGrpc),
        ] {
            assert_eq!(route(settings), Ok(expected), "{settings}");
        }
    }

    #[test]
    fn a_choice_that_is_not_offered_is_refused_by_name() {
        assert_eq!(
            route("~ENDPOINT=http://c ~PROTOCOL=grpc ~TRACES_PROTOCOL=http/json").unwrap_err(),
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL is \"http/json\"; it can be http/protobuf or grpc"
        );
        assert!(route("TRACES_EXPORTER=zipkin").is_err());
    }
}
