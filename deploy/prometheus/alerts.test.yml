# `promtool test rules alerts.test.yml`. Each case is healthy for an hour, and then is not.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'labfabric_device_unsafe{instance="b1",labfabric_device="b1/psu"}', values: 0+0x59 1+0x60}
    alert_rule_test:
      - {alertname: LabfabricSafeStateUnconfirmed, eval_time: 59m}
      - alertname: LabfabricSafeStateUnconfirmed
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: page, instance: b1, labfabric_device: b1/psu}
            exp_annotations:
              summary: b1/psu was told to stop and has not confirmed it
              runbook_url: docs/runbook-alerts.md#a-safe-state-is-not-confirmed
  - interval: 1m
    input_series:
      - {series: 'labfabric_stop_escapes_total{instance="b1",labfabric_device="b1/psu"}', values: 0+0x59 1+0x60}
      # This one escaped long ago, and its bench restarts.
      - {series: 'labfabric_stop_escapes_total{instance="b2",labfabric_device="b2/psu"}', values: 2+0x59 0+0x60}
    alert_rule_test:
      - {alertname: LabfabricStopEscaped, eval_time: 59m}
      - alertname: LabfabricStopEscaped
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: page, instance: b1, labfabric_device: b1/psu}
            exp_annotations:
              summary: b1/psu left its safe state while it was stopped
              runbook_url: docs/runbook-alerts.md#a-stopped-instrument-came-on
      - {alertname: LabfabricStopEscaped, eval_time: 90m}
  - interval: 1m
    input_series:
      - {series: 'labfabric_ready{instance="c1"}', values: 1+0x59 0+0x60}
      - {series: 'labfabric_raft_term{instance="c1"}', values: 3+0x120}
      - {series: 'labfabric_ready{instance="b1"}', values: 1+0x120}
    alert_rule_test:
      - {alertname: LabfabricNoMemberReady, eval_time: 59m}
      - alertname: LabfabricNoMemberReady
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: No control member can pass commands
              runbook_url: docs/runbook-alerts.md#no-member-is-ready
  - interval: 1m
    input_series:
      - {series: 'labfabric_bench_online{instance="c1",labfabric_bench="b1"}', values: 0+0x120}
      - {series: 'labfabric_bench_online{instance="c2",labfabric_bench="b1"}', values: 1+0x59 0+0x60}
    alert_rule_test:
      - {alertname: LabfabricBenchOffline, eval_time: 59m}
      - alertname: LabfabricBenchOffline
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: page, labfabric_bench: b1}
            exp_annotations:
              summary: No member can reach the bench b1
              runbook_url: docs/runbook-alerts.md#a-bench-is-offline
  - interval: 1m
    input_series:
      - {series: 'labfabric_bench_forked{instance="c1",labfabric_bench="b1"}', values: 0+0x59 1+0x60}
    alert_rule_test:
      - {alertname: LabfabricBenchForked, eval_time: 59m}
      - alertname: LabfabricBenchForked
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: page, labfabric_bench: b1}
            exp_annotations:
              summary: b1 does not continue its chain of evidence
              runbook_url: docs/runbook-alerts.md#a-bench-has-forked
  - interval: 1m
    input_series:
      - {series: 'labfabric_alarms{instance="c1",labfabric_kind="damage",labfabric_process="c3"}', values: 0+0x59 1+0x60}
    alert_rule_test:
      - {alertname: LabfabricAlarm, eval_time: 59m}
      - alertname: LabfabricAlarm
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: page, labfabric_kind: damage, labfabric_process: c3}
            exp_annotations:
              summary: c3 has a damage alarm
              runbook_url: docs/runbook-alerts.md#a-process-has-an-alarm
  - interval: 1m
    input_series:
      - {series: 'labfabric_ready{instance="b1"}', values: 1+0x59 0+0x60}
      - {series: 'labfabric_members_linked{instance="b1"}', values: 3+0x120}
      - {series: 'labfabric_ready{instance="c1"}', values: 0+0x120}
    alert_rule_test:
      - {alertname: LabfabricBenchNotReady, eval_time: 59m}
      - alertname: LabfabricBenchNotReady
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: page, instance: b1}
            exp_annotations:
              summary: The bench b1 runs and refuses commands
              runbook_url: docs/runbook-alerts.md#a-bench-refuses-commands
  - interval: 1m
    input_series:
      - {series: 'labfabric_member_online{instance="c1",labfabric_member="c3"}', values: 1+0x59 0+0x60}
      - {series: 'labfabric_member_online{instance="c2",labfabric_member="c3"}', values: 1+0x120}
    alert_rule_test:
      - {alertname: LabfabricMemberDown, eval_time: 59m}
      - alertname: LabfabricMemberDown
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: ticket, labfabric_member: c3}
            exp_annotations:
              summary: A member has lost touch with c3
              runbook_url: docs/runbook-alerts.md#a-member-is-down
  - interval: 1m
    input_series:
      - {series: 'labfabric_raft_lag{instance="c1",labfabric_member="c3"}', values: 5+0x59 2000+0x60}
    alert_rule_test:
      - {alertname: LabfabricMemberBehind, eval_time: 59m}
      - alertname: LabfabricMemberBehind
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: ticket, labfabric_member: c3}
            exp_annotations:
              summary: c3 is far behind the leader
              runbook_url: docs/runbook-alerts.md#a-member-is-behind
  - interval: 1m
    input_series:
      - {series: 'labfabric_device_online{instance="b1",labfabric_device="b1/psu"}', values: 1+0x59 0+0x60}
    alert_rule_test:
      - {alertname: LabfabricDeviceOffline, eval_time: 59m}
      - alertname: LabfabricDeviceOffline
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: ticket, instance: b1, labfabric_device: b1/psu}
            exp_annotations:
              summary: The instrument b1/psu does not answer
              runbook_url: docs/runbook-alerts.md#an-instrument-does-not-answer
  - interval: 1m
    input_series:
      - {series: 'labfabric_device_latched{instance="b1",labfabric_device="b1/psu"}', values: 0+0x59 1+0x60}
    alert_rule_test:
      - {alertname: LabfabricDeviceStopped, eval_time: 59m}
      - alertname: LabfabricDeviceStopped
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: ticket, instance: b1, labfabric_device: b1/psu}
            exp_annotations:
              summary: b1/psu is stopped and awaits a reset
              runbook_url: docs/runbook-alerts.md#a-device-is-stopped
  - interval: 1m
    input_series:
      - {series: 'labfabric_device_unsettled{instance="b1",labfabric_device="b1/psu"}', values: 0+0x59 1+0x60}
    alert_rule_test:
      - {alertname: LabfabricOutcomeUnknown, eval_time: 59m}
      - alertname: LabfabricOutcomeUnknown
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: ticket, instance: b1, labfabric_device: b1/psu}
            exp_annotations:
              summary: Nobody knows what a command did to b1/psu
              runbook_url: docs/runbook-alerts.md#an-outcome-is-unknown
  - interval: 1m
    input_series:
      - {series: 'labfabric_approvals_pending{instance="c1"}', values: 0+0x120}
      - {series: 'labfabric_plans{instance="c1",labfabric_state="awaiting_decision"}', values: 0+0x59 1+0x60}
      - {series: 'labfabric_plans{instance="c1",labfabric_state="running"}', values: 1+0x120}
    alert_rule_test:
      - {alertname: LabfabricPersonNeeded, eval_time: 59m}
      - alertname: LabfabricPersonNeeded
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: An approval or a plan is waiting for an operator
              runbook_url: docs/runbook-alerts.md#somebody-is-waiting-for-an-operator
  - interval: 1m
    input_series:
      - {series: 'labfabric_evidence_unreplicated{instance="b1"}', values: 0+0x59 4+0x60}
      - {series: 'labfabric_evidence_unreplicated{instance="b2"}', values: 900-5x120}
    alert_rule_test:
      - {alertname: LabfabricEvidenceNotReplicated, eval_time: 59m}
      - alertname: LabfabricEvidenceNotReplicated
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: ticket, instance: b1}
            exp_annotations:
              summary: Receipts of b1 are not reaching the record
              runbook_url: docs/runbook-alerts.md#evidence-is-not-replicated
  - interval: 1m
    input_series:
      - {series: 'labfabric_sync_duration_seconds_bucket{instance="b1",le="0.25"}', values: 0+10x59 590+0x60}
      - {series: 'labfabric_sync_duration_seconds_bucket{instance="b1",le="0.5"}', values: 0+10x120}
      - {series: 'labfabric_sync_duration_seconds_bucket{instance="b1",le="+Inf"}', values: 0+10x120}
    alert_rule_test:
      - {alertname: LabfabricSlowDisk, eval_time: 59m}
      - alertname: LabfabricSlowDisk
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: ticket, instance: b1}
            exp_annotations:
              summary: Durable writes at b1 take over 250 ms
              runbook_url: docs/runbook-alerts.md#a-disk-is-slow
  - interval: 1m
    input_series:
      - {series: 'labfabric_disk_available_bytes{instance="c1"}', values: 5000000000+0x59 900000000+0x60}
    alert_rule_test:
      - {alertname: LabfabricDiskFilling, eval_time: 59m}
      - alertname: LabfabricDiskFilling
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: page, instance: c1}
            exp_annotations:
              summary: c1 has under 1 GiB of disk left
              runbook_url: docs/runbook-alerts.md#a-disk-is-filling
  - interval: 1m
    input_series:
      - {series: 'labfabric_certificate_expiry_seconds{instance="c1",labfabric_certificate="api"}', values: 2595600+0x120}
    alert_rule_test:
      - {alertname: LabfabricCertificateEnding, eval_time: 59m}
      - alertname: LabfabricCertificateEnding
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: ticket, instance: c1, labfabric_certificate: api}
            exp_annotations:
              summary: The api certificate of c1 ends within 30 days
              runbook_url: docs/runbook-alerts.md#a-certificate-is-ending
  - interval: 1m
    input_series:
      - {series: 'up{job="labfabric-control",instance="c1"}', values: 1+0x120}
      - {series: 'up{job="labfabric-node",instance="b1"}', values: 1+0x59 0+0x60}
      - {series: 'up{job="other",instance="printer"}', values: 0+0x120}
      - {series: 'labfabric_bench_online{instance="c1",labfabric_bench="b1"}', values: 1+0x120}
      - {series: 'labfabric_bench_online{instance="c1",labfabric_bench="b2"}', values: _x60 1+0x60}
    alert_rule_test:
      - {alertname: LabfabricNotScraped, eval_time: 59m}
      - alertname: LabfabricNotScraped
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: ticket, instance: b1}
            exp_annotations:
              summary: Prometheus gets no metrics of b1, so its alerts cannot fire
              runbook_url: docs/runbook-alerts.md#a-process-is-not-scraped
          - exp_labels: {severity: ticket, instance: b2}
            exp_annotations:
              summary: Prometheus gets no metrics of b2, so its alerts cannot fire
              runbook_url: docs/runbook-alerts.md#a-process-is-not-scraped
