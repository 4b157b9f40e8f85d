apiVersion: apps/v1
kind: Deployment
metadata:
  name: broker-sched-worker
spec: # The scaler sets the replicas.
  selector:
    matchLabels: {app: broker-sched-worker}
  template:
    metadata:
      labels: {app: broker-sched-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would set variables that begin with BROKER_SCHED_.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 90 # --grace, and time to hand back what is left.
      containers:
        - name: worker
          image: broker-sched
          args: [worker, "shop:app", --grace, "60", --max-memory, 700MB, --probes, "0.0.0.0:8082"]
          envFrom:
            - configMapRef: {name: broker-sched}
          env:
            - name: BROKER_SCHED_URL
              valueFrom: {secretKeyRef: {name: broker-sched, key: url}}
          ports:
            - {name: http, containerPort: 8082}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
