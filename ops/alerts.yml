# Each alert has a section in runbook.md. Every API process reports the whole service, hence the `max`.
groups:
  - name: framequeue
    rules:
      - alert: FramequeueDown
        expr: absent(framequeue_queued_jobs)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No API process gives metrics. It is down, or cannot reach Redis.
          runbook: ops/runbook.md#framequeuedown

      - alert: FramequeueNoWorker
        expr: |
          max by (model) (framequeue_queued_jobs{hardware=""}) > 0
            unless on (model) framequeue_workers{state="ready"} > 0
          or
          max by (model, hardware) (framequeue_queued_jobs{hardware!=""}) > 0
            unless on (model, hardware) framequeue_workers{state="ready"} > 0
        for: 15m # A new host may take that long to start and load.
        labels: { severity: critical }
        annotations:
          summary: Jobs wait for {{ $labels.model }} {{ $labels.hardware }}, which has no ready worker.
          runbook: ops/runbook.md#framequeuenoworker

      - alert: FramequeueWorkerInTrouble
        # A worker that fails at every start is on show for only some seconds each time.
        expr: max by (model, hardware, state) (max_over_time(framequeue_workers{state=~"stalled|failed"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A {{ $labels.hardware }} worker of {{ $labels.model }} has {{ $labels.state }}.
          runbook: ops/runbook.md#framequeueworkerintrouble

      - alert: FramequeueLiveJobsWait
        expr: max by (model) (framequeue_live_queue_age_seconds) > 300
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A live job of {{ $labels.model }} has waited {{ $value | humanizeDuration }}.
          runbook: ops/runbook.md#framequeuelivejobswait

      - alert: FramequeueJobsFail
        # Bad inputs are the callers' affair. These codes are the service's.
        expr: |
          sum by (model) (max by (model, status, code) (rate(framequeue_jobs_total{
            code=~"crashed|worker_lost|worker_error|model_error|model_unavailable|storage_unavailable"
          }[10m])))
          / sum by (model) (max by (model, status, code) (rate(framequeue_jobs_total[10m]))) > 0.02
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the jobs of {{ $labels.model }} fail through no fault of their input."
          runbook: ops/runbook.md#framequeuejobsfail

      - alert: FramequeueDispatcherBehind
        expr: max(framequeue_webhook_lag_seconds) > 120 or max(framequeue_bulk_untended_seconds) > 120
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: A webhook or a batch has waited {{ $value | humanizeDuration }} for a dispatcher.
          runbook: ops/runbook.md#framequeuedispatcherbehind

      - alert: FramequeueBatchAtRisk
        expr: max(framequeue_bulk_runs_at_risk) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A batch will miss its finish_by at this rate.
          runbook: ops/runbook.md#framequeuebatchatrisk
