# Prometheus alert rules for Muster. They expect its scrape job's name to contain "muster".
# docs/monitoring.md says what to do about each.
groups:
  - name: muster
    rules:
      - alert: MusterJobPendingTooLong
        expr: max by (job, team) (muster_oldest_pending_seconds) > 12 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A job of team {{ $labels.team }} has waited for over 12 hours.

      - alert: MusterGuaranteeNotMet
        # Longer than a recall takes with the default notice and minimum run time.
        expr: max by (job, team, gpu_class) (muster_guarantee_unmet_gpus) > 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: Team {{ $labels.team }} has waited 30 minutes for {{ $labels.gpu_class }} GPUs that its guarantee covers.

      - alert: MusterBookingAtRisk
        expr: max by (job, team, gpu_class) (muster_booking_short_gpus) > 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: A booking of team {{ $labels.team }} cannot have all its {{ $labels.gpu_class }} GPUs.

      - alert: MusterFragmented
        # Scattered GPUs matter only when there are enough of them to serve a job that waits.
        expr: |
          max by (job, gpu_class) (muster_gpu_fragmentation_ratio) > 0.5
          and max by (job, gpu_class) (muster_gpus_free / muster_gpus_installed) > 0.05
          and sum by (job, gpu_class) (muster_pending_gpus) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Jobs wait while most free {{ $labels.gpu_class }} GPUs are on partly used nodes.

      - alert: MusterSchedulerStalled
        # A server that is stuck cannot be scraped, so that counts as having no leader.
        expr: |
          max by (job) (muster_stalled_seconds) > 60
          or (count by (job) (up{job=~".*muster.*"}) unless max by (job) (muster_leader) == 1)
          or absent(up{job=~".*muster.*"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Muster is not deciding, so no job starts.

      - alert: MusterViewStale
        expr: max by (job) (muster_stale_seconds) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Muster is out of touch with the API server, so its view is stale.

      - alert: MusterStoreDown
        expr: min by (job) (muster_store_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Muster cannot write to its database.

      - alert: MusterStoreDamaged
        expr: max by (job) (muster_store_damaged) > 0
        labels: {severity: warning}
        annotations:
          summary: Something in Muster's database is damaged, and `muster status` names it.

      - alert: MusterPolicyInvalid
        expr: min by (job) (muster_policy_valid) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The policy file is invalid, and an older policy is in force.

      - alert: MusterGpusUnhealthy
        # Longer than a device plugin takes to restart.
        expr: max by (job, gpu_class) (muster_nodes_faulty) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Nodes with {{ $labels.gpu_class }} GPUs have hardware faults.

      - alert: MusterLongQuarantine
        expr: max by (job, gpu_class) (muster_gpus_quarantined) > 0
        for: 24h
        labels: {severity: warning}
        annotations:
          summary: Some {{ $labels.gpu_class }} GPUs have been in quarantine for a day.

      - alert: MusterLeftPaused
        expr: max by (job, team, kind) (muster_paused) == 1
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: Muster's {{ $labels.kind }} has been paused for 4 hours.
