# Two replicas of one GPU each. Put your own image in, and first make the key:
#   kubectl create secret generic tailrace --from-literal=TAILRACE_API_KEY=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tailrace
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # needs no spare GPU
  selector:
    matchLabels: {app: tailrace}
  template:
    metadata:
      labels: {app: tailrace}  # the TailraceDown alert finds the pods by this
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45  # the pause, then --drain-timeout, then some to spare
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tailrace
          image: registry.example.com/tailrace:cuda
          env:
            - {name: TAILRACE_MODEL, value: HuggingFaceTB/SmolLM2-135M-Instruct}
            - {name: TAILRACE_DEVICE, value: cuda}
            - {name: TAILRACE_LOG_FORMAT, value: json}
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}  # where GKE mounts the driver
          envFrom:
            - secretRef: {name: tailrace}  # and HF_TOKEN, for a gated model
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "3", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          startupProbe:  # half an hour, for a first download
            httpGet: {path: /live, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:  # fails while the workers restart, and during a drain
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:  # passes while the workers restart, since open streams survive that
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:  # new requests go on arriving until the Service has dropped this pod
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache  # a ReadWriteMany claim here saves each new pod the download
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tailrace
spec:
  selector: {app: tailrace}
  ports:
    - {name: http, port: 8000, targetPort: http}
