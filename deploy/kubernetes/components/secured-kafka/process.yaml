apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ctxstream-process
spec:
  template:
    spec:
      containers:
        - name: worker
          env:
            - name: CTXSTREAM_KAFKA_SASL_USERNAME
              valueFrom:
                secretKeyRef: { name: ctxstream-process-kafka, key: username }
          volumeMounts:
            - { name: kafka, mountPath: /etc/kafka, readOnly: true }
      volumes:
        - name: kafka
          secret: { secretName: ctxstream-process-kafka, defaultMode: 0440 }
