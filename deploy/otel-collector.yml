# For the OpenTelemetry Collector (contrib). Processes send to it with
# OTEL_EXPORTER_OTLP_ENDPOINT=http://HOST:4318. Off loopback, add `tls` to each protocol.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "${env:LISTEN:-127.0.0.1}:4317"}
      http: {endpoint: "${env:LISTEN:-127.0.0.1}:4318"}

processors:
  memory_limiter: {check_interval: 1s, limit_mib: 512}
  batch: {}

exporters:
  # Scrape it with `honor_labels: true`, so that `instance` stays the process's name.
  prometheus:
    endpoint: "${env:LISTEN:-127.0.0.1}:8889"
    metric_expiration: 2m
  # Any stores that take OTLP, such as Tempo or Jaeger, and Loki.
  otlphttp/traces: {endpoint: "${env:TRACES_URL}"}
  otlphttp/logs: {endpoint: "${env:LOGS_URL}"}

service:
  pipelines:
    metrics: {receivers: [otlp], processors: [memory_limiter, batch], exporters: [prometheus]}
    traces: {receivers: [otlp], processors: [memory_limiter, batch], exporters: [otlphttp/traces]}
    logs: {receivers: [otlp], processors: [memory_limiter, batch], exporters: [otlphttp/logs]}
