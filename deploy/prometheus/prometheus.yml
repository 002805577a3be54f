# For the Compose file. The alerts and the dashboard take the label `job` to mean one training job.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: digits
    static_configs:
      - targets: [host-1:29300, host-2:29300]
