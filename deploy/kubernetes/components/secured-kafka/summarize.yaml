apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ctxstream-summarize
spec:
  template:
    spec:
      containers:
        - name: worker
          env:
            - name: CTXSTREAM_KAFKA_SASL_USERNAME
              valueFrom:
                secretKeyRef: { name: ctxstream-summarize-kafka, key: username }
          volumeMounts:
            - { name: kafka, mountPath: /etc/kafka, readOnly: true }
      volumes:
        - name: kafka
          secret: { secretName: ctxstream-summarize-kafka, defaultMode: 0440 }
