apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: broker-sched-worker
spec:
  scaleTargetRef: {name: broker-sched-worker}
  minReplicaCount: 1
  maxReplicaCount: 50
  # Only over HTTP does KEDA count running jobs too. Over AMQP it scales busy workers away.
  triggers:
    - type: rabbitmq
      metadata: {protocol: http, mode: QueueLength, value: "16", queueName: sched.queue.default}
      authenticationRef: {name: broker-sched}
    - type: rabbitmq
      metadata: {protocol: http, mode: QueueLength, value: "16", queueName: sched.queue.mail}
      authenticationRef: {name: broker-sched}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: broker-sched
spec:
  secretTargetRef:
    - {parameter: host, name: broker-sched, key: management-url}
