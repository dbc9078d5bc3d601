groups:
  - name: rollmesh
    rules:
      # A ledger that cannot be scraped counts as running until it has said otherwise.
      - record: mesh:rollmesh_running:last
        expr: max by (mesh) (last_over_time(rollmesh_run_phase{phase="running"}[10m])) == 1

      # The last branch is for a pod that is gone, and so is no target at all.
      - alert: RollmeshStalled
        expr: |
          (
            max by (mesh) (changes(rollmesh_published_version[5m])) == 0
            and on (mesh) mesh:rollmesh_running:last
          )
          or max by (mesh) (up{job="staleness"}) == 0
          or (
            max by (mesh) (last_over_time(mesh:rollmesh_running:last[1h]))
            unless on (mesh) last_over_time(rollmesh_run_phase{phase="running"}[1h]) == 0
            unless on (mesh) rollmesh_published_version
          )
        for: 25m
        labels: { severity: critical }
        annotations:
          summary: No step has been published for about 30 minutes.
          runbook_url: docs/operations/runbook.md#stalled

      - alert: RollmeshRunFailed
        expr: max by (mesh) (rollmesh_run_phase{phase="failed"}) == 1
        labels: { severity: critical }
        annotations:
          summary: The run has stopped with an error.
          runbook_url: docs/operations/runbook.md#run-failed

      - alert: RollmeshTrainerStarved
        expr: |
          max by (mesh) (rate(rollmesh_trainer_seconds_total{phase="idle"}[10m])) > 0.8
          and on (mesh) mesh:rollmesh_running:last
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The trainer waits for groups {{ $value | humanizePercentage }} of the time.
          runbook_url: docs/operations/runbook.md#trainer-starved

      - alert: RollmeshWorkerBehind
        expr: |
          rollmesh_worker_version_lag > 1
          and on (mesh) mesh:rollmesh_running:last
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The worker {{ $labels.instance }} is {{ $value }} versions behind.
          runbook_url: docs/operations/runbook.md#worker-behind

      # A step of flat groups computes no gap, so the series has holes.
      - alert: RollmeshLogprobGap
        expr: |
          max by (mesh) (avg_over_time(rollmesh_logprob_gap[10m])) > 0.1
          and on (mesh) mesh:rollmesh_running:last
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Trainer and sampler differ by {{ $value | printf "%.2f" }} nats a token.
          runbook_url: docs/operations/runbook.md#log-probability-gap

      # With drop_flat_groups, flat groups form no step, so only the ledger sees them.
      - alert: RollmeshRewardFlat
        expr: |
          (
            max by (mesh) (avg_over_time(rollmesh_flat_groups_ratio[10m])) > 0.95
            or
            sum by (mesh) (rate(rollmesh_capacity_tokens_ended_total{outcome="filtered"}[10m]))
              / sum by (mesh) (rate(rollmesh_capacity_tokens_ended_total[10m])) > 0.95
          )
          and on (mesh) mesh:rollmesh_running:last
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the groups have nothing to teach."
          runbook_url: docs/operations/runbook.md#reward-flat

      - alert: RollmeshRewardsFailing
        expr: |
          sum by (mesh, function) (rate(rollmesh_reward_calls_total{outcome!="ok"}[10m]))
            / sum by (mesh, function) (rate(rollmesh_reward_calls_total[10m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls of {{ $labels.function }} fail."
          runbook_url: docs/operations/runbook.md#rewards-failing
