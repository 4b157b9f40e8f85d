"""Settings, from arguments, `BROKER_SCHED_WEBHOOK_*` variables and `.env`, in that order."""

import base64
from typing import Annotated, Any

from pydantic import AnyHttpUrl, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from broker_sched import ConfigError

PREFIX = "BROKER_SCHED_WEBHOOK_"

_SHORTEST_KEY = 24


def _decode_keys(secrets: object) -> list[bytes]:
    words = [word.removeprefix("whsec_") for word in str(secrets or "").replace(",", " ").split()]
    try:
        keys = [base64.b64decode(word + "=" * (-len(word) % 4), validate=True) for word in words]
        if all(len(key) >= _SHORTEST_KEY for key in keys):
            return keys
    except ValueError:
        pass
    raise ValueError(f"expected {_SHORTEST_KEY} bytes or more, as from `openssl rand -base64 32`")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",
    )

    url: AnyHttpUrl | None = Field(None, repr=False)
    secret: Annotated[list[bytes], NoDecode, BeforeValidator(_decode_keys)] = Field([], repr=False)
    timeout: float = Field(10, gt=0, le=600)
    max_retries: int = Field(6, ge=0, le=1000)
    backlog: int = Field(1000, ge=1, le=1_000_000)


def load_settings(given: dict[str, Any]) -> Settings:
    """Reads the settings. An error never quotes a value: a webhook's URL is often a secret."""
    if unknown := given.keys() - Settings.model_fields.keys():
        name = min(unknown)
        raise ConfigError(f"unknown setting {name!r}: there are {', '.join(Settings.model_fields)}")
    try:
        settings = Settings(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        expected = problem["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{PREFIX}{str(problem['loc'][0]).upper()}: {expected}") from None
    if settings.url and not settings.secret:
        raise ConfigError(f"{PREFIX}SECRET is not set: make one with `openssl rand -base64 32`")
    return settings
