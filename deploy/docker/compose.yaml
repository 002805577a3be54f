# Two hosts, etcd, Prometheus and Grafana on one machine:
#   PERDURE_JOB_SECRET=$(openssl rand -hex 16) docker compose --file deploy/docker/compose.yaml up --build
name: perdure

x-host: &host
  image: perdure
  command:
    - run
    - --nnodes=1:2
    - --rdzv-backend=etcd-v3
    - --rdzv-endpoint=etcd:2379
    - --run-dir=/runs/digits
    - --checkpoint-every=30s
    - --shutdown-timeout=50
    - --http-host=0.0.0.0
    - examples/digits/train.py
    - "2000"  # epochs, which leaves time to kill a host and start it again
  environment:
    OMP_NUM_THREADS: "1"
    PERDURE_JOB_SECRET: ${PERDURE_JOB_SECRET:?give the hosts a secret to share}
  depends_on: [etcd]
  restart: "no"  # any other policy would start a job again after `perdure stop`, or after it has given up
  read_only: true
  shm_size: 1g  # for loader workers and NCCL
  tmpfs: ["/tmp:exec"]  # torch.compile loads the libraries that it builds there
  volumes: [runs:/runs]
  stop_grace_period: 1m

services:
  host-1:
    <<: *host
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
    ports: [127.0.0.1:29301:29300]
  host-2:
    <<: *host
    pull_policy: never  # it runs what host-1 builds
    ports: [127.0.0.1:29302:29300]

  etcd:
    image: registry.k8s.io/etcd:3.5.21-0
    command:
      - etcd
      - --data-dir=/tmp/etcd
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
    tmpfs: [/tmp]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: [../prometheus:/etc/prometheus:ro]
    ports: [127.0.0.1:9090:9090]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/perdure/dashboard.json
    volumes:
      - ../grafana/dashboard.json:/etc/perdure/dashboard.json:ro
      - ../grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
    ports: [127.0.0.1:3000:3000]

volumes:
  runs:
