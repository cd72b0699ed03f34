apiVersion: batch/v1
kind: CronJob
metadata: {name: trainer}
spec:
  schedule: "0 * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      template:
        metadata: {labels: {part: trainer}}
        spec:
          restartPolicy: OnFailure
          securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
          containers:
            - name: trainer
              image: skysift
              args: [train, --task, segment, --min-new, "20", --server, "selection:8050", --models, /models]
              env: [{name: TMPDIR, value: /state}]
              resources: {requests: {cpu: "4", memory: 16Gi}, limits: {nvidia.com/gpu: "1"}}
              securityContext:
                {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
              volumeMounts:
                - {name: models, mountPath: /models}
                - {name: imagery, mountPath: /imagery, readOnly: true}
                - {name: state, mountPath: /state}
          volumes:
            - {name: models, persistentVolumeClaim: {claimName: models}}
            - {name: imagery, persistentVolumeClaim: {claimName: imagery}}
            - {name: state, emptyDir: {}}
