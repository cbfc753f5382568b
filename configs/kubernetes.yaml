# One kvgrove server on a PostgreSQL of yours. Not yet run: no cluster was at hand.
# docs/reference/deployment.md makes the secret `kvgrove`.
# Set `image` to where you pushed the Dockerfile's.
apiVersion: v1
kind: Service
metadata:
  name: kvgrove
spec:
  selector: {app: kvgrove}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Each pod keeps its own volume: the model, the disk tier, and usage that is not yet written.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvgrove
spec:
  serviceName: kvgrove
  replicas: 1
  selector:
    matchLabels: {app: kvgrove}
  template:
    metadata:
      labels: {app: kvgrove}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60 # the pause below, the drain, and the last writes
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: kvgrove
          image: kvgrove:0.1.0
          envFrom:
            - secretRef: {name: kvgrove}
          env:
            - {name: KVGROVE_MODEL, value: HuggingFaceTB/SmolLM2-360M-Instruct}
            - {name: KVGROVE_LOG_FORMAT, value: json}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # Threads and the default pool follow these. For a GPU, add nvidia.com/gpu: 1.
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          livenessProbe:
            httpGet: {path: /live, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]} # until the service has stopped sending requests
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
