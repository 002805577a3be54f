apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: perdure
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: perdure
      app.kubernetes.io/component: trainer
  podMetricsEndpoints:
    - port: http
      interval: 15s
      relabelings:  # the alerts and the dashboard take `job` to mean one training job
        - sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_label_batch_kubernetes_io_job_name]
          separator: /
          targetLabel: job
