# Kubeflow Trainer v2 sets PET_NNODES, PET_NPROC_PER_NODE, PET_NODE_RANK and PET_MASTER_*: a static rendezvous of a
# fixed size. A pod that is lost is replaced under its old index, while the others wait with the state in memory.
# It uses the claim and the secret of deploy/kubernetes.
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
                  - action: Ignore
                    onExitCodes: {containerName: node, operator: In, values: [130, 138, 143]}
                  - action: FailJob
                    onExitCodes: {containerName: node, operator: In, values: [1, 2]}
              template:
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
    command: [perdure, run, --run-dir=/runs/digits, --shutdown-timeout=300, --http-host=0.0.0.0]
    args: [examples/digits/train.py]
