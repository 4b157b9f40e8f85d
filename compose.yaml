# `make .env` writes the secrets. Then: docker compose up --scale worker=5
name: broker-sched

x-ours: &ours
  build: .
  init: true
  restart: unless-stopped

x-settings: &settings
  BROKER_SCHED_URL: amqp://sched:${RABBITMQ_PASSWORD:?run make .env}@rabbitmq:5672/
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318

x-checked: &checked
  interval: 10s
  timeout: 5s
  retries: 6
  start_period: 30s

services:
  rabbitmq:
    image: rabbitmq:4.2-management
    hostname: rabbitmq # Its data is kept under this name.
    restart: unless-stopped
    stop_grace_period: 60s
    environment:
      RABBITMQ_DEFAULT_USER: sched
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:?run make .env}
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck:
      <<: *checked
      # Not rabbitmq-diagnostics: run as root before the node, it leaves a cookie that is root's.
      test: ["CMD", "bash", "-c", "</dev/tcp/127.0.0.1/5672"]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: sched
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *checked
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "sched"]

  jaeger: # It keeps traces in memory.
    image: jaegertracing/jaeger:2.10.0
    restart: unless-stopped
    ports: ["127.0.0.1:16686:16686"]
    healthcheck:
      <<: *checked
      test: ["CMD", "wget", "--quiet", "--spider", "http://127.0.0.1:16686"]

  server:
    <<: *ours
    command: ["server", "shop:app"]
    environment:
      <<: *settings
      BROKER_SCHED_DATABASE_URL: postgresql://sched:${POSTGRES_PASSWORD:?run make .env}@postgres:5432/sched
      BROKER_SCHED_HTTP_HOST: 0.0.0.0
      BROKER_SCHED_HTTP_PORT: "8081"
      BROKER_SCHED_API_TOKEN: ${API_TOKEN:?run make .env}
      BROKER_SCHED_TRACE_URL: http://localhost:16686/trace/{trace_id}
    ports: ["127.0.0.1:8081:8081"]
    depends_on:
      rabbitmq: {condition: service_healthy}
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *checked
      test: ["CMD", "python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8081/readyz')"]

  worker:
    <<: *ours
    command: ["worker", "shop:app", "--grace", "60", "--probes", "8082"]
    environment: *settings
    stop_grace_period: 90s
    depends_on:
      rabbitmq: {condition: service_healthy}
    healthcheck:
      <<: *checked
      test: ["CMD", "python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8082/readyz')"]

volumes:
  rabbitmq:
  postgres:
