# Each `runbook_url` is relative to the root of the source. Put the address of your copy before it.
groups:
  - name: labfabric
    rules:
      - alert: LabfabricSafeStateUnconfirmed
        expr: labfabric_device_unsafe == 1
        for: 30s
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.labfabric_device }} was told to stop and has not confirmed it"
          runbook_url: docs/runbook-alerts.md#a-safe-state-is-not-confirmed
      - alert: LabfabricStopEscaped
        expr: increase(labfabric_stop_escapes_total[15m]) > 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.labfabric_device }} left its safe state while it was stopped"
          runbook_url: docs/runbook-alerts.md#a-stopped-instrument-came-on
      - alert: LabfabricNoMemberReady
        expr: (sum(labfabric_ready and on (instance) labfabric_raft_term) or vector(0)) == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "No control member can pass commands"
          runbook_url: docs/runbook-alerts.md#no-member-is-ready
      - alert: LabfabricBenchOffline
        expr: max by (labfabric_bench) (labfabric_bench_online) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "No member can reach the bench {{ $labels.labfabric_bench }}"
          runbook_url: docs/runbook-alerts.md#a-bench-is-offline
      - alert: LabfabricBenchForked
        expr: max by (labfabric_bench) (labfabric_bench_forked) == 1
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.labfabric_bench }} does not continue its chain of evidence"
          runbook_url: docs/runbook-alerts.md#a-bench-has-forked
      - alert: LabfabricAlarm
        expr: max by (labfabric_kind, labfabric_process) (labfabric_alarms{labfabric_kind!~"certificate|disk|offline|stop"}) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.labfabric_process }} has a {{ $labels.labfabric_kind }} alarm"
          runbook_url: docs/runbook-alerts.md#a-process-has-an-alarm
      - alert: LabfabricBenchNotReady
        expr: labfabric_ready == 0 and on (instance) labfabric_members_linked
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "The bench {{ $labels.instance }} runs and refuses commands"
          runbook_url: docs/runbook-alerts.md#a-bench-refuses-commands
      - alert: LabfabricMemberDown
        expr: min by (labfabric_member) (labfabric_member_online) == 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "A member has lost touch with {{ $labels.labfabric_member }}"
          runbook_url: docs/runbook-alerts.md#a-member-is-down
      - alert: LabfabricMemberBehind
        expr: max by (labfabric_member) (labfabric_raft_lag) > 1000
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.labfabric_member }} is far behind the leader"
          runbook_url: docs/runbook-alerts.md#a-member-is-behind
      - alert: LabfabricDeviceOffline
        expr: labfabric_device_online == 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "The instrument {{ $labels.labfabric_device }} does not answer"
          runbook_url: docs/runbook-alerts.md#an-instrument-does-not-answer
      - alert: LabfabricDeviceStopped
        expr: labfabric_device_latched == 1
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.labfabric_device }} is stopped and awaits a reset"
          runbook_url: docs/runbook-alerts.md#a-device-is-stopped
      - alert: LabfabricOutcomeUnknown
        expr: labfabric_device_unsettled > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "Nobody knows what a command did to {{ $labels.labfabric_device }}"
          runbook_url: docs/runbook-alerts.md#an-outcome-is-unknown
      - alert: LabfabricPersonNeeded
        expr: max(labfabric_approvals_pending) + max(labfabric_plans{labfabric_state="awaiting_decision"}) > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "An approval or a plan is waiting for an operator"
          runbook_url: docs/runbook-alerts.md#somebody-is-waiting-for-an-operator
      - alert: LabfabricEvidenceNotReplicated
        # A busy bench always has some. Their number then falls now and again.
        expr: labfabric_evidence_unreplicated > 0 and resets(labfabric_evidence_unreplicated[5m]) == 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "Receipts of {{ $labels.instance }} are not reaching the record"
          runbook_url: docs/runbook-alerts.md#evidence-is-not-replicated
      - alert: LabfabricSlowDisk
        expr: histogram_quantile(0.9, sum by (le, instance) (rate(labfabric_sync_duration_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "Durable writes at {{ $labels.instance }} take over 250 ms"
          runbook_url: docs/runbook-alerts.md#a-disk-is-slow
      - alert: LabfabricDiskFilling
        expr: labfabric_disk_available_bytes < 2^30
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} has under 1 GiB of disk left"
          runbook_url: docs/runbook-alerts.md#a-disk-is-filling
      - alert: LabfabricCertificateEnding
        expr: labfabric_certificate_expiry_seconds - time() < 30 * 86400
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "The {{ $labels.labfabric_certificate }} certificate of {{ $labels.instance }} ends within 30 days"
          runbook_url: docs/runbook-alerts.md#a-certificate-is-ending
      - alert: LabfabricNotScraped
        # A target that fails, or a bench that the members know and that is no target.
        expr: >-
          max by (instance) (up{job=~"labfabric-.+"}) == 0
          or max by (instance) (label_replace(max by (labfabric_bench) (labfabric_bench_online), "instance", "$1", "labfabric_bench", "(.+)"))
          unless on (instance) up
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "Prometheus gets no metrics of {{ $labels.instance }}, so its alerts cannot fire"
          runbook_url: docs/runbook-alerts.md#a-process-is-not-scraped
