apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ctxstream-summarize
spec:
  serviceName: ctxstream-summarize
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: summarize
  template:
    metadata:
      labels:
        app.kubernetes.io/component: summarize
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/component: summarize
      containers:
        - name: worker
          args: [summarize]
          env:
            - name: LLM_API_KEY
              valueFrom:
                secretKeyRef: { name: ctxstream-llm, key: api-key, optional: true }
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 1Gi }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 1Gi
---
apiVersion: v1
kind: Service
metadata:
  name: ctxstream-summarize
spec:
  clusterIP: None
  publishNotReadyAddresses: true # An unready worker's metrics matter most.
  selector:
    app.kubernetes.io/component: summarize
  ports:
    - name: http
      port: 8080
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ctxstream-summarize
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # Or an outage of Kafka would block every node drain.
  selector:
    matchLabels:
      app.kubernetes.io/component: summarize
