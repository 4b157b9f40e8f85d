"""Settings, from arguments, `BROKER_SCHED_TRIAGE_*` variables and `.env`, in that order."""

from typing import Annotated, Any

from pydantic import AnyHttpUrl, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from broker_sched import ConfigError

PREFIX = "BROKER_SCHED_TRIAGE_"

_SplitWords = BeforeValidator(
    lambda value: value.replace(",", " ").split() if type(value) is str else value
)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",
        str_strip_whitespace=True,
    )

    api_key: str | None = Field(None, pattern=r"^[!-~]*$", repr=False)
    url: AnyHttpUrl = AnyHttpUrl("https://api.groq.com/openai/v1")
    model: str = Field("openai/gpt-oss-20b", min_length=1)
    timeout: float = Field(2, gt=0, le=60)
    payload_tasks: Annotated[frozenset[str], NoDecode, _SplitWords] = frozenset()


def load_settings(given: dict[str, Any]) -> Settings:
    """Reads the settings. An error never quotes a value, which may be the key."""
    if unknown := given.keys() - Settings.model_fields.keys():
        name = min(unknown)
        raise ConfigError(f"unknown setting {name!r}: there are {', '.join(Settings.model_fields)}")
    try:
        return Settings(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ConfigError(f"{PREFIX}{str(problem['loc'][0]).upper()}: {problem['msg']}") from None
