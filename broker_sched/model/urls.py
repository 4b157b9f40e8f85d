"""A broker's URL as people and Celery write it, in a spelling that all libraries read alike."""

import re
from urllib.parse import quote, unquote, urlsplit

_SCHEMES = {
    "amqp": "amqp",
    "amqps": "amqps",
    "pyamqp": "amqp",
    "pyamqps": "amqps",
    "librabbitmq": "amqp",
}
_PORTS = {"amqp": 5672, "amqps": 5671}
_BETWEEN_URLS = re.compile(rf"\s*[,;]\s*(?=(?:{'|'.join(_SCHEMES)})://)", re.IGNORECASE)


def read_urls(text: str) -> list[str]:
    """Reads one URL, or several with commas or semicolons between them."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":  # Docker's env files keep them.
        text = text[1:-1]
    return [read_url(url) for url in _BETWEEN_URLS.split(text)]


def read_url(url: str) -> str:
    """Raises `ValueError` for a malformed URL, without quoting it: any part may be the password."""
    try:
        parts = urlsplit(url)
        well_formed = parts.port != 0 and "@" not in parts.path + parts.query + parts.fragment
    except ValueError:
        well_formed = False
    if not well_formed:
        raise ValueError(
            "the host or port is malformed; percent-encode any of '/?#@[]' in the password"
        )
    scheme = _SCHEMES.get(parts.scheme)
    if scheme is None or "://" not in url:
        raise ValueError("expected amqp://USER:PASSWORD@HOST:PORT/VHOST, or the same with amqps")
    user, password = (
        "guest" if given is None else quote(unquote(given), safe="")
        for given in (parts.username or None, parts.password)
    )
    host = parts.hostname or "localhost"
    host = f"[{host}]" if ":" in host else host
    port = f":{parts.port}" if parts.port else ""
    vhost = quote(unquote(parts.path[1:].removesuffix("/")) or "/", safe="")
    query = f"?{parts.query}" if parts.query else ""
    return f"{scheme}://{user}:{password}@{host}{port}/{vhost}{query}"


def host_and_port(url: str) -> tuple[str, int]:
    """Of a URL that `read_url` has returned."""
    parts = urlsplit(url)
    return str(parts.hostname), parts.port or _PORTS[parts.scheme]
