apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardserve
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: shardserve }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  progressDeadlineSeconds: 3600 # A new replica may have every shard to index.
  template:
    metadata:
      labels: { app.kubernetes.io/name: shardserve }
    spec:
      # The Service's link would set SHARDSERVE_PORT to "tcp://...", which is not a port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: shardserve }
      containers:
        - name: shardserve
          image: shardserve
          args: [serve, /data, --log-format, json, --cache-size, 40GiB, --decode-cache, 2GiB]
          env:
            - name: SHARDSERVE_TOKEN
              valueFrom:
                secretKeyRef: { name: shardserve, key: token }
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe: # Listing a large folder comes before the first response.
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe: # Strict, so that a pod with failed datasets replaces no good one.
            httpGet: { path: "/readyz?strict=true", port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop: # Lets the Service stop sending requests before the server stops.
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: "2", memory: 4Gi, ephemeral-storage: 50Gi }
            limits: { cpu: "4", memory: 16Gi } # The shards' page cache counts as memory.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data, readOnly: true }
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: data # A claim that many nodes can mount.
          persistentVolumeClaim: { claimName: shardserve-data, readOnly: true }
        - name: cache
          emptyDir: { sizeLimit: 50Gi }
        - name: tmp
          emptyDir: {}
