# Create the PersistentVolumeClaim `imagery` separately.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: workspace}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 50Gi}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: models}
spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 20Gi}}}
