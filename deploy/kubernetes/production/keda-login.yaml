apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: ctxstream-kafka
spec:
  secretTargetRef:
    - { parameter: sasl, name: ctxstream-keda-kafka, key: sasl }
    - { parameter: tls, name: ctxstream-keda-kafka, key: tls }
    - { parameter: username, name: ctxstream-keda-kafka, key: username }
    - { parameter: password, name: ctxstream-keda-kafka, key: password }
    - { parameter: ca, name: ctxstream-keda-kafka, key: ca.crt }
