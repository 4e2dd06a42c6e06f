apiVersion: v1
kind: Service
metadata:
  name: shardserve
spec:
  selector: { app.kubernetes.io/name: shardserve }
  ports:
    - { name: http, port: 8000, targetPort: http }
