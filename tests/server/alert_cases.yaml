# Cases for `promtool test rules`: each alert fires when it should, and not before or nearby.
rule_files: [../../monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'muster_oldest_pending_seconds{job="muster",team="slow"}', values: 43000+60x20}
      - {series: 'muster_oldest_pending_seconds{job="muster",team="quick"}', values: 600x20}
    alert_rule_test:
      - {alertname: MusterJobPendingTooLong, eval_time: 3m}
      - alertname: MusterJobPendingTooLong
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: muster, team: slow, severity: warning}
            exp_annotations: {summary: A job of team slow has waited for over 12 hours.}

  - interval: 1m
    input_series:
      - {series: 'muster_guarantee_unmet_gpus{job="muster",team="owed",gpu_class="h100"}', values: 8x40}
      - {series: 'muster_guarantee_unmet_gpus{job="muster",team="recalled",gpu_class="h100"}', values: 8x11 0x30}
    alert_rule_test:
      - {alertname: MusterGuaranteeNotMet, eval_time: 20m}
      - alertname: MusterGuaranteeNotMet
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: muster, team: owed, gpu_class: h100, severity: critical}
            exp_annotations: {summary: Team owed has waited 30 minutes for h100 GPUs that its guarantee covers.}

  - interval: 1m
    input_series:
      - {series: 'muster_booking_short_gpus{job="muster",team="short",gpu_class="h100"}', values: 8x40}
      - {series: 'muster_booking_short_gpus{job="muster",team="mended",gpu_class="h100"}', values: 8x11 0x30}
    alert_rule_test:
      - {alertname: MusterBookingAtRisk, eval_time: 20m}
      - alertname: MusterBookingAtRisk
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: muster, team: short, gpu_class: h100, severity: critical}
            exp_annotations: {summary: A booking of team short cannot have all its h100 GPUs.}

  - interval: 1m
    input_series:
      - {series: 'muster_gpu_fragmentation_ratio{job="muster",gpu_class="scattered"}', values: 0.9x70}
      - {series: 'muster_gpus_free{job="muster",gpu_class="scattered"}', values: 20x70}
      - {series: 'muster_gpus_installed{job="muster",gpu_class="scattered"}', values: 100x70}
      - {series: 'muster_pending_gpus{job="muster",team="a",gpu_class="scattered"}', values: 8x70}
      - {series: 'muster_gpu_fragmentation_ratio{job="muster",gpu_class="full"}', values: 1x70}
      - {series: 'muster_gpus_free{job="muster",gpu_class="full"}', values: 1x70}
      - {series: 'muster_gpus_installed{job="muster",gpu_class="full"}', values: 100x70}
      - {series: 'muster_pending_gpus{job="muster",team="a",gpu_class="full"}', values: 8x70}
      - {series: 'muster_gpu_fragmentation_ratio{job="muster",gpu_class="quiet"}', values: 0.9x70}
      - {series: 'muster_gpus_free{job="muster",gpu_class="quiet"}', values: 20x70}
      - {series: 'muster_gpus_installed{job="muster",gpu_class="quiet"}', values: 100x70}
      - {series: 'muster_pending_gpus{job="muster",team="a",gpu_class="quiet"}', values: 0x70}
    alert_rule_test:
      - alertname: MusterFragmented
        eval_time: 65m
        exp_alerts:
          - exp_labels: {job: muster, gpu_class: scattered, severity: warning}
            exp_annotations: {summary: Jobs wait while most free scattered GPUs are on partly used nodes.}

  - interval: 1m
    input_series:
      - {series: 'muster_stale_seconds{job="muster"}', values: 0 20 0 0 30+60x5 0}
    alert_rule_test:
      - {alertname: MusterViewStale, eval_time: 2m}
      - alertname: MusterViewStale
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: muster, severity: critical}
            exp_annotations: {summary: "Muster is out of touch with the API server, so its view is stale."}
      - {alertname: MusterViewStale, eval_time: 10m}

  # A leader and a standby: well for 10 minutes, stalled for 10, well for 10, and then only the standby.
  - interval: 1m
    input_series:
      - {series: 'up{job="muster",instance="a"}', values: 1x29 0x10}
      - {series: 'up{job="muster",instance="b"}', values: 1x40}
      - {series: 'muster_leader{job="muster",instance="a"}', values: 1x29 stale}
      - {series: 'muster_leader{job="muster",instance="b"}', values: 0x40}
      - {series: 'muster_stalled_seconds{job="muster",instance="a"}', values: 0x9 60+60x9 0x9 stale}
    alert_rule_test:
      - {alertname: MusterSchedulerStalled, eval_time: 9m}
      - alertname: MusterSchedulerStalled
        eval_time: 18m
        exp_alerts: &stalled
          - exp_labels: {job: muster, severity: critical}
            exp_annotations: {summary: "Muster is not deciding, so no job starts."}
      - {alertname: MusterSchedulerStalled, eval_time: 28m}
      - {alertname: MusterSchedulerStalled, eval_time: 35m, exp_alerts: *stalled}

  - interval: 1m
    input_series:
      - {series: 'muster_store_up{job="muster"}', values: 1x4 0x250}
      - {series: 'muster_store_damaged{job="muster"}', values: 0x4 2x250}
      - {series: 'muster_policy_valid{job="muster"}', values: 1x4 0x250}
      - {series: 'muster_paused{job="muster",kind="admission"}', values: 1x250}
    alert_rule_test:
      - {alertname: MusterStoreDown, eval_time: 4m}
      - {alertname: MusterPolicyInvalid, eval_time: 4m}
      - {alertname: MusterLeftPaused, eval_time: 3h}
      - alertname: MusterStoreDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: muster, severity: critical}
            exp_annotations: {summary: Muster cannot write to its database.}
      - {alertname: MusterStoreDamaged, eval_time: 4m}
      - alertname: MusterStoreDamaged
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: muster, severity: warning}
            exp_annotations: {summary: "Something in Muster's database is damaged, and `muster status` names it."}
      - alertname: MusterPolicyInvalid
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: muster, severity: warning}
            exp_annotations: {summary: "The policy file is invalid, and an older policy is in force."}
      - alertname: MusterLeftPaused
        eval_time: 4h5m
        exp_alerts:
          - exp_labels: {job: muster, kind: admission, severity: warning}
            exp_annotations: {summary: Muster's admission has been paused for 4 hours.}
      - alertname: MusterSchedulerStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Muster is not deciding, so no job starts."}

  - interval: 5m
    input_series:
      - {series: 'muster_nodes_faulty{job="muster",gpu_class="h100"}', values: 1x300}
      - {series: 'muster_gpus_quarantined{job="muster",gpu_class="h100"}', values: 8x300}
    alert_rule_test:
      - {alertname: MusterGpusUnhealthy, eval_time: 5m}
      - {alertname: MusterLongQuarantine, eval_time: 13h}
      - alertname: MusterGpusUnhealthy
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: muster, gpu_class: h100, severity: warning}
            exp_annotations: {summary: Nodes with h100 GPUs have hardware faults.}
      - alertname: MusterLongQuarantine
        eval_time: 24h10m
        exp_alerts:
          - exp_labels: {job: muster, gpu_class: h100, severity: warning}
            exp_annotations: {summary: Some h100 GPUs have been in quarantine for a day.}
