# Topics and groups have their default names here: change them along with `prefix`.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: ctxstream-process
spec:
  scaleTargetRef: { kind: StatefulSet, name: ctxstream-process }
  minReplicaCount: 2
  maxReplicaCount: 6 # One for each partition; more would be idle.
  advanced:
    horizontalPodAutoscalerConfig:
      # Each change moves partitions, and restoring them adds lag for a while. So change slowly.
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 60
          policies: [{ type: Pods, value: 2, periodSeconds: 180 }]
        scaleDown:
          stabilizationWindowSeconds: 1800
          policies: [{ type: Pods, value: 1, periodSeconds: 900 }]
  triggers:
    - type: kafka
      metadata:
        bootstrapServersFromEnv: CTXSTREAM_BROKERS
        consumerGroup: ctx.process
        topic: ctx.turns
        offsetResetPolicy: earliest
        lagThreshold: "2000"
    - type: kafka
      metadata:
        bootstrapServersFromEnv: CTXSTREAM_BROKERS
        consumerGroup: ctx.process
        topic: ctx.session-log
        offsetResetPolicy: earliest
        lagThreshold: "2000"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: ctxstream-summarize
spec:
  scaleTargetRef: { kind: StatefulSet, name: ctxstream-summarize }
  minReplicaCount: 1
  maxReplicaCount: 3
  triggers:
    - type: kafka
      metadata:
        bootstrapServersFromEnv: CTXSTREAM_BROKERS
        consumerGroup: ctx.summarize
        topic: ctx.summary-requests
        offsetResetPolicy: earliest
        lagThreshold: "1000" # Requests under way count as lag, and one worker holds 2,000.
