# promtool test rules alerts_test.yml
# In each case the job `sick` comes to fire, and the job `well` stays quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: PerdureNoProgress
    interval: 1m
    input_series:
      - {series: 'perdure_last_step_timestamp_seconds{job="sick"}', values: 60x70}
      - {series: 'perdure_start_timestamp_seconds{job="sick"}', values: 1x70}
      - {series: 'perdure_last_step_timestamp_seconds{job="well"}', values: 60+60x70}
      - {series: 'perdure_start_timestamp_seconds{job="well"}', values: 1x70}
    promql_expr_test:
      - expr: &PerdureNoProgress count by (job) (ALERTS{alertname="PerdureNoProgress", alertstate="firing"})
        eval_time: 25m
      - {expr: *PerdureNoProgress, eval_time: 35m, exp_samples: [{labels: '{job="sick"}', value: 1}]}

  - name: PerdureJobVanished
    interval: 1m
    input_series:
      - {series: 'perdure_eta_seconds{job="sick"}', values: 5000x10 stale}
      - {series: 'perdure_start_timestamp_seconds{job="sick"}', values: 1x10 stale}
      - {series: 'perdure_eta_seconds{job="well", instance="first leader"}', values: 900-59x2 stale}
      - {series: 'perdure_eta_seconds{job="well", instance="second leader"}', values: _x3 700-59x7 stale}
      - {series: 'perdure_start_timestamp_seconds{job="well"}', values: 1x10 stale}
    promql_expr_test:
      - expr: &PerdureJobVanished count by (job) (ALERTS{alertname="PerdureJobVanished", alertstate="firing"})
        eval_time: 9m
      - {expr: *PerdureJobVanished, eval_time: 15m, exp_samples: [{labels: '{job="sick"}', value: 1}]}

  - name: PerdureShortOfHosts
    interval: 1m
    input_series:
      - {series: 'perdure_state{state="waiting", job="sick"}', values: 1x20}
      - {series: 'perdure_state{state="training", job="sick"}', values: 0x20}
      - {series: 'perdure_state{state="waiting", job="well"}', values: 1x20}
      - {series: 'perdure_state{state="training", job="well"}', values: 1x20}
      - {series: 'perdure_state{state="stalled", job="sick"}', values: 0x20}
      - {series: 'perdure_state{state="waiting", job="a spare, and stalled"}', values: 1x20}
      - {series: 'perdure_state{state="stalled", job="a spare, and stalled"}', values: 1x20}
      - {series: 'perdure_state{state="regrouping", job="sick"}', values: 0x20}
      - {series: 'perdure_state{state="waiting", job="a spare, and regrouping"}', values: 1x20}
      - {series: 'perdure_state{state="regrouping", job="a spare, and regrouping"}', values: 1x20}
      - {series: 'perdure_state{state="recovering", job="sick"}', values: 0x20}
      - {series: 'perdure_state{state="waiting", job="a spare, and recovering"}', values: 1x20}
      - {series: 'perdure_state{state="recovering", job="a spare, and recovering"}', values: 1x20}
      - {series: 'perdure_state{state="stopping", job="sick"}', values: 0x20}
      - {series: 'perdure_state{state="waiting", job="a spare, and stopping"}', values: 1x20}
      - {series: 'perdure_state{state="stopping", job="a spare, and stopping"}', values: 1x20}
    promql_expr_test:
      - expr: &PerdureShortOfHosts count by (job) (ALERTS{alertname="PerdureShortOfHosts", alertstate="firing"})
        eval_time: 4m
      - {expr: *PerdureShortOfHosts, eval_time: 6m, exp_samples: [{labels: '{job="sick"}', value: 1}]}

  - name: PerdureRanksAbsent
    interval: 1m
    input_series:
      - {series: 'perdure_absent_ranks{job="sick"}', values: 8x30}
      - {series: 'perdure_absent_ranks{job="well"}', values: 1 1 0x30}
    promql_expr_test:
      - expr: &PerdureRanksAbsent count by (job) (ALERTS{alertname="PerdureRanksAbsent", alertstate="firing"})
        eval_time: 14m
      - {expr: *PerdureRanksAbsent, eval_time: 16m, exp_samples: [{labels: '{job="sick"}', value: 1}]}

  - name: PerdureRestartingOften
    interval: 1m
    input_series:
      - {series: 'perdure_restarts_total{job="sick"}', values: 0x10 1+1x6 7x20}
      - {series: 'perdure_restarts_total{job="well"}', values: 0x10 1x30}
    promql_expr_test:
      - expr: &PerdureRestartingOften count by (job) (ALERTS{alertname="PerdureRestartingOften", alertstate="firing"})
        eval_time: 12m
      - {expr: *PerdureRestartingOften, eval_time: 20m, exp_samples: [{labels: '{job="sick"}', value: 1}]}

  - name: PerdureBadArithmetic
    interval: 1m
    input_series:
      - {series: 'perdure_failures_total{cause="corruption", job="sick"}', values: 0x10 1x20}
      - {series: 'perdure_failures_total{cause="signal", job="sick"}', values: 0x30}
      - {series: 'perdure_failures_total{cause="corruption", job="well"}', values: 0x30}
      - {series: 'perdure_failures_total{cause="signal", job="well"}', values: 0x10 1x20}
    promql_expr_test:
      - expr: &PerdureBadArithmetic count by (job) (ALERTS{alertname="PerdureBadArithmetic", alertstate="firing"})
        eval_time: 9m
      - {expr: *PerdureBadArithmetic, eval_time: 15m, exp_samples: [{labels: '{job="sick"}', value: 1}]}

  - name: PerdureResumeDiverged
    interval: 1m
    input_series:
      - {series: 'perdure_resumes_diverged_total{job="sick"}', values: 0x10 1x20}
      - {series: 'perdure_resumes_diverged_total{job="well"}', values: 0x30}
    promql_expr_test:
      - expr: &PerdureResumeDiverged count by (job) (ALERTS{alertname="PerdureResumeDiverged", alertstate="firing"})
        eval_time: 9m
      - {expr: *PerdureResumeDiverged, eval_time: 15m, exp_samples: [{labels: '{job="sick"}', value: 1}]}

  - name: PerdureLowGoodput
    interval: 1m
    input_series:
      - {series: 'perdure_time_seconds_total{activity="training", job="sick"}', values: 0+52x70}
      # It takes all four kinds of loss to bring this job below the limit.
      - {series: 'perdure_time_seconds_total{activity="recovering", job="sick"}', values: 0+4x70}
      - {series: 'perdure_time_seconds_total{activity="regrouping", job="sick"}', values: 0+4x70}
      - {series: 'perdure_wasted_seconds_total{reason="redone", job="sick"}', values: 0+3x70}
      - {series: 'perdure_wasted_seconds_total{reason="stalled", job="sick"}', values: 0+3x70}
      - {series: 'perdure_time_seconds_total{activity="training", job="well"}', values: 0+59x70}
      - {series: 'perdure_time_seconds_total{activity="recovering", job="well"}', values: 0+1x70}
      - {series: 'perdure_wasted_seconds_total{reason="redone", job="well"}', values: 0+1x70}
    promql_expr_test:
      - expr: &PerdureLowGoodput count by (job) (ALERTS{alertname="PerdureLowGoodput", alertstate="firing"})
        eval_time: 25m
      - {expr: *PerdureLowGoodput, eval_time: 35m, exp_samples: [{labels: '{job="sick"}', value: 1}]}

  - name: PerdureCheckpointOld
    interval: 1m
    input_series:
      - {series: 'perdure_last_checkpoint_timestamp_seconds{job="sick"}', values: 0x80}
      - {series: 'perdure_start_timestamp_seconds{job="sick"}', values: 1x80}
      - {series: 'perdure_last_snapshot_timestamp_seconds{job="sick"}', values: 1+60x80}
      - {series: 'perdure_last_checkpoint_timestamp_seconds{job="saves for itself"}', values: 0x80}
      - {series: 'perdure_last_snapshot_timestamp_seconds{job="saves for itself"}', values: 0x80}
      - {series: 'perdure_start_timestamp_seconds{job="saves for itself"}', values: 1x80}
      - {series: 'perdure_last_checkpoint_timestamp_seconds{job="requeued"}', values: 1x2 stale}
      - {series: 'perdure_last_snapshot_timestamp_seconds{job="requeued"}', values: _x63 3780x9}
      - {series: 'perdure_start_timestamp_seconds{job="requeued"}', values: _x63 3780x9}
      - {series: 'perdure_last_snapshot_timestamp_seconds{job="well"}', values: 1+60x80}
      - {series: 'perdure_last_checkpoint_timestamp_seconds{job="well"}', values: 0+60x80}
      - {series: 'perdure_start_timestamp_seconds{job="well"}', values: 1x80}
    promql_expr_test:
      - expr: &PerdureCheckpointOld count by (job) (ALERTS{alertname="PerdureCheckpointOld", alertstate="firing"})
        eval_time: 55m
      - {expr: *PerdureCheckpointOld, eval_time: 65m, exp_samples: [{labels: '{job="sick"}', value: 1}]}

  - name: PerdureStorageDown
    interval: 1m
    input_series:
      - {series: 'perdure_storage_up{job="sick"}', values: 0x20}
      - {series: 'perdure_storage_up{job="well"}', values: 1 0 0 1x20}
    promql_expr_test:
      - expr: &PerdureStorageDown count by (job) (ALERTS{alertname="PerdureStorageDown", alertstate="firing"})
        eval_time: 4m
      - {expr: *PerdureStorageDown, eval_time: 6m, exp_samples: [{labels: '{job="sick"}', value: 1}]}

  - name: PerdureRendezvousDown
    interval: 1m
    input_series:
      - {series: 'perdure_rendezvous_up{job="sick"}', values: 0x20}
      - {series: 'perdure_rendezvous_up{job="well"}', values: 1 0 1x20}
    promql_expr_test:
      - expr: &PerdureRendezvousDown count by (job) (ALERTS{alertname="PerdureRendezvousDown", alertstate="firing"})
        eval_time: 1m
      - {expr: *PerdureRendezvousDown, eval_time: 3m, exp_samples: [{labels: '{job="sick"}', value: 1}]}

  - name: PerdurePeerCopyBehind
    interval: 1m
    input_series:
      - {series: 'perdure_peer_copy_lag_steps{job="sick"}', values: 500x30}
      - {series: 'perdure_peer_copy_lag_steps{job="well"}', values: 2x30}
    promql_expr_test:
      - expr: &PerdurePeerCopyBehind count by (job) (ALERTS{alertname="PerdurePeerCopyBehind", alertstate="firing"})
        eval_time: 14m
      - {expr: *PerdurePeerCopyBehind, eval_time: 16m, exp_samples: [{labels: '{job="sick"}', value: 1}]}

  - name: PerdureStraggler
    interval: 1m
    input_series:
      - {series: 'perdure_straggler{rank="3", job="sick"}', values: 1x30}
      - {series: 'perdure_straggler{rank="3", job="well"}', values: 1 1 0x30}
    promql_expr_test:
      - expr: &PerdureStraggler count by (job) (ALERTS{alertname="PerdureStraggler", alertstate="firing"})
        eval_time: 9m
      - {expr: *PerdureStraggler, eval_time: 11m, exp_samples: [{labels: '{job="sick"}', value: 1}]}
