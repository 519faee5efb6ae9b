apiVersion: apps/v1
kind: Deployment
metadata:
  name: ctxstream-gateway
spec:
  template:
    spec:
      containers:
        - name: gateway
          env:
            - name: CTXSTREAM_KAFKA_SASL_USERNAME
              valueFrom:
                secretKeyRef: { name: ctxstream-gateway-kafka, key: username }
          volumeMounts:
            - { name: kafka, mountPath: /etc/kafka, readOnly: true }
      volumes:
        - name: kafka
          secret: { secretName: ctxstream-gateway-kafka, defaultMode: 0440 }
