apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ctxstream-process
spec:
  serviceName: ctxstream-process
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/component: process
  template:
    metadata:
      labels:
        app.kubernetes.io/component: process
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/component: process
      containers:
        - name: worker
          args: [process]
          resources:
            requests: { cpu: "1", memory: 512Mi }
            limits: { memory: 1Gi }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 20Gi
---
apiVersion: v1
kind: Service
metadata:
  name: ctxstream-process
spec:
  clusterIP: None
  publishNotReadyAddresses: true # An unready worker's metrics matter most.
  selector:
    app.kubernetes.io/component: process
  ports:
    - name: http
      port: 8080
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ctxstream-process
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # Or an outage of Kafka would block every node drain.
  selector:
    matchLabels:
      app.kubernetes.io/component: process
