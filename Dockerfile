FROM python:3.13-slim AS build
RUN python -m venv /opt/venv
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY broker_sched broker_sched
RUN /opt/venv/bin/pip install --no-cache-dir -c constraints.txt '.[postgres]'

FROM python:3.13-slim
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --home-dir /app --create-home sched
WORKDIR /app
# Put your own tasks here.
COPY workers/*.py ./
USER 10001
ENTRYPOINT ["broker-sched"]
CMD ["--help"]
