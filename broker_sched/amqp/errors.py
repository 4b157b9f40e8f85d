"""The broker's errors: `ConnectionLost` if trying again may help, and `ConfigError` if not."""

import re
from urllib.parse import unquote, urlsplit

from broker_sched.model.errors import ConfigError

ACCESS_REFUSED = 403
NOT_FOUND = 404
RESOURCE_LOCKED = 405
PRECONDITION_FAILED = 406

ALARM = "the broker blocks publishers, because it is low on memory or disk"

_FAILS_STRICT_CHECK = re.compile(
    r"verify failed: .*(key identifier|key usage|not marked critical)", re.IGNORECASE
)
_OTHER_CONSUMER_TIMEOUT = re.compile(r"inequivalent arg 'x-consumer-timeout' for queue '([^']+)'")


class ConnectionLost(Exception):
    """A connection or channel is gone. `code` is set if the broker closed just the channel."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


def address(url: str) -> str:
    """Returns a URL without its credentials and options, so that it is safe to print."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def unreachable(url: str, cause: str) -> ConnectionLost:
    if _FAILS_STRICT_CHECK.search(cause):
        cause += "; to accept such a certificate, add x509_strict=false to BROKER_SCHED_URL"
    return ConnectionLost(f"cannot reach the broker at {address(url)}: {cause}")


def connection_refused(url: str, reason: str) -> Exception:
    """For NOT_ALLOWED, which may be a limit that another connection's end will free."""
    if re.search(r"limit \(\d+\) is reached", reason):
        return ConnectionLost(f"the broker at {address(url)} refused the connection: {reason}")
    return vhost_refused(url)


def login_refused(url: str) -> ConfigError:
    user = unquote(urlsplit(url).username or "guest")
    return ConfigError(
        f"the broker at {address(url)} refused the login of {user!r}: "
        "check the user name and password in BROKER_SCHED_URL"
    )


def mechanism_refused(url: str) -> ConfigError:
    return ConfigError(
        f"the broker at {address(url)} does not offer this kind of login: check auth_mechanism "
        "in BROKER_SCHED_URL, for which external needs the plugin rabbitmq_auth_mechanism_ssl"
    )


def vhost_refused(url: str) -> ConfigError:
    vhost = unquote(urlsplit(url).path[1:]) or "/"
    return ConfigError(
        f"the broker at {address(url)} refused the virtual host {vhost!r}: "
        "check that it exists and that the user has permissions on it"
    )


def declaration_refused(lost: ConnectionLost) -> Exception:
    if is_queue_limit(lost):
        return ConfigError(
            f"the broker takes no more queues ({lost}). Raise that limit: the manual's page on "
            "hosted brokers says how many a namespace needs"
        )
    if lost.code == PRECONDITION_FAILED and "inequivalent" not in str(lost):
        return ConfigError(f"the broker refused a queue or exchange: {lost}")
    if lost.code == PRECONDITION_FAILED:
        return ConfigError(
            f"a queue or exchange exists with other arguments ({lost}). Nothing was changed. "
            "Give every program the same BROKER_SCHED_QUEUE_TYPE; to change that, drain and "
            "delete the queues, or choose another BROKER_SCHED_NAMESPACE"
        )
    return permission_refused(lost) if lost.code == ACCESS_REFUSED else lost


def is_queue_limit(lost: ConnectionLost) -> bool:
    return lost.code == PRECONDITION_FAILED and "queue limit" in str(lost)


def queue_with_other_timeout(lost: ConnectionLost) -> str | None:
    """The queue that exists, and differs from its declaration in `x-consumer-timeout`."""
    match = _OTHER_CONSUMER_TIMEOUT.search(str(lost))
    return match[1] if match else None


def permission_refused(lost: ConnectionLost) -> ConfigError:
    return ConfigError(f"the broker's user lacks a permission ({lost})")


def read_version(text: object) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", str(text))[:3])
