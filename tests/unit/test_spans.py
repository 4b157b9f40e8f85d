import threading

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

from broker_sched.builtin.tracing import exporting
from broker_sched.builtin.tracing.spans import Spans
from broker_sched.hooks import Publish
from broker_sched.protocol.message import persistent
from broker_sched.settings import load_settings


def burst(monkeypatch, exporter, count):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "16")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "4")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(exporting.PacedProcessor(exporter))
    for _ in range(count):
        provider.get_tracer("test").start_span("span").end()
    return provider


def test_a_burst_loses_no_span(monkeypatch):
    monkeypatch.setattr(exporting, "_LONGEST_WAIT", 60)
    exporter = InMemorySpanExporter()
    burst(monkeypatch, exporter, 300).shutdown()
    assert len(exporter.get_finished_spans()) == 300


def test_a_collector_that_hangs_costs_one_wait(monkeypatch):
    release, waits = threading.Event(), []

    class Hanging(InMemorySpanExporter):
        def export(self, spans):
            release.wait()
            return super().export(spans)

    monkeypatch.setattr(exporting, "_LONGEST_WAIT", 0)
    with monkeypatch.context() as patch:
        patch.setattr(exporting.time, "sleep", waits.append)
        provider = burst(monkeypatch, Hanging(), 300)
    release.set()
    provider.shutdown()
    assert waits.count(0.002) == 1


def test_each_job_of_a_submit_is_sampled_by_its_own_trace_id():
    exporter, sampler = InMemorySpanExporter(), ParentBasedTraceIdRatio(0.5)
    provider = TracerProvider(sampler, shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    messages = [(str(n), persistent("jobs", "q", b"{}", headers={})) for n in range(200)]
    with Spans(provider.get_tracer("test")).publish(Publish(messages, None, load_settings())):
        pass

    spans = {s.attributes["messaging.message.id"]: s.context for s in exporter.get_finished_spans()}
    assert 0 < len({ids.trace_id for ids in spans.values()}) == len(spans) < 200
    for job_id, message in messages:
        traceparent = message.properties["headers"]["traceparent"]
        _, trace_id, span_id, flags = (int(part, 16) for part in traceparent.split("-"))
        is_sampled = sampler.should_sample(None, trace_id, "").decision.is_sampled()
        assert is_sampled == bool(flags & 1) == (job_id in spans)
        if is_sampled:
            assert (trace_id, span_id) == (spans[job_id].trace_id, spans[job_id].span_id)
