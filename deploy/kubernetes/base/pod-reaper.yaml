# Runs pod_reaper.py, without which the pod of a dead node is not replaced until someone removes the node.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-pod-reaper
spec:
  replicas: 1
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: perdure
      app.kubernetes.io/component: pod-reaper
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: perdure-pod-reaper
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: pod-reaper
          image: python:3.11-slim
          command: [python, /app/pod_reaper.py, /var/run/secrets/kubernetes.io/serviceaccount]
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: script, mountPath: /app}
      volumes:
        - {name: script, configMap: {name: perdure-pod-reaper}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: perdure-pod-reaper
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: perdure-pod-reaper
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: perdure-pod-reaper
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: perdure-pod-reaper}
subjects:
  - {kind: ServiceAccount, name: perdure-pod-reaper}
