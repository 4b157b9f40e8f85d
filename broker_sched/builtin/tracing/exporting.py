"""Keeps a burst of short jobs from making spans faster than their exporter's thread gets to run."""

import os
import time
from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

_LONGEST_WAIT = 0.25


class PacedProcessor(BatchSpanProcessor):
    """The SDK drops spans when its queue is full. This first waits for room, if that comes soon."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._queue_size = _size("OTEL_BSP_MAX_QUEUE_SIZE", 2048)
        # The exporter starts only with a whole batch, so a wait for less would be in vain.
        self._nearly_full = max(
            self._queue_size * 3 // 4, _size("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512)
        )
        self._watched = _WatchedExporter(exporter)
        super().__init__(self._watched)

    def on_end(self, span: ReadableSpan) -> None:
        watched = self._watched
        if span.context and span.context.trace_flags.sampled and watched.backlog < self._queue_size:
            watched.backlog += 1
        super().on_end(span)
        deadline = time.monotonic() + _LONGEST_WAIT
        while watched.keeps_up and watched.backlog > self._nearly_full:
            time.sleep(0.002)
            if time.monotonic() > deadline:
                watched.keeps_up = False
                watched.backlog = 0  # It may be wrong: a fork empties the queue.


def _size(variable: str, sdk_default: int) -> int:
    given = os.environ.get(variable, "").strip()
    return int(given) if given.isdecimal() else sdk_default


class _WatchedExporter(SpanExporter):
    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter
        self.backlog = 0
        """How many spans are in the processor's queue."""
        self.keeps_up = True
        """False while the collector is slow or away, which must not hold up jobs."""

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.backlog = max(self.backlog - len(spans), 0)
        # The time that this thread works, or waits for others to, is not the collector's.
        began = time.monotonic() - time.process_time()
        result = self._exporter.export(spans)
        waited = time.monotonic() - time.process_time() - began
        self.keeps_up = result is SpanExportResult.SUCCESS and waited < _LONGEST_WAIT / 2
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._exporter.force_flush(timeout_millis)
