apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: perdure
spec:
  minAvailable: 2  # the least in --nnodes
  unhealthyPodEvictionPolicy: AlwaysAllow  # a spare is never ready, and may always go
  selector:
    matchLabels:
      app.kubernetes.io/name: perdure
      app.kubernetes.io/component: trainer
---
# torch's store and collectives have no password, and neither has this etcd.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: perdure
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: perdure
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: perdure
              app.kubernetes.io/component: trainer
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports: [{port: 29300}]
