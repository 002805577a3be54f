# Eight GPUs a pod. The image must be built with a CUDA index.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
components: [../monitoring]
patches:
  - patch: |-
      apiVersion: batch/v1
      kind: Job
      metadata:
        name: perdure
      spec:
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: trainer
                env:
                  - {name: PET_NPROC_PER_NODE, value: "8"}
                resources:
                  requests: {cpu: "64", memory: 768Gi}
                  limits: {memory: 768Gi, nvidia.com/gpu: "8"}
