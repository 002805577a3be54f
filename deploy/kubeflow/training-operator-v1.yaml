# The v1 training operator sets PET_NNODES and PET_RDZV_* from the elastic policy. The RANK that it gives a pod is
# replaced for each worker. It uses the etcd, the claim, the secret and the pod reaper of deploy/kubernetes.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: digits
spec:
  nprocPerNode: "1"
  runPolicy:
    cleanPodPolicy: Running  # or a pod that was still pending would start a stopped job again
  elasticPolicy:
    minReplicas: 1
    maxReplicas: 4
    rdzvBackend: etcd
    rdzvHost: perdure-etcd
    rdzvPort: 2379
    rdzvId: digits
    rdzvConf:  # giving up on pods or on etcd would fail the job
      - {key: join_timeout, value: "86400"}
      - {key: read_timeout, value: "86400"}
  pytorchReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: ExitCode  # which replaces a pod after a signal, and fails the job when perdure gives up or stops
      template:
        metadata:
          labels:
            app.kubernetes.io/name: perdure
            app.kubernetes.io/component: trainer
        spec:
          terminationGracePeriodSeconds: 330
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          containers:
            - name: pytorch
              image: perdure
              imagePullPolicy: IfNotPresent
              command: [perdure, run, --run-dir=/runs/digits, --shutdown-timeout=300, --http-host=0.0.0.0]
              args: [examples/digits/train.py]
              envFrom:
                - secretRef: {name: perdure}
              volumeMounts:
                - {name: runs, mountPath: /runs}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - {name: runs, persistentVolumeClaim: {claimName: perdure-runs}}
            - {name: shared-memory, emptyDir: {medium: Memory}}
