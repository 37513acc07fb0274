# Scrapes the facility of `labfabric up`. Copy its viewer.token beside this file, and start Prometheus here.
# For a real facility, change the addresses, and add `scheme: https` and `tls_config`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: labfabric-control
    authorization: &viewer {type: Bearer, credentials_file: viewer.token}
    static_configs:
      - {targets: ["127.0.0.1:7400"], labels: {instance: c1}}
      - {targets: ["127.0.0.1:7401"], labels: {instance: c2}}
      - {targets: ["127.0.0.1:7402"], labels: {instance: c3}}

  # A member lists the benches and passes their metrics on. Name a load balancer here if you
  # have one, or the benches' metrics pause while this member is down.
  - job_name: labfabric-node
    authorization: *viewer
    http_sd_configs:
      - url: http://127.0.0.1:7400/metrics/targets
        authorization: *viewer
        refresh_interval: 15s
