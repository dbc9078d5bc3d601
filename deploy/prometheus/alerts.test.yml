# promtool test rules alerts.test.yml
# In each case the mesh "sick" must fire. "well" has the same series in good health, and "done" has
# the sick ones, but is finished.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: stalled
    interval: 1m
    input_series:
      - &sick { series: 'rollmesh_run_phase{mesh="sick",phase="running"}', values: 1x60 }
      - &well { series: 'rollmesh_run_phase{mesh="well",phase="running"}', values: 1x60 }
      - &done { series: 'rollmesh_run_phase{mesh="done",phase="running"}', values: 0x60 }
      - { series: 'rollmesh_published_version{mesh="sick"}', values: 0+1x9 9x50 }
      - { series: 'rollmesh_published_version{mesh="well"}', values: 0x19 1x19 2x20 }
      - { series: 'rollmesh_published_version{mesh="done"}', values: 9x60 }
      - { series: 'rollmesh_run_phase{mesh="evicted",phase="running"}', values: 1x9 stale }
      - { series: 'rollmesh_published_version{mesh="evicted"}', values: 0+1x9 stale }
      - { series: 'rollmesh_run_phase{mesh="removed",phase="running"}', values: 1x5 0x3 stale }
      - { series: 'up{mesh="gone",job="staleness"}', values: 1x9 0x50 }
      - { series: 'up{mesh="well",job="staleness"}', values: 1x9 0x2 1x47 }
    alert_rule_test:
      - { eval_time: 30m, alertname: RollmeshStalled }
      - eval_time: 58m
        alertname: RollmeshStalled
        exp_alerts:
          - exp_labels: { mesh: sick, severity: critical }
            exp_annotations: &stalled
              summary: No step has been published for about 30 minutes.
              runbook_url: docs/operations/runbook.md#stalled
          - exp_labels: { mesh: evicted, severity: critical }
            exp_annotations: *stalled
          - exp_labels: { mesh: gone, severity: critical }
            exp_annotations: *stalled

  - name: run failed, in a Prometheus without the label mesh
    interval: 1m
    input_series:
      - { series: 'rollmesh_run_phase{phase="failed"}', values: 0x5 1x5 }
    alert_rule_test:
      - { eval_time: 4m, alertname: RollmeshRunFailed }
      - eval_time: 7m
        alertname: RollmeshRunFailed
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: The run has stopped with an error.
              runbook_url: docs/operations/runbook.md#run-failed

  - name: trainer starved
    interval: 1m
    input_series:
      - *sick
      - *well
      - *done
      - { series: 'rollmesh_trainer_seconds_total{mesh="sick",phase="idle"}', values: 0+54x60 }
      - { series: 'rollmesh_trainer_seconds_total{mesh="well",phase="idle"}', values: 0+30x60 }
      - { series: 'rollmesh_trainer_seconds_total{mesh="done",phase="idle"}', values: 0+60x60 }
    alert_rule_test:
      - { eval_time: 15m, alertname: RollmeshTrainerStarved }
      - eval_time: 40m
        alertname: RollmeshTrainerStarved
        exp_alerts:
          - exp_labels: { mesh: sick, severity: warning }
            exp_annotations:
              summary: The trainer waits for groups 90% of the time.
              runbook_url: docs/operations/runbook.md#trainer-starved

  - name: worker behind
    interval: 1m
    input_series:
      - *sick
      - *well
      - *done
      - { series: 'rollmesh_worker_version_lag{mesh="sick",instance="a"}', values: 0+1x60 }
      - { series: 'rollmesh_worker_version_lag{mesh="sick",instance="b"}', values: 1x60 }
      - { series: 'rollmesh_worker_version_lag{mesh="well",instance="c"}', values: 0x7 3x2 0x50 }
      - { series: 'rollmesh_worker_version_lag{mesh="done",instance="d"}', values: 3x60 }
    alert_rule_test:
      - eval_time: 10m
        alertname: RollmeshWorkerBehind
        exp_alerts:
          - exp_labels: { mesh: sick, instance: a, severity: warning }
            exp_annotations:
              summary: The worker a is 10 versions behind.
              runbook_url: docs/operations/runbook.md#worker-behind

  - name: log-probability gap
    interval: 1m
    input_series:
      - *sick
      - *well
      - *done
      - { series: 'rollmesh_logprob_gap{mesh="sick"}', values: 0.4x10 stale _x3 0.4x45 }
      - { series: 'rollmesh_logprob_gap{mesh="well"}', values: 0.02x10 0.5 0.02x48 }
      - { series: 'rollmesh_logprob_gap{mesh="done"}', values: 0.4x60 }
    alert_rule_test:
      - eval_time: 20m
        alertname: RollmeshLogprobGap
        exp_alerts:
          - exp_labels: { mesh: sick, severity: warning }
            exp_annotations:
              summary: Trainer and sampler differ by 0.40 nats a token.
              runbook_url: docs/operations/runbook.md#log-probability-gap

  - name: reward flat
    interval: 1m
    input_series:
      - *sick
      - *well
      - *done
      - { series: 'rollmesh_run_phase{mesh="drops",phase="running"}', values: 1x60 }
      - { series: 'rollmesh_flat_groups_ratio{mesh="sick"}', values: 1x60 }
      - { series: 'rollmesh_flat_groups_ratio{mesh="well"}', values: 0.6x60 }
      - { series: 'rollmesh_flat_groups_ratio{mesh="done"}', values: 1x60 }
      - { series: 'rollmesh_capacity_tokens_ended_total{mesh="drops",outcome="filtered"}', values: 0+5x60 }
      - { series: 'rollmesh_capacity_tokens_ended_total{mesh="drops",outcome="trained"}', values: 0x60 }
      - { series: 'rollmesh_capacity_tokens_ended_total{mesh="well",outcome="filtered"}', values: 0+6x60 }
      - { series: 'rollmesh_capacity_tokens_ended_total{mesh="well",outcome="trained"}', values: 0+4x60 }
    alert_rule_test:
      - eval_time: 20m
        alertname: RollmeshRewardFlat
        exp_alerts:
          - exp_labels: { mesh: sick, severity: warning }
            exp_annotations: &flat
              summary: 100% of the groups have nothing to teach.
              runbook_url: docs/operations/runbook.md#reward-flat
          - exp_labels: { mesh: drops, severity: warning }
            exp_annotations: *flat

  - name: rewards failing
    interval: 1m
    input_series:
      - { series: 'rollmesh_reward_calls_total{mesh="sick",function="f",outcome="ok"}', values: 0+80x60 }
      - { series: 'rollmesh_reward_calls_total{mesh="sick",function="f",outcome="error"}', values: 0+10x60 }
      - { series: 'rollmesh_reward_calls_total{mesh="sick",function="f",outcome="timeout"}', values: 0+10x60 }
      - { series: 'rollmesh_reward_calls_total{mesh="well",function="f",outcome="ok"}', values: 0+99x60 }
      - { series: 'rollmesh_reward_calls_total{mesh="well",function="f",outcome="error"}', values: 0+1x60 }
    alert_rule_test:
      - eval_time: 20m
        alertname: RollmeshRewardsFailing
        exp_alerts:
          - exp_labels: { mesh: sick, function: f, severity: warning }
            exp_annotations:
              summary: 20% of the calls of f fail.
              runbook_url: docs/operations/runbook.md#rewards-failing
