# The job, and its PodMonitor. Without the Prometheus operator, apply `base`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [base]
components: [monitoring]
