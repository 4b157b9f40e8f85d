"""Posts alerts in order, from a thread of its own."""

import atexit
import collections
import logging
import threading
import time

import httpx

from broker_sched_webhook.alerts import Alert, headers
from broker_sched_webhook.settings import Settings

log = logging.getLogger("broker_sched.webhook")

_THREAD = "broker-sched-webhook"
_FLUSH_TIMEOUT = 5
_LONGEST_PAUSE = 300

# httpx logs each URL whole, and httpcore the headers of each answer.
for _name in ("httpx", "httpcore.http11"):
    logging.getLogger(_name).addFilter(lambda _: threading.current_thread().name != _THREAD)


class Sender:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._backlog: collections.deque[Alert] = collections.deque()
        """The first alert is the one being posted. A thread runs as long as there is any."""
        self._changed = threading.Condition()
        self._dropped = 0
        self._warned_at = -float("inf")
        self._tls = httpx.create_ssl_context()
        atexit.register(self.flush)  # A server has no hook for its stop.

    def add(self, alert: Alert) -> None:
        with self._changed:
            if len(self._backlog) >= self._settings.backlog:
                self._drop()
                return
            if not self._backlog:
                threading.Thread(target=self._work, name=_THREAD, daemon=True).start()
            self._backlog.append(alert)

    def flush(self) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: not self._backlog, _FLUSH_TIMEOUT):
                log.warning("stopping with alerts not posted: %d", len(self._backlog))

    def _drop(self) -> None:
        self._dropped += 1
        if time.monotonic() > self._warned_at + 60:
            self._warned_at = time.monotonic()
            log.warning("the backlog is full; alerts dropped so far: %d", self._dropped)

    def _work(self) -> None:
        while True:
            with self._changed:
                alert = self._backlog[0]
            self._deliver(alert)
            with self._changed:
                self._backlog.popleft()
                if not self._backlog:
                    self._changed.notify_all()
                    return

    def _deliver(self, alert: Alert) -> None:
        retries = self._settings.max_retries
        for attempt in range(retries + 1):
            pause = 2**attempt
            try:
                answer = self._post(alert)
            except Exception as error:  # No error may end the thread.
                problem = type(error).__name__  # Not its message, which may quote the URL.
            else:
                if answer.is_success:
                    return
                problem = f"the receiver answered {answer.status_code}"
                if answer.status_code < 500 and answer.status_code not in (408, 429):
                    break
                if (asked := answer.headers.get("retry-after", "")[:9]).isdecimal():
                    pause = int(asked)
            if attempt < retries:
                pause = min(pause, _LONGEST_PAUSE)
                log.warning("the alert on %s is retried in %d s: %s", alert.subject, pause, problem)
                time.sleep(pause)
        log.error("gave up the alert on %s: %s", alert.subject, problem)

    def _post(self, alert: Alert) -> httpx.Response:
        """Posts an alert once, without reading the body of the answer."""
        with httpx.stream(
            "POST",
            str(self._settings.url),
            content=alert.body,
            headers=headers(alert, self._settings.secret),
            timeout=self._settings.timeout,
            verify=self._tls,
        ) as answer:
            return answer
