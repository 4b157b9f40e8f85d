"""Reads the broker's URL from a Celery app, which may have it in several settings."""

from typing import Any
from urllib.parse import quote, urlencode

from celery import Celery

_AMQP = (None, "amqp", "amqps", "pyamqp", "librabbitmq")
_TLS_OPTIONS = {"ca_certs": "cacertfile", "certfile": "certfile", "keyfile": "keyfile"}


def broker_url(celery: Celery) -> str | None:
    """The app's broker as broker-sched spells it, with any alternatives. None unless it is AMQP."""
    first = celery.connection_for_read()
    connections = [celery.connection_for_read(url) for url in first.alt] or [first]
    if any(each.transport_cls not in _AMQP for each in connections):
        return None
    return ",".join(map(_url_of, connections))


def _url_of(connection: Any) -> str:
    info = connection.info()
    is_tls = bool(connection.ssl) or connection.transport_cls == "amqps"
    given = connection.ssl if isinstance(connection.ssl, dict) else {}
    options = {ours: given[theirs] for theirs, ours in _TLS_OPTIONS.items() if given.get(theirs)}
    if str(connection.login_method).upper() == "EXTERNAL":
        options["auth_mechanism"] = "external"
    user, password, vhost = (
        quote(str(info[part]), safe="") for part in ("userid", "password", "virtual_host")
    )
    host = f"[{info['hostname']}]" if ":" in info["hostname"] else info["hostname"]
    url = f"{'amqps' if is_tls else 'amqp'}://{user}:{password}@{host}:{info['port']}/{vhost}"
    return f"{url}?{urlencode(options)}" if options else url
