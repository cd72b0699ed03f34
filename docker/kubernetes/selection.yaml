apiVersion: v1
kind: Service
metadata: {name: selection}
spec:
  selector: {part: selection}
  ports: [{name: grpc, port: 8050}, {name: metrics, port: 9100}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: selection}
spec:
  # A SQLite ledger requires a local disk, so it supports only one replica.
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {part: selection}}
  template:
    metadata: {labels: {part: selection}}
    spec:
      terminationGracePeriodSeconds: 45
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: selection
          image: skysift
          args:
            [serve, selection, -w, /state, --imagery-root, /imagery, --inference, "inference:8001",
             --listen, "0.0.0.0:8050", --metrics, "0.0.0.0:9100", --insecure]
          env: [{name: TMPDIR, value: /state}]
          resources: {requests: {cpu: "8", memory: 8Gi}}
          readinessProbe: {grpc: {port: 8050}}
          livenessProbe: {grpc: {port: 8050}, initialDelaySeconds: 10, timeoutSeconds: 10}
          securityContext:
            {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: workspace, mountPath: /state}
            - {name: models, mountPath: /state/models} # For `skysift backup` and `prune`.
            - {name: imagery, mountPath: /imagery, readOnly: true}
      volumes:
        - {name: workspace, persistentVolumeClaim: {claimName: workspace}}
        - {name: models, persistentVolumeClaim: {claimName: models}}
        - {name: imagery, persistentVolumeClaim: {claimName: imagery}}
