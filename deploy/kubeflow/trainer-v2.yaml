# Kubeflow Trainer v2 sets PET_NNODES, PET_NPROC_PER_NODE, PET_NODE_RANK and PET_MASTER_*: a static rendezvous of a
# fixed size. A pod that is lost is replaced under its old index, while the others wait with the state in memory.
# It uses the claim, the secret and the pod reaper of deploy/kubernetes.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: perdure
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 2
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 20
              podFailurePolicy:
                rules:
                  - action: FailJob  # `perdure stop`
                    onExitCodes: {containerName: node, operator: In, values: [3]}
                  - action: Ignore
                    onPodConditions: [{type: DisruptionTarget}]
                  - action: Ignore
                    onExitCodes: {containerName: node, operator: In, values: [130, 138, 143]}
                  - action: FailJob
                    onExitCodes: {containerName: node, operator: In, values: [1, 2]}
              template:
                metadata:
                  labels:
                    app.kubernetes.io/name: perdure
                    app.kubernetes.io/component: trainer
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 330
                  securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
                  containers:
                    - name: node
                      image: perdure
                      imagePullPolicy: IfNotPresent
                      envFrom:
                        - secretRef: {name: perdure}
                      volumeMounts:
                        - {name: runs, mountPath: /runs}
                        - {name: shared-memory, mountPath: /dev/shm}
                  volumes:
                    - {name: runs, persistentVolumeClaim: {claimName: perdure-runs}}
                    - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: digits
spec:
  runtimeRef: {kind: TrainingRuntime, name: perdure}
  trainer:
    numNodes: 2
    numProcPerNode: 1
    command:
      - perdure
      - run
      - --rdzv-conf=join_timeout=86400,read_timeout=86400  # giving up on a pod would fail the job
      - --run-dir=/runs/digits
      - --shutdown-timeout=300
      - --http-host=0.0.0.0
    args: [examples/digits/train.py]
