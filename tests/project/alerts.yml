# For `promtool test rules`. Each test lists every alert that is firing after half an hour.
rule_files: [../../ops/alerts.yml]
tests:
  - name: a busy service, whose callers send bad files
    interval: 1m
    input_series:
      - { series: 'framequeue_queued_jobs{model="m"}', values: 2000x30 }
      - { series: 'framequeue_queued_jobs{model="m", hardware="cuda"}', values: 5x30 }
      - { series: 'framequeue_workers{model="m", hardware="cuda", state="ready"}', values: 1x30 }
      - { series: 'framequeue_workers{model="m", hardware="cuda", state="failed"}', values: 0x30 }
      - { series: 'framequeue_live_queue_age_seconds{model="m"}', values: 2x30 }
      - { series: 'framequeue_jobs_total{model="m", status="succeeded"}', values: 0+100x30 }
      - { series: 'framequeue_jobs_total{model="m", status="failed", code="truncated"}', values: 0+100x30 }
      - { series: framequeue_webhook_lag_seconds, values: 0x30 }
    promql_expr_test:
      - { expr: &firing 'count by (alertname, model, hardware) (ALERTS{alertstate="firing"})', eval_time: 30m }

  - name: no metrics
    interval: 1m
    promql_expr_test:
      - { expr: *firing, eval_time: 30m, exp_samples: [{ labels: '{alertname="FramequeueDown"}', value: 1 }] }

  - name: everything else wrong
    interval: 1m
    input_series:
      - { series: 'framequeue_queued_jobs{model="m", hardware="cuda"}', values: 5x30 }
      - { series: 'framequeue_workers{model="m", hardware="cpu", state="ready"}', values: 1x30 }
      - { series: 'framequeue_workers{model="m", hardware="cuda", state="ready"}', values: 0x30 }
      - { series: 'framequeue_workers{model="m", hardware="cuda", state="failed"}', values: 0x24 1 0x4 }
      - { series: 'framequeue_queued_jobs{model="n"}', values: 1x30 }
      - { series: 'framequeue_live_queue_age_seconds{model="n"}', values: 0+60x30 }
      - { series: 'framequeue_jobs_total{model="m", status="succeeded"}', values: 0+100x30 }
      - { series: 'framequeue_jobs_total{model="m", status="failed", code="crashed"}', values: 0+5x30 }
      - { series: framequeue_webhook_lag_seconds, values: 0x30 }
      - { series: framequeue_bulk_untended_seconds, values: 0+60x30 }
      - { series: framequeue_bulk_runs_at_risk, values: 1x30 }
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="FramequeueNoWorker", model="m", hardware="cuda"}', value: 1 }
          - { labels: '{alertname="FramequeueNoWorker", model="n"}', value: 1 }
          - { labels: '{alertname="FramequeueWorkerInTrouble", model="m", hardware="cuda"}', value: 1 }
          - { labels: '{alertname="FramequeueLiveJobsWait", model="n"}', value: 1 }
          - { labels: '{alertname="FramequeueJobsFail", model="m"}', value: 1 }
          - { labels: '{alertname="FramequeueDispatcherBehind"}', value: 1 }
          - { labels: '{alertname="FramequeueBatchAtRisk"}', value: 1 }
