# The services connect without TLS. The network policy restricts ingress from other pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [inference.yaml, selection.yaml, trainer.yaml, storage.yaml, network-policy.yaml]
labels:
  - {pairs: {app.kubernetes.io/name: skysift}, includeSelectors: true}
images:
  - {name: skysift, newTag: 0.1.0}
