# docs/operations.md says what to do about each. Name the scrape job mercury, or mercury-ANYTHING.
# Every gateway reports for the whole fleet, so `max by` first keeps one copy of each series.
groups:
  - name: mercury-serve
    rules:
      - record: job_model_outcome:mercury_requests:rate5m
        expr: sum by (job, model, outcome) (max by (job, gateway, model, outcome) (rate(mercury_requests_total{job=~"mercury.*"}[5m])))
      - record: job_model_outcome:mercury_deadlines:rate5m
        expr: sum by (job, model, outcome) (max by (job, gateway, model, outcome) (rate(mercury_deadlines_total{job=~"mercury.*"}[5m])))
      - record: job_model_outcome:mercury_failovers:increase15m
        expr: sum by (job, model, outcome) (max by (job, gateway, model, outcome) (increase(mercury_failovers_total{job=~"mercury.*"}[15m])))
      - record: job_model:mercury_objectives_missed:ratio_rate5m
        expr: |
          sum by (job, model) (max by (job, gateway, model, outcome) (rate(mercury_objectives_total{job=~"mercury.*", outcome="missed"}[5m])))
          / sum by (job, model) (max by (job, gateway, model, outcome) (rate(mercury_objectives_total{job=~"mercury.*"}[5m])))
      - record: job_model:mercury_objectives_missed:ratio_rate30m
        expr: |
          sum by (job, model) (max by (job, gateway, model, outcome) (rate(mercury_objectives_total{job=~"mercury.*", outcome="missed"}[30m])))
          / sum by (job, model) (max by (job, gateway, model, outcome) (rate(mercury_objectives_total{job=~"mercury.*"}[30m])))
      - record: job_model:mercury_objectives_missed:ratio_rate1h
        expr: |
          sum by (job, model) (max by (job, gateway, model, outcome) (rate(mercury_objectives_total{job=~"mercury.*", outcome="missed"}[1h])))
          / sum by (job, model) (max by (job, gateway, model, outcome) (rate(mercury_objectives_total{job=~"mercury.*"}[1h])))
      - record: job_model:mercury_objectives_missed:ratio_rate6h
        expr: |
          sum by (job, model) (max by (job, gateway, model, outcome) (rate(mercury_objectives_total{job=~"mercury.*", outcome="missed"}[6h])))
          / sum by (job, model) (max by (job, gateway, model, outcome) (rate(mercury_objectives_total{job=~"mercury.*"}[6h])))

      - alert: MercuryDown
        expr: max by (job) (up{job=~"mercury.*"}) == 0 or absent(up{job=~"mercury.*"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No gateway answers.}

      - alert: MercuryNoReplicas
        expr: |
          max by (job, model) (mercury_replicas{job=~"mercury.*"}) == 0
          and max by (job, model) (mercury_replicas_wanted{job=~"mercury.*"}) > 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model }} has no replica."}

      - alert: MercuryErrors
        expr: |
          sum by (job, model) (job_model_outcome:mercury_requests:rate5m{job=~"mercury.*",
            outcome=~"server_error|replica_lost|engine_stalled|not_ready|request_quarantined"})
          / sum by (job, model) (job_model_outcome:mercury_requests:rate5m) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests."}

      - alert: MercuryReplicasMissing
        expr: |
          max by (job, model) (mercury_replicas_wanted{job=~"mercury.*"})
          > max by (job, model) (mercury_replicas{job=~"mercury.*"})
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} has fewer replicas than it wants."}

      - alert: MercurySaturated
        expr: avg by (job, model) (max by (job, model, replica) (avg_over_time(mercury_demand{job=~"mercury.*"}[5m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} is asked for more than it can do at full quality."}

      - alert: MercuryRefusing
        expr: |
          sum by (job, model) (job_model_outcome:mercury_requests:rate5m{job=~"mercury.*",
            outcome=~"overloaded|deadline_unreachable"})
          / sum by (job, model) (job_model_outcome:mercury_requests:rate5m) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} refuses {{ $value | humanizePercentage }} of its requests."}

      - alert: MercuryDeadlinesMissed
        expr: |
          sum by (job, model) (job_model_outcome:mercury_deadlines:rate5m{job=~"mercury.*", outcome="missed"})
          / sum by (job, model) (job_model_outcome:mercury_deadlines:rate5m) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} misses {{ $value | humanizePercentage }} of its deadlines."}

      # The error budget is 1% of the requests that have objectives, over 30 days.
      - alert: MercuryObjectivesBurningFast
        expr: |
          job_model:mercury_objectives_missed:ratio_rate1h{job=~"mercury.*"} > 14.4 * 0.01
          and job_model:mercury_objectives_missed:ratio_rate5m > 14.4 * 0.01
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model }} missed {{ $value | humanizePercentage }} of its objectives in an hour."}

      - alert: MercuryObjectivesBurning
        expr: |
          job_model:mercury_objectives_missed:ratio_rate6h{job=~"mercury.*"} > 6 * 0.01
          and job_model:mercury_objectives_missed:ratio_rate30m > 6 * 0.01
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} missed {{ $value | humanizePercentage }} of its objectives in six hours."}

      - alert: MercuryCacheFull
        expr: max by (job, model) (rate(mercury_preemptions_total{job=~"mercury.*"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} restarts sequences for lack of cache pages."}

      - alert: MercuryReplicasDying
        expr: sum by (job, model) (job_model_outcome:mercury_failovers:increase15m{job=~"mercury.*"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} keeps losing replicas."}

      - alert: MercuryRequestGivenUp
        expr: sum by (job, model) (job_model_outcome:mercury_failovers:increase15m{job=~"mercury.*", outcome="given_up"}) > 0
        labels: {severity: warning}
        annotations: {summary: "A request to {{ $labels.model }} lost every replica that it was given."}

      - alert: MercurySettingsRejected
        expr: max by (job, source) (mercury_settings_rejected{job=~"mercury.*"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "A change to {{ $labels.source }} was refused, and the old values apply."}
