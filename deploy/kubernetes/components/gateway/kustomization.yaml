# The HTTP gateway. Its callers' token comes from the Secret ctxstream-gateway.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - gateway.yaml
