apiVersion: batch/v1
kind: Job
metadata:
  name: perdure
spec:
  # To scale, change these two together. Pods past the most in --nnodes wait as spares.
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # A daemon exits with 0 only once the whole job has finished. A pod that was still pending must not hold it open.
  successPolicy:
    rules: [{succeededCount: 1}]
  backoffLimit: 20  # for pods that are killed outright, as for want of memory, or that fail a health check
  podFailurePolicy:  # with one, only a pod in the phase Failed is replaced: see pod-reaper.yaml
    rules:
      - action: FailJob  # `perdure stop`, which holds even for a pod that was being evicted
        onExitCodes: {containerName: trainer, operator: In, values: [3]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      - action: Ignore  # stopped by a signal, with its state handed over
        onExitCodes: {containerName: trainer, operator: In, values: [130, 138, 143]}
      - action: FailJob  # gave up, or bad usage: perdure has done the retrying
        onExitCodes: {containerName: trainer, operator: In, values: [1, 2]}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: perdure
        app.kubernetes.io/component: trainer
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 330  # more than --shutdown-timeout, which has to fit a step and a checkpoint
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: perdure
          imagePullPolicy: IfNotPresent
          command:
            - perdure
            - run
            - --nnodes=2:4
            - --rdzv-backend=etcd-v3
            - --rdzv-endpoint=perdure-etcd:2379
            - --rdzv-conf=join_timeout=86400,read_timeout=86400  # giving up on pods or on etcd would fail the job
            - --rdzv-id=$(JOB_NAME)
            - --local-addr=$(POD_IP)
            - --run-dir=/runs/$(JOB_NAME)
            - --shutdown-timeout=300
            - --http-host=0.0.0.0
            - --http-port=29300
          args: [examples/digits/train.py]
          env:
            - name: JOB_NAME
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: PET_NPROC_PER_NODE, value: "1"}
            - {name: OMP_NUM_THREADS, value: "1"}  # torch counts the node's cores, and not the pod's
            - {name: HOME, value: /tmp}
          envFrom:
            - secretRef: {name: perdure}  # PERDURE_JOB_SECRET, and any keys for S3 or W&B
          ports:
            - {name: http, containerPort: 29300}
          startupProbe:  # the routes open once torch is imported and the newest checkpoint is verified
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:  # snapshots count as the container's memory: up to six times the state
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}  # for loader workers and NCCL
      volumes:
        - {name: runs, persistentVolumeClaim: {claimName: perdure-runs}}
        - {name: scratch, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
