# A simulated facility with its telemetry, on a Linux host's loopback. Grafana is at http://127.0.0.1:3000.
#
#     docker compose -f deploy/docker/compose.yml up --build
#     docker compose -f deploy/docker/compose.yml exec facility labfabric devices
name: labfabric

services:
  # `up` listens on loopback only, so it and its readers share the host's network.
  facility:
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
    command: [up, --dir, lab]
    network_mode: host
    init: true
    stop_grace_period: 70s
    environment:
      OTEL_EXPORTER_OTLP_ENDPOINT: http://127.0.0.1:4318
      OTEL_METRICS_EXPORTER: none
      MHS_TOKEN_FILE: lab/operator.token
    volumes: ["facility:/var/lib/labfabric"]
    healthcheck: {test: [CMD, labfabric, status], interval: 5s, start_period: 60s}

  # It passes on the viewer's token, so that Prometheus need not see the facility's keys.
  token:
    image: debian:bookworm-slim
    command: [install, -o, nobody, -m, "400", /facility/lab/viewer.token, /token/]
    network_mode: none
    volumes: ["facility:/facility:ro", "token:/token"]
    depends_on: {facility: {condition: service_healthy}}

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/scrape/prometheus.yml, --storage.tsdb.path=/prometheus, --web.listen-address=127.0.0.1:9090]
    network_mode: host
    volumes:
      - token:/scrape
      - ../prometheus/prometheus.yml:/scrape/prometheus.yml:ro
      - ../prometheus/alerts.yml:/scrape/alerts.yml:ro
    depends_on: {token: {condition: service_completed_successfully}}

  collector:
    image: otel/opentelemetry-collector-contrib:0.128.0
    environment:
      LISTEN: 0.0.0.0
      TRACES_URL: http://jaeger:4318
      LOGS_URL: http://loki:3100/otlp
    volumes: ["../otel-collector.yml:/etc/otelcol-contrib/config.yaml:ro"]
    ports: ["127.0.0.1:4318:4318"]

  jaeger:
    image: jaegertracing/all-in-one:1.70.0
    ports: ["127.0.0.1:16686:16686"]

  loki:
    image: grafana/loki:3.5.1
    ports: ["127.0.0.1:3100:3100"]

  grafana:
    image: grafana/grafana:12.0.2
    network_mode: host
    environment: {GF_SERVER_HTTP_ADDR: 127.0.0.1}
    volumes:
      - ./grafana-sources.yml:/etc/grafana/provisioning/datasources/labfabric.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/labfabric.yml:ro
      - ../grafana:/dashboards:ro

volumes:
  facility:
  token:
