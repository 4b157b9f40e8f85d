apiVersion: apps/v1
kind: Deployment
metadata:
  name: broker-sched-server
spec:
  replicas: 2
  selector:
    matchLabels: {app: broker-sched-server}
  template:
    metadata:
      labels: {app: broker-sched-server}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would set variables that begin with BROKER_SCHED_.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 30
      containers:
        - name: server
          image: broker-sched
          args: [server, "shop:app"]
          envFrom:
            - configMapRef: {name: broker-sched}
          env:
            - {name: BROKER_SCHED_HTTP_HOST, value: 0.0.0.0}
            - {name: BROKER_SCHED_HTTP_PORT, value: "8081"}
            - name: BROKER_SCHED_URL
              valueFrom: {secretKeyRef: {name: broker-sched, key: url}}
            - name: BROKER_SCHED_DATABASE_URL
              valueFrom: {secretKeyRef: {name: broker-sched, key: database-url}}
            - name: BROKER_SCHED_API_TOKEN
              valueFrom: {secretKeyRef: {name: broker-sched, key: api-token}}
          ports:
            - {name: http, containerPort: 8081}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: broker-sched-server
spec:
  selector: {app: broker-sched-server}
  ports:
    - {name: http, port: 8081, targetPort: http}
