# Each alert has an entry in runbook.md, and a test in alerts_test.yml. ../kubernetes/alerts.yaml has a copy of them.
groups:
  - name: perdure
    rules:
      - alert: PerdureNoProgress
        expr: |
          time() - (
            max by (job) (perdure_last_step_timestamp_seconds > 0) or min by (job) (perdure_start_timestamp_seconds)
          ) > 30 * 60
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has made no step for {{ $value | humanizeDuration }}"
          runbook: runbook.md#perdurenoprogress

      - alert: PerdureJobVanished
        expr: |
          last_over_time((max by (job) (perdure_eta_seconds))[30m:1m]) > 600
          unless on (job) perdure_start_timestamp_seconds
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has gone, well before its last step"
          runbook: runbook.md#perdurejobvanished

      - alert: PerdureShortOfHosts
        expr: |
          max by (job) (perdure_state{state="waiting"}) == 1
          unless max by (job) (perdure_state{state=~"running|training|stalled|regrouping|recovering|stopping"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is waiting for hosts"
          runbook: runbook.md#perdureshortofhosts

      - alert: PerdureRanksAbsent
        expr: max by (job) (perdure_absent_ranks) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} trains without {{ $value }} of its ranks"
          runbook: runbook.md#perdureranksabsent

      - alert: PerdureRestartingOften
        expr: sum by (job) (increase(perdure_restarts_total[30m])) > 4.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has recovered from a failure five times or more in half an hour"
          runbook: runbook.md#perdurerestartingoften

      - alert: PerdureBadArithmetic
        expr: sum by (job, cause) (increase(perdure_failures_total{cause=~"corruption|numbers"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has gone back to an earlier state because of {{ $labels.cause }}"
          runbook: runbook.md#perdurebadarithmetic

      - alert: PerdureResumeDiverged
        expr: sum by (job) (increase(perdure_resumes_diverged_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} did not resume exactly: a redone step differed from its first attempt"
          runbook: runbook.md#perdureresumediverged

      - alert: PerdureLowGoodput
        expr: |
          (
            sum by (job) (rate(perdure_time_seconds_total{activity="training"}[1h]))
            - sum by (job) (rate(perdure_wasted_seconds_total[1h]))
          ) / sum by (job) (rate(perdure_time_seconds_total[1h])) < 0.8
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "only {{ $value | humanizePercentage }} of the time of {{ $labels.job }} goes into steps that are kept"
          runbook: runbook.md#perdurelowgoodput

      - alert: PerdureCheckpointOld
        expr: |
          time() - max by (job) (max_over_time(perdure_last_checkpoint_timestamp_seconds[2h])) > 3600
          and on (job) time() - min by (job) (perdure_start_timestamp_seconds) > 3600
          and on (job) perdure_last_snapshot_timestamp_seconds > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has written no checkpoint for over an hour"
          runbook: runbook.md#perdurecheckpointold

      - alert: PerdureStorageDown
        expr: min by (job) (perdure_storage_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} cannot write checkpoints"
          runbook: runbook.md#perdurestoragedown

      - alert: PerdureRendezvousDown
        expr: min by (job) (perdure_rendezvous_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} cannot reach its rendezvous"
          runbook: runbook.md#perdurerendezvousdown

      - alert: PerdurePeerCopyBehind
        expr: max by (job) (perdure_peer_copy_lag_steps) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "a lost host would cost {{ $labels.job }} {{ $value }} steps"
          runbook: runbook.md#perdurepeercopybehind

      - alert: PerdureStraggler
        expr: max by (job, instance, rank) (perdure_straggler) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "rank {{ $labels.rank }} on {{ $labels.instance }} holds {{ $labels.job }} up"
          runbook: runbook.md#perdurestraggler
