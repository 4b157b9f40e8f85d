import contextlib
import json
import pickle
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker_sched import (
    ConfigError,
    InvalidJob,
    Job,
    JobFailed,
    Retry,
    RetryLater,
    SubmitUnconfirmed,
)
from broker_sched.amqp import ladder
from broker_sched.amqp.topology import Names
from broker_sched.model.codec import Reader
from broker_sched.model.job import identify, new_id, read_job
from broker_sched.model.masking import mask
from broker_sched.model.retry import LONGEST_IN_LADDER, backoff
from broker_sched.protocol.requests import ChangeDead
from broker_sched.settings import load_settings

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)
FIELDS = st.sampled_from(["task", "args", "id", "queue", "priority", "timeout", "meta", "v", "x"])


@given(
    st.binary()
    | st.dictionaries(FIELDS, JSON).map(lambda d: json.dumps({"task": "a"} | d).encode())
)
def test_any_body_is_read_or_refused_and_both_readers_agree(body):
    label = identify(body, None)
    with contextlib.suppress(InvalidJob):
        job = read_job(body, 10_000)
        assert label[:2] == (job.id, job.task)


def test_the_nesting_limit_is_exact():
    def nested(levels):
        return b'{"task": "a", "args": %b%b}' % (b"[" * (levels - 1), b"]" * (levels - 1))

    assert read_job(nested(64), 10_000).task == "a"
    assert read_job(json.dumps({"task": "a", "args": ["[" * 99]}).encode(), 10_000).task == "a"
    with pytest.raises(InvalidJob, match="deeper than 64"):
        read_job(nested(65), 10_000)


def test_ids_are_version_7_uuids():
    assert {uuid.UUID(new_id()).version for _ in range(50)} == {7}


def test_backoff():
    plain = Retry(jitter=False, max_delay=5)
    assert [backoff(plain, n) for n in (1, 2, 3, 4, 10**6)] == [1, 2, 4, 5, 5]
    for attempt, low, high in [(3, 4, 5), (10**6, 2880, 3600)]:
        waits = {backoff(Retry(), attempt) for _ in range(50)}
        assert len(waits) > 1
        assert low <= min(waits) <= max(waits) <= high


@given(st.floats(0, LONGEST_IN_LADDER))
def test_the_ladder_is_never_early_and_at_most_a_step_late(seconds):
    exchange, headers = ladder.entry(Names("n"), seconds)
    levels = [int(name.rpartition("-")[2]) for name in headers]
    assert -1e-6 <= sum(0.1 * 2**level for level in levels) - seconds <= 0.1 + 1e-6
    assert exchange == (f"n.retry.{max(levels)}" if levels else "n.route")
    _, in_high_lane = ladder.entry(Names("n"), seconds, is_high=True)
    assert not in_high_lane.keys() & headers.keys()
    assert ladder.intended_wait(in_high_lane) == ladder.intended_wait(headers) >= seconds - 1e-6


@pytest.mark.parametrize(
    "fields",
    [
        {"max_retries": -1},
        {"delay": "soon"},
        {"max_delay": 1e10},
        {"retry_on": 1},
        {"give_up_on": "KeyError"},
    ],
)
def test_a_bad_retry_policy(fields):
    with pytest.raises(ConfigError, match=next(iter(fields))):
        Retry(**fields)


def test_a_retry_of_no_finite_length_is_refused():
    with pytest.raises(ValueError, match="at most"):
        RetryLater(float("inf"))


def test_errors_can_be_pickled():
    for error in (
        JobFailed("a", None),
        SubmitUnconfirmed("a", ["1"]),
        RetryLater(3, "a", spend_retry=False),
    ):
        copy = pickle.loads(pickle.dumps(error))
        assert (str(copy), vars(copy)) == ("a", vars(error))


def test_masking_leaves_ordinary_values():
    data = {"max_tokens": 5, "url": "https://example.org:8080/a@b", "access_token": {"a": 1}}
    assert mask(data) == data | {"access_token": "***"}


def test_a_dotenv_file_as_windows_saves_it(tmp_path):
    lines = ["broker_sched_namespace = shop ", 'BROKER_SCHED_URL="amqp://a/, amqp://b/"', "OTHER=1"]
    (tmp_path / ".env").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    settings = load_settings()
    assert (settings.namespace, settings.urls()) == (
        "shop",
        [f"amqp://guest:guest@{host}/%2F" for host in "ab"],
    )
    (tmp_path / ".env").write_text(lines[0], encoding="utf-16")
    with pytest.raises(ConfigError, match="not UTF-8"):
        load_settings()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"url": "http://u:hunter2@host"}, "BROKER_SCHED_URL: expected amqp://"),
        ({"submit_timeout": "soon"}, "BROKER_SCHED_SUBMIT_TIMEOUT.*not 'soon'"),
        ({"max_job_size": 10**9}, "BROKER_SCHED_MAX_JOB_SIZE"),
    ],
)
def test_a_bad_setting(settings, cause):
    with pytest.raises(ConfigError, match=cause) as error:
        load_settings(**settings)
    assert "hunter2" not in str(error.value)


def test_settings_as_people_type_them(monkeypatch):
    monkeypatch.setenv("BROKER_SCHED_RETENTION", " 2D")
    monkeypatch.setenv("BROKER_SCHED_SERVICE_HOST", "set by Kubernetes")
    assert load_settings().retention == 2 * 86_400
    monkeypatch.setenv("BROKER_SCHED_NAMESPCE", "shop")
    with pytest.raises(ConfigError, match="did you mean BROKER_SCHED_NAMESPACE"):
        load_settings()


def test_a_misspelt_field_gets_a_name_that_fits_its_place():
    with pytest.raises(InvalidJob, match="unknown field 'id'; did you mean 'ids'"):
        Reader(ChangeDead, "request", Job).read(b'{"id": "a"}', 100)
