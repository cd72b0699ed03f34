groups:
  - name: skysift
    rules:
      - alert: SkysiftDown
        expr: up{job="skysift"} == 0
        for: 2m
        labels: {severity: page}
      - alert: SkysiftInternalErrors
        expr: increase(skysift_internal_errors_total[10m]) > 0
        labels: {severity: page}
      - alert: SkysiftOverloaded
        expr: |
          sum by (instance) (rate(skysift_requests_total{code="RESOURCE_EXHAUSTED"}[5m]))
            / sum by (instance) (rate(skysift_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: ticket}
      - alert: SkysiftScanStalled
        expr: skysift_scan_done_tiles < skysift_scan_planned_tiles and changes(skysift_scan_done_tiles[10m]) == 0
        for: 5m
        labels: {severity: page}
      - alert: SkysiftSelectionFailed
        expr: increase(skysift_selections_total{outcome="failed"}[15m]) > 0
        labels: {severity: ticket}
      - alert: SkysiftTrainingFailed
        expr: increase(skysift_trainer_fits_total{outcome="failed"}[1h]) > 0
        labels: {severity: ticket}
      # Labels were added one to two days ago, and no training run has succeeded for three days.
      - alert: SkysiftModelBehindLabels
        expr: |
          max(time() - skysift_trainer_last_success_timestamp_seconds) > 3 * 86400
            and max(skysift_labelled_objects offset 1d - skysift_labelled_objects offset 2d) > 0
        labels: {severity: ticket}
      - alert: SkysiftGateKeepsRefusing
        expr: max by (model) (skysift_latest_version - skysift_served_version) >= 3
        labels: {severity: ticket}
