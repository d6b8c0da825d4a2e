# promtool test rules cluster/alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: a healthy or sleeping service raises nothing, and two scrapes of one fleet count once
    interval: 1m
    input_series:
      - {series: 'up{job="mercury", instance="a"}', values: 1x60}
      - {series: 'up{job="mercury", instance="b"}', values: 0x60}
      - {series: 'mercury_replicas{job="mercury", model="asleep"}', values: 0x60}
      - {series: 'mercury_replicas_wanted{job="mercury", model="asleep"}', values: 0x60}
      - {series: 'mercury_requests_total{job="mercury", instance="a", gateway="g", model="m", outcome="stop"}', values: 0+600x60}
      - {series: 'mercury_requests_total{job="mercury", instance="b", gateway="g", model="m", outcome="stop"}', values: 0+600x60}
      - {series: 'mercury_requests_total{job="mercury", instance="a", gateway="h", model="m", outcome="stop"}', values: 0+60x60}
      - {series: 'mercury_requests_total{job="mercury", model="m", outcome="server_error"}', values: 0+6x60}
      - {series: 'mercury_requests_total{job="mercury", model="m", outcome="rate_limit_reached"}', values: 0+60x60}
      - {series: 'mercury_demand{job="mercury", instance="a", model="m", replica="r"}', values: 0.9x60}
      - {series: 'mercury_demand{job="mercury", instance="b", model="m", replica="r"}', values: 0.9x60}
      - {series: 'mercury_failovers_total{job="mercury", model="m", outcome="moved"}', values: 0x5 40x55}
    promql_expr_test:
      - {eval_time: 60m, expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', exp_samples: []}
      - eval_time: 60m
        expr: sum(job_model_outcome:mercury_requests:rate5m{outcome="stop"})
        exp_samples: [{labels: "{}", value: 11}]

  - name: gateways fail, and then are gone
    interval: 1m
    input_series:
      - {series: 'up{job="mercury"}', values: 1x4 0x4 stale}
    alert_rule_test:
      - {eval_time: 6m, alertname: MercuryDown}
      - eval_time: 8m
        alertname: MercuryDown
        exp_alerts: [{exp_labels: {severity: critical, job: mercury}, exp_annotations: {summary: No gateway answers.}}]
      - eval_time: 15m
        alertname: MercuryDown
        exp_alerts: [{exp_labels: {severity: critical}, exp_annotations: {summary: No gateway answers.}}]

  - name: replicas never arrive
    interval: 1m
    input_series:
      - {series: 'mercury_replicas{job="mercury", model="m"}', values: 0x30}
      - {series: 'mercury_replicas_wanted{job="mercury", model="m"}', values: 2x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: MercuryNoReplicas}
      - eval_time: 11m
        alertname: MercuryNoReplicas
        exp_alerts: [{exp_labels: {severity: critical, job: mercury, model: m}, exp_annotations: {summary: m has no replica.}}]
      - eval_time: 21m
        alertname: MercuryReplicasMissing
        exp_alerts:
          - exp_labels: &warning {severity: warning, job: mercury, model: m}
            exp_annotations: {summary: m has fewer replicas than it wants.}

  - name: an overload
    interval: 1m
    input_series:
      - {series: 'mercury_requests_total{job="mercury", model="m", outcome="stop"}', values: 0+420x30}
      - {series: 'mercury_requests_total{job="mercury", model="m", outcome="overloaded"}', values: 0+120x30}
      - {series: 'mercury_requests_total{job="mercury", model="m", outcome="replica_lost"}', values: 0+60x30}
      - {series: 'mercury_deadlines_total{job="mercury", model="m", outcome="met"}', values: 0+180x30}
      - {series: 'mercury_deadlines_total{job="mercury", model="m", outcome="missed"}', values: 0+60x30}
      - {series: 'mercury_demand{job="mercury", model="m", replica="r"}', values: 1.5x30}
      - {series: 'mercury_preemptions_total{job="mercury", model="m", replica="r"}', values: 0+30x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: MercuryErrors
        exp_alerts: [{exp_labels: {severity: critical, job: mercury, model: m}, exp_annotations: {summary: m fails 10% of its requests.}}]
      - eval_time: 20m
        alertname: MercuryRefusing
        exp_alerts: [{exp_labels: *warning, exp_annotations: {summary: m refuses 20% of its requests.}}]
      - eval_time: 20m
        alertname: MercuryDeadlinesMissed
        exp_alerts: [{exp_labels: *warning, exp_annotations: {summary: m misses 25% of its deadlines.}}]
      - eval_time: 20m
        alertname: MercurySaturated
        exp_alerts: [{exp_labels: *warning, exp_annotations: {summary: m is asked for more than it can do at full quality.}}]
      - eval_time: 20m
        alertname: MercuryCacheFull
        exp_alerts: [{exp_labels: *warning, exp_annotations: {summary: m restarts sequences for lack of cache pages.}}]

  - name: one model misses a quarter of its objectives until it recovers, and another a hundredth
    interval: 1m
    input_series:
      - {series: 'mercury_objectives_total{job="mercury", model="m", outcome="met"}', values: 0+180x60}
      - {series: 'mercury_objectives_total{job="mercury", model="m", outcome="missed"}', values: 0+60x30 1800+0x30}
      - {series: 'mercury_objectives_total{job="mercury", model="fine", outcome="met"}', values: 0+99x60}
      - {series: 'mercury_objectives_total{job="mercury", model="fine", outcome="missed"}', values: 0+1x60}
    alert_rule_test:
      - eval_time: 20m
        alertname: MercuryObjectivesBurningFast
        exp_alerts: [{exp_labels: {severity: critical, job: mercury, model: m}, exp_annotations: {summary: m missed 25% of its objectives in an hour.}}]
      - eval_time: 20m
        alertname: MercuryObjectivesBurning
        exp_alerts: [{exp_labels: *warning, exp_annotations: {summary: m missed 25% of its objectives in six hours.}}]
      - {eval_time: 40m, alertname: MercuryObjectivesBurningFast}

  - name: replicas keep dying, and one request is given up
    interval: 1m
    input_series:
      - {series: 'mercury_failovers_total{job="mercury", model="m", outcome="moved"}', values: 0+1x40}
      - {series: 'mercury_failovers_total{job="mercury", model="m", outcome="given_up"}', values: 0x5 1x35}
    alert_rule_test:
      - eval_time: 8m
        alertname: MercuryRequestGivenUp
        exp_alerts: [{exp_labels: *warning, exp_annotations: {summary: A request to m lost every replica that it was given.}}]
      - {eval_time: 35m, alertname: MercuryRequestGivenUp}
      - eval_time: 35m
        alertname: MercuryReplicasDying
        exp_alerts: [{exp_labels: *warning, exp_annotations: {summary: m keeps losing replicas.}}]

  - name: a bad keys file
    interval: 1m
    input_series:
      - {series: 'mercury_settings_rejected{job="mercury", source="keys_file"}', values: 0 1x5 0x5}
    alert_rule_test:
      - eval_time: 4m
        alertname: MercurySettingsRejected
        exp_alerts:
          - exp_labels: {severity: warning, job: mercury, source: keys_file}
            exp_annotations: {summary: "A change to keys_file was refused, and the old values apply."}
      - {eval_time: 9m, alertname: MercurySettingsRejected}
