"""Opens the socket on which the server listens for HTTP."""

import errno
import ipaddress
import logging
import socket

from broker_sched.model.errors import ConfigError
from broker_sched.settings import PREFIX, Settings

log = logging.getLogger("broker_sched.server")


def listen(settings: Settings) -> socket.socket | None:
    host, port = settings.http_host.strip("[]"), settings.http_port
    if port == "off":
        return None
    if not is_loopback(host) and settings.api_token is None:
        raise ConfigError(
            f"{PREFIX}HTTP_HOST is {host}, which other machines can reach: "
            f"set {PREFIX}API_TOKEN too, or use 127.0.0.1"
        )
    if settings.api_read_token is not None and settings.api_token is None:
        raise ConfigError(f"{PREFIX}API_READ_TOKEN guards nothing until {PREFIX}API_TOKEN is set")
    if settings.api_read_token is not None and settings.api_read_token == settings.api_token:
        log.warning("%sAPI_READ_TOKEN equals API_TOKEN, so its holders can change anything", PREFIX)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and "http_port" not in settings.model_fields_set:
            log.warning("port %d is taken, so HTTP gets another; or set %sHTTP_PORT", port, PREFIX)
            return socket.create_server((host, 0), family=family, backlog=1024)
        raise ConfigError(
            f"cannot listen on {host} port {port}: {error}; see {PREFIX}HTTP_HOST and HTTP_PORT"
        ) from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
