apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: shardserve
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: shardserve }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 80 }
  behavior:
    scaleDown: # A warm cache is worth keeping through a job's pauses.
      stabilizationWindowSeconds: 900
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shardserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: shardserve }
