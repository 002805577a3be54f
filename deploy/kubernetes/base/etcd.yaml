# One member with no lasting disk is enough: training goes on without it, and the hosts fill an empty one again.
# Two at once would split the job. A Deployment starts a second one after an eviction, and a StatefulSet does not.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: perdure-etcd
spec:
  replicas: 1
  serviceName: perdure-etcd
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: perdure
      app.kubernetes.io/component: etcd
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      affinity:  # a job that loses a host and etcd together has to wait for etcd
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: perdure, app.kubernetes.io/component: trainer}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: etcd
          image: registry.k8s.io/etcd:3.5.21-0
          command:
            - etcd
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls=http://perdure-etcd:2379
            - --auto-compaction-retention=1h
          ports:
            - {name: client, containerPort: 2379}
          readinessProbe:
            httpGet: {path: /health, port: client}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 512Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: perdure-etcd
spec:
  selector:
    app.kubernetes.io/name: perdure
    app.kubernetes.io/component: etcd
  ports:
    - {name: client, port: 2379}
