"""The TLS options of a broker URL, spelt as in RabbitMQ's own URI query parameters."""

import ssl
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

from broker_sched.model.errors import ConfigError

_OPTIONS = ("cacertfile", "certfile", "keyfile", "auth_mechanism", "x509_strict")


class TlsOptions(NamedTuple):
    url: str
    """The URL without its TLS options."""
    context: ssl.SSLContext | None
    uses_external_auth: bool
    """Whether the client certificate stands for the user name and password."""


def read_url(url: str) -> TlsOptions:
    """Splits the TLS options off a URL.

    Every call reads the files again, so that a renewed certificate needs no restart.
    """
    parts = urlsplit(url)
    rest = dict(parse_qsl(parts.query))
    given = {name: rest.pop(name) for name in _OPTIONS if name in rest}
    mechanism = given.pop("auth_mechanism", "plain").lower()
    if mechanism not in ("plain", "external"):
        raise ConfigError("BROKER_SCHED_URL: auth_mechanism must be plain or external")
    if "certfile" not in given and (mechanism == "external" or "keyfile" in given):
        raise ConfigError("BROKER_SCHED_URL: keyfile and auth_mechanism=external need a certfile")
    if given and parts.scheme != "amqps":
        raise ConfigError(f"BROKER_SCHED_URL has {min(given)}, so it must begin with amqps://")
    return TlsOptions(
        url=parts._replace(query=urlencode(rest)).geturl(),
        context=_context(given) if parts.scheme == "amqps" else None,
        uses_external_auth=mechanism == "external",
    )


def _context(options: dict[str, str]) -> ssl.SSLContext:
    option = "cacertfile"
    try:
        context = ssl.create_default_context(cafile=options.get("cacertfile"))
        if "certfile" in options:
            option = "certfile or keyfile"
            # With no password, OpenSSL would ask the terminal for that of an encrypted key.
            context.load_cert_chain(
                options["certfile"], options.get("keyfile"), password=lambda: ""
            )
    except OSError as error:
        raise ConfigError(
            f"BROKER_SCHED_URL: its {option} cannot be read as unencrypted PEM ({error.strerror})"
        ) from None
    # Strict is Python's default from 3.13 on, and many a private CA is not up to it.
    match options.get("x509_strict", "").lower():
        case "true":
            context.verify_flags |= ssl.VERIFY_X509_STRICT
        case "false":
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        case given if given:
            raise ConfigError("BROKER_SCHED_URL: x509_strict must be true or false")
    return context
