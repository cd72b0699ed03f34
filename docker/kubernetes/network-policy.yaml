apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: skysift}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/name: skysift}}
  ingress:
    - from: [{podSelector: {matchLabels: {app.kubernetes.io/name: skysift}}}]
    # This uses matchExpressions because Kustomize adds its label to every matchLabels.
    - from: [{podSelector: {matchExpressions: [{key: skysift-client, operator: Exists}]}}]
      ports: [{port: 8050}]
    - ports: [{port: 9100}]
