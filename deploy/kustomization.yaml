# See docs/deployment.md for the secret that these need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml, worker.yaml, scaler.yaml]
images:
  - name: broker-sched
    newName: registry.example.com/broker-sched
    newTag: latest
configMapGenerator:
  - name: broker-sched
    literals:
      - BROKER_SCHED_QUEUE_TYPE=quorum
      - BROKER_SCHED_LOG_FORMAT=json
