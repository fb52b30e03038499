# docs/runbook.md says what to do about each alert.
groups:
  - name: lockstep
    rules:
      - alert: LockstepVerdictMismatch
        expr: >-
          increase(lockstep:verdict_mismatches_total[15m]) > 0
          or (lockstep:verdict_mismatches_total > 0
            unless lockstep:verdict_mismatches_total offset 15m)
        labels: {severity: critical}
        annotations:
          summary: A sequence failed the cross-check. lockstep:rank_faults_total names the rank.
      - alert: LockstepNotFinite
        expr: >-
          increase(lockstep:not_finite_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The model computed NaN or infinity on all ranks.
      - alert: LockstepRestarting
        expr: >-
          increase(lockstep:restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A fault made the launcher start the ranks again.
      - alert: LockstepRanksLeftOut
        expr: lockstep:ranks_left_out > 0
        labels: {severity: warning}
        annotations:
          summary: The server has gone on without a device that kept failing.
      - alert: LockstepDown
        expr: >-
          count by (job, namespace) (last_over_time(lockstep:steps_total[6h]))
          unless count by (job, namespace) (lockstep:steps_total)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A server that was answering has gone.
      - alert: LockstepSlowFirstToken
        expr: >-
          histogram_quantile(0.99, sum by (job, namespace, le)
            (rate(lockstep:time_to_first_token_seconds_bucket[5m]))) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in a hundred waits over 30 seconds for its first token.
      - alert: LockstepPreempting
        expr: >-
          rate(lockstep:num_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV cache is too small for the load, so work is done twice.
      - alert: LockstepUnevenRanks
        expr: >-
          max without (rank) (rate(lockstep:rank_expert_rows_total[30m]))
          / avg without (rank) (rate(lockstep:rank_expert_rows_total[30m])) > 1.5
        for: 1h
        labels: {severity: info}
        annotations:
          summary: One rank's experts do far more than their share.
