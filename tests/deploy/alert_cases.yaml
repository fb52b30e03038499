rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: 'lockstep:verdict_mismatches_total'
        values: 0x20 1x40
    promql_expr_test:
      - eval_time: 19m
        expr: count(ALERTS{alertname="LockstepVerdictMismatch", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 0}]
      - eval_time: 22m
        expr: count(ALERTS{alertname="LockstepVerdictMismatch", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 1}]
      - eval_time: 55m
        expr: count(ALERTS{alertname="LockstepVerdictMismatch", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 0}]
  # This server already has a mismatch when it is first scraped.
  - interval: 1m
    input_series:
      - series: 'lockstep:verdict_mismatches_total'
        values: 1x40
    promql_expr_test:
      - eval_time: 1m
        expr: count(ALERTS{alertname="LockstepVerdictMismatch", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 1}]
      - eval_time: 30m
        expr: count(ALERTS{alertname="LockstepVerdictMismatch", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 0}]
  - interval: 1m
    input_series:
      - series: 'lockstep:steps_total{job="a", instance="old"}'
        values: 0+1x10 stale
      - series: 'lockstep:steps_total{job="a", instance="new"}'
        values: _x20 0+1x20
    promql_expr_test:
      - eval_time: 9m
        expr: count(ALERTS{alertname="LockstepDown", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 0}]
      - eval_time: 15m
        expr: count(ALERTS{alertname="LockstepDown", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 1}]
      - eval_time: 22m
        expr: count(ALERTS{alertname="LockstepDown", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 0}]
  - interval: 1m
    input_series:
      - series: 'lockstep:num_preemptions_total'
        values: 0x20 0+60x30
    promql_expr_test:
      - eval_time: 19m
        expr: count(ALERTS{alertname="LockstepPreempting", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 0}]
      - eval_time: 40m
        expr: count(ALERTS{alertname="LockstepPreempting", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 1}]
  - interval: 1m
    input_series:
      - series: 'lockstep:time_to_first_token_seconds_bucket{le="1.0"}'
        values: 0+9x20 180x30
      - series: 'lockstep:time_to_first_token_seconds_bucket{le="60.0"}'
        values: 0+9x50
      - series: 'lockstep:time_to_first_token_seconds_bucket{le="+Inf"}'
        values: 0+9x50
    promql_expr_test:
      - eval_time: 19m
        expr: count(ALERTS{alertname="LockstepSlowFirstToken", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 0}]
      - eval_time: 45m
        expr: count(ALERTS{alertname="LockstepSlowFirstToken", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 1}]
  - interval: 1m
    input_series:
      - series: 'lockstep:rank_expert_rows_total{rank="0"}'
        values: 0+90x80
      - series: 'lockstep:rank_expert_rows_total{rank="1"}'
        values: 0+10x80
    promql_expr_test:
      - eval_time: 30m
        expr: count(ALERTS{alertname="LockstepUnevenRanks", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 0}]
      - eval_time: 70m
        expr: count(ALERTS{alertname="LockstepUnevenRanks", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 1}]
  - interval: 1m
    input_series:
      - series: 'lockstep:not_finite_total'
        values: 0x20 1x40
    promql_expr_test:
      - eval_time: 19m
        expr: count(ALERTS{alertname="LockstepNotFinite", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 0}]
      - eval_time: 22m
        expr: count(ALERTS{alertname="LockstepNotFinite", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 1}]
  - interval: 1m
    input_series:
      - series: 'lockstep:ranks_left_out'
        values: 0x20 1x40
    promql_expr_test:
      - eval_time: 19m
        expr: count(ALERTS{alertname="LockstepRanksLeftOut", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 0}]
      - eval_time: 50m
        expr: count(ALERTS{alertname="LockstepRanksLeftOut", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 1}]
  - interval: 1m
    input_series:
      - series: 'lockstep:restarts_total'
        values: 0x20 1x40
    promql_expr_test:
      - eval_time: 19m
        expr: count(ALERTS{alertname="LockstepRestarting", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 0}]
      - eval_time: 22m
        expr: count(ALERTS{alertname="LockstepRestarting", alertstate="firing"}) or vector(0)
        exp_samples: [{labels: '{}', value: 1}]
