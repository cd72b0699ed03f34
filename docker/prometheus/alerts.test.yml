rule_files: [alerts.yml]

tests:
  - name: faults
    interval: 1m
    input_series:
      - {series: 'up{job="skysift",instance="a"}', values: 1x5 0x30}
      - {series: 'skysift_requests_total{code="OK",instance="a"}', values: 0+100x30}
      - {series: 'skysift_internal_errors_total{instance="a"}', values: 0x15 1x15}
      - {series: 'skysift_requests_total{code="RESOURCE_EXHAUSTED",instance="a"}', values: 0+20x30}
      - {series: skysift_scan_done_tiles, values: 0+10x3 30x30}
      - {series: skysift_scan_planned_tiles, values: 100x30}
      - {series: 'skysift_selections_total{outcome="failed"}', values: 0x15 1x15}
      - {series: 'skysift_trainer_fits_total{outcome="failed"}', values: 0x15 1x15}
      - {series: 'skysift_latest_version{model="m"}', values: 4x10 5x20}
      - {series: 'skysift_served_version{model="m"}', values: 2x30}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 5m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SkysiftDown"}', value: 1}
          - {labels: '{alertname="SkysiftInternalErrors"}', value: 1}
          - {labels: '{alertname="SkysiftOverloaded"}', value: 1}
          - {labels: '{alertname="SkysiftScanStalled"}', value: 1}
          - {labels: '{alertname="SkysiftSelectionFailed"}', value: 1}
          - {labels: '{alertname="SkysiftTrainingFailed"}', value: 1}
          - {labels: '{alertname="SkysiftGateKeepsRefusing"}', value: 1}

  - name: labels with no new version
    interval: 4m
    input_series:
      - {series: skysift_trainer_last_success_timestamp_seconds, values: 0x1500}
      - {series: skysift_labelled_objects, values: 0+1x1500}
    alert_rule_test:
      - {alertname: SkysiftModelBehindLabels, eval_time: 2d, exp_alerts: []}
      - alertname: SkysiftModelBehindLabels
        eval_time: 4d
        exp_alerts: [{exp_labels: {severity: ticket}}]
