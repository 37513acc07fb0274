apiVersion: 1
datasources:
  - {name: Prometheus, type: prometheus, url: "http://127.0.0.1:9090", isDefault: true}
  - {name: Jaeger, type: jaeger, url: "http://127.0.0.1:16686"}
  - {name: Loki, type: loki, url: "http://127.0.0.1:3100"}
