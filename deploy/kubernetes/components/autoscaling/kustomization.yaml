# Scales both workers on their consumer lag. Needs KEDA.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - scaled-objects.yaml

patches:
  # Otherwise each `kubectl apply` would undo the autoscaler's choice.
  - target:
      kind: StatefulSet
    patch: |
      - op: remove
        path: /spec/replicas
