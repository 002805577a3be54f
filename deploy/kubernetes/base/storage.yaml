apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: perdure-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
