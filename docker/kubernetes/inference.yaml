# Headless, so that the selection service resolves every replica and balances calls round-robin.
apiVersion: v1
kind: Service
metadata: {name: inference}
spec:
  clusterIP: None
  selector: {part: inference}
  ports: [{name: grpc, port: 8001}, {name: metrics, port: 9100}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: inference}
spec:
  replicas: 2
  # A surge pod would stay pending until a GPU is free.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector: {matchLabels: {part: inference}}
  template:
    metadata: {labels: {part: inference}}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: inference
          image: skysift
          args: [serve, inference, --models, /models, --listen, "0.0.0.0:8001", --metrics, "0.0.0.0:9100", --insecure]
          resources: {requests: {cpu: "4", memory: 8Gi}, limits: {nvidia.com/gpu: "1"}}
          readinessProbe: {grpc: {port: 8001}}
          livenessProbe: {grpc: {port: 8001}, initialDelaySeconds: 10, timeoutSeconds: 10}
          securityContext:
            {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: state, mountPath: /state}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: models}}
        - {name: state, emptyDir: {}}
