apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml, etcd.yaml, storage.yaml, policies.yaml, pod-reaper.yaml]
configMapGenerator:
  - {name: perdure-pod-reaper, files: [pod_reaper.py]}
images:
  - name: perdure
    newName: perdure  # your image, with your script in it
    newTag: latest
