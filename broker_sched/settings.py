"""Settings, from arguments, `BROKER_SCHED_*` variables and `.env`, in that order."""

import difflib
import functools
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import dotenv
import filelock
from pydantic import BeforeValidator, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from broker_sched.model.errors import ConfigError, nearest
from broker_sched.model.times import read_duration
from broker_sched.model.urls import host_and_port, read_urls

PREFIX = "BROKER_SCHED_"
STATE_FOLDER = ".broker-sched"
URL_FILE = "url"
BROKER_LOCK = "broker.lock"
MIB = 1024 * 1024
# A job and its result can share one event, and RabbitMQ 4 takes 16 MiB.
LARGEST_SIZE = 6 * MIB

_EXPECTED = {
    "namespace": "expected 1 to 64 letters, digits or any of '_.-'",
    "http_port": "expected 0 to 65535, or off",
    "trace_url": "expected a URL like http://localhost:16686/trace/{trace_id}",
}

_AnyCase = BeforeValidator(lambda value: value.strip().lower() if type(value) is str else value)
_Duration = BeforeValidator(lambda value: read_duration(value) if type(value) is str else value)
Seconds = Annotated[float, Field(gt=0, le=1e9), _Duration]
Size = Annotated[int, Field(ge=1024, le=LARGEST_SIZE)]
_SplitWords = BeforeValidator(
    lambda value: re.findall(r"[^\s,]+", value.lower()) if type(value) is str else value
)
_Stripped = BeforeValidator(lambda value: value.strip() if type(value) is str else value)
Token = Annotated[SecretStr, Field(min_length=1), _Stripped]
Words = Annotated[tuple[str, ...], NoDecode, _SplitWords]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",
        frozen=True,
        str_strip_whitespace=True,
    )

    url: SecretStr | None = None
    namespace: Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}$")] = "sched"
    queue_type: Annotated[Literal["classic", "quorum"], _AnyCase] = "classic"
    streams: Annotated[bool, _AnyCase] = True
    max_unacked: Annotated[int, Field(ge=100)] | None = None
    database_url: SecretStr | None = None
    connect_timeout: Seconds = 30
    submit_timeout: Seconds = 10
    request_timeout: Seconds = 10
    max_job_size: Size = MIB
    max_result_size: Size = MIB
    unknown_task_timeout: Annotated[float, Field(ge=0, le=86400), _Duration] = 120
    retention: Seconds = 7 * 86400
    dead_retention: Seconds = 30 * 86400
    disabled_plugins: Words = ()
    http_allow_hosts: Words = ()
    http_host: str = "127.0.0.1"
    http_port: Annotated[Annotated[int, Field(ge=0, le=65535)] | Literal["off"], _AnyCase] = 8081
    api_token: Token | None = None
    api_read_token: Token | None = None
    trace_url: Annotated[str, Field(pattern=r"^https?://.*\{trace_id\}")] | None = None
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _AnyCase] = "info"
    log_format: Annotated[Literal["text", "json"], _AnyCase] = "text"

    @field_validator("url")
    @classmethod
    def _check_urls(cls, value: SecretStr | None) -> SecretStr | None:
        if value is not None:
            read_urls(value.get_secret_value())
        return value

    @property
    def most_unacked(self) -> int:
        """`max_unacked`, or with no such limit more than any connection holds."""
        return self.max_unacked or 10**9

    @functools.cached_property
    def broker(self) -> tuple[str, int] | None:
        return host_and_port(self.find_urls()[0]) if self.url is not None else None

    def find_urls(self) -> list[str]:
        """Returns the configured URLs, or else that of a private broker in or above this folder."""
        if self.url is not None:
            return read_urls(self.url.get_secret_value())
        for folder in (Path.cwd(), *Path.cwd().parents):
            if url := running_broker(folder / STATE_FOLDER):
                return [url]
        return []

    def urls(self) -> list[str]:
        if urls := self.find_urls():
            return urls
        raise ConfigError(
            f"no broker: set {PREFIX}URL to amqp://USER:PASSWORD@HOST:5672/, "
            "or run `broker-sched dev` in this folder"
        )


def check_setting_names(given: dict[str, Any]) -> None:
    if unknown := given.keys() - Settings.model_fields.keys():
        name = min(unknown)
        raise ConfigError(f"unknown setting {name!r}{nearest(name, Settings.model_fields)}")


def load_settings(**given: Any) -> Settings:
    check_setting_names(given)
    try:
        _refuse_misspelt([*os.environ, *dotenv.dotenv_values(".env", encoding="utf-8-sig")])
        return Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise ConfigError(_describe(error)) from None
    except UnicodeDecodeError:
        raise ConfigError(".env is not UTF-8: save it again with that encoding") from None


def _describe(error: ValidationError) -> str:
    problem = error.errors()[0]
    name = str(problem["loc"][0])
    expected = _EXPECTED.get(name) or problem["msg"].removeprefix("Value error, ")
    may_be_secret = name.endswith(("url", "token"))
    got = "" if may_be_secret else f", not {problem['input']!r}"
    return f"{PREFIX}{name.upper()}: {expected}{got}"


def _refuse_misspelt(variables: list[str]) -> None:
    """Raises for a variable whose name is nearly that of a setting.

    Other unknown names are allowed: Kubernetes and plugins set variables with our prefix too.
    """
    for variable in variables:
        if not variable.upper().startswith(PREFIX):
            continue
        name = variable[len(PREFIX) :].lower()
        close = difflib.get_close_matches(name, Settings.model_fields, n=1, cutoff=0.88)
        if close and close[0] != name:
            raise ConfigError(
                f"unknown setting {variable}; did you mean {PREFIX}{close[0].upper()}?"
            )


def state_folder() -> Path:
    """Creates and returns the folder of the private broker and the default database."""
    folder = Path.cwd() / STATE_FOLDER
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    return folder


def running_broker(folder: Path) -> str | None:
    """Returns the URL of the private broker in a state folder, if that broker is running.

    The lock shows whether it runs. The URL file does not: a killed broker leaves it behind.
    """
    try:
        url = (folder / URL_FILE).read_text().strip()
        with filelock.FileLock(folder / BROKER_LOCK, blocking=False):
            return None
    except filelock.Timeout:
        return url
    except OSError:
        return None
