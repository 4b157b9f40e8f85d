"""An argument arrives as it was sent, or the submit says what would be lost."""

import dataclasses
import enum
import hashlib
import math
import uuid
import warnings
from collections.abc import Iterable
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, TypeVar
from zoneinfo import ZoneInfo

import pytest
from django.utils.functional import lazystr
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    BeforeValidator,
    Field,
    SecretStr,
)
from typing_extensions import TypedDict

from broker_sched import App, InvalidJob, Limit, LossyValueWarning, Workflow
from broker_sched.testing import Capture, run_job

NO_HINT = object()


def send(hint, value, **default):
    """What arrives, and the warnings of the submit."""
    arrived = []

    def take(value):
        arrived.append(value)

    take.__annotations__ = {} if hint is NO_HINT else {"value": hint}
    take.__defaults__ = tuple(default.values())
    app = App()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        job = app.task(name="take")(take).prepare(value)
    assert all((w.category, w.filename) == (LossyValueWarning, __file__) for w in caught), caught
    run_job(app, job)
    return arrived[0], [str(warning.message) for warning in caught]


class Change(BaseModel):
    name: str | None = None
    email: str | None = None
    tags: list[str] = Field(default_factory=list)


class Batch(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    changes: dict[str, list[Change]] = {}


class Renaming(Change):
    reason: str


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Plain(BaseModel):
    name: str


class Detailed(BaseModel):
    name: str
    size: int = 1


class Box(BaseModel, Generic[TypeVar("T")]):
    item: Any


class Attachment(BaseModel):
    content: Base64Bytes


class Tagged(BaseModel):
    tags: Annotated[list[str], BeforeValidator(lambda text: text.split(","))]


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: int
    data: bytes = b""


class Row(TypedDict):
    id: int


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


class Login(BaseModel):
    password: Annotated[str, AfterValidator(digest)]


@dataclasses.dataclass
class Upload:
    attachment: Attachment | None
    body: bytes


def test_the_same_fields_of_a_model_are_set():
    arrived, said = send(Change, Change(name="x", tags=[]))
    assert (arrived.model_dump(exclude_unset=True), said) == ({"name": "x", "tags": []}, [])
    assert send(Change, Change(email=None))[0].model_fields_set == {"email"}


def test_a_mutated_or_generated_default_arrives_too():
    change, batch = Change(), Batch()
    change.tags.append("a")
    batch.changes["one"] = [change, Change(name="x")]
    arrived, said = send(Batch, batch)
    assert (arrived.model_dump(), said) == (batch.model_dump(), [])
    assert [each.model_fields_set for each in arrived.changes["one"]] == [{"tags"}, {"name"}]


class ById(BaseModel):
    id: int = 0
    is_urgent: bool = False
    serial: uuid.UUID = Field(default_factory=uuid.uuid4)

    def __eq__(self, other):
        return self.id == other.id


class Preferences(BaseModel):
    channels: list[str] = ["mail", "sms"]
    rights: dict[str, bool] = {"read": True, "admin": True}
    first: ById = ById()
    others: list[ById] = [ById()]
    made: ById = Field(default_factory=ById)
    needs_arguments: Renaming = Field(default_factory=Renaming)


def test_a_default_arrives_as_it_is_now_whatever_was_done_to_it():
    sent = Preferences(needs_arguments=Renaming(reason="moved"))
    sent.channels.remove("sms")
    del sent.rights["admin"]
    sent.first.is_urgent = sent.others[0].is_urgent = True
    arrived, warned = send(Preferences, sent)
    assert (arrived.model_dump(), warned) == (sent.model_dump(), [])


class Node(BaseModel):
    children: list["Node"] = []
    parent: "Node | None" = Field(None, exclude=True)


def test_a_model_may_refer_back_in_a_field_that_does_not_travel():
    root = Node()
    root.children.append(Node(parent=root))
    arrived, (warning,) = send(Node, root)
    assert (arrived, "at children.*.parent," in warning) == (Node(children=[Node()]), True)


class Mail(BaseModel):
    id: uuid.UUID | None = None
    to: Annotated[list[str], BeforeValidator(lambda text: text.split(","))] = []
    bcc: Annotated[list[str], AfterValidator(lambda given: [*given, "audit"])] = []


@pytest.mark.parametrize("given", [{"to": "a,b"}, {"bcc": ["a"], "id": uuid.UUID(int=1)}])
def test_a_plain_dict_is_validated_once(given):
    assert send(Mail, given) == (Mail(**given), [])


def test_a_validator_that_adds_an_item_again_is_warned_of():
    assert "at bcc, arrives changed" in send(Mail, Mail(bcc=["a"]))[1][0]


def test_an_enum_whose_value_json_changes_is_warned_of():
    size = enum.Enum("Size", {"SMALL": (64, 64)})

    def take(value: size): ...

    with pytest.warns(LossyValueWarning, match="the job will fail"):
        App().task(name="take")(take).prepare(size.SMALL)


def test_a_union_keeps_its_member_at_the_cost_of_an_unset_field():
    assert send(Cat | Dog, Dog()) == (Dog(), [])
    arrived, (said,) = send(Plain | Detailed, Detailed(name="a"))
    assert (type(arrived), "has unset fields, which arrive as set" in said) == (Detailed, True)


class Loud(Change):
    name: str | None = "LOUD"


def test_a_value_that_loses_something_else_keeps_its_defaults():
    arrived, (said,) = send(dict, {"change": Change(name="x")})
    assert arrived == {"change": {"name": "x", "email": None, "tags": []}}
    assert "is of type Change, but arrives as dict" in said
    assert send(Change, Loud())[0].name == "LOUD"


def test_equal_models_are_equal_to_a_limit_and_to_the_test_kit():
    app = App()

    @app.task(limits=[Limit("each", concurrency=1, per="change")])
    def apply(change: Change, other: Change): ...

    sparse, full = Change(name="x"), Change(name="x", email=None)
    first, second = (apply._definition.permits_for(apply.prepare(c, c)) for c in (sparse, full))
    assert first == second
    with Capture() as capture:
        apply.submit(sparse, sparse)
        app._client().close()
    capture.assert_submitted(apply, {"change": full, "other": full})
    capture.assert_not_submitted(apply, {"other": Change(name="y")})


def test_a_step_leaves_unset_fields_out_and_a_result_does_not():
    app = App()

    @app.task
    def apply(change: Change) -> Change:
        return change

    flow = Workflow("w")
    flow.step("a", apply, Change(name="x"))
    assert flow.to_dict()["steps"]["a"]["args"] == [{"$literal": {"name": "x"}}]
    assert len(run_job(app, apply.prepare(Change())).model_fields_set) == 3


def test_a_validator_runs_once_on_plain_data():
    once = digest("secret")
    assert send(Annotated[str, AfterValidator(digest)], "secret") == (once, [])
    arrived, said = send(Login, {"password": "secret"})
    assert (arrived.password, said) == (once, [])


def test_a_validator_gets_no_context():
    assert send(Annotated[Any, AfterValidator(lambda _, info: info.context)], 1) == (None, [])


@pytest.mark.parametrize(
    ("hint", "value", "warning"),
    [
        (Login, Login(password="secret"), "at password, arrives changed"),
        (Change, Renaming(reason="secret"), "is a Renaming, but arrives as its base Change"),
        (list[Change], [Renaming(reason="secret")], "at *, is a Renaming"),
        (dict, {"secret": math.nan}, "is of type float, but arrives as str"),
        (dict, {"a": [b"secret"]}, "at *.*, is of type bytes, but arrives as str"),
        (NO_HINT, date(2027, 1, 1), "is of type date, but arrives as str"),
        (NO_HINT, Change(), "is of type Change, but arrives as dict"),
        (Any, {1: "secret"}, "has keys of type int"),
        (Any, {"secret"}, "is of type set, but arrives as list"),
        (str | bytes, b"secret", "is of type bytes, but arrives as str"),
        (bytes | str, "abcd", "is of type str, but arrives as bytes"),
        (list[date | str], ["2027-01-01"], "at *, is of type str, but arrives as date"),
        (Change, {"nmae": "secret"}, "at nmae, is left out"),
        (list[Row], [{"id": 1, "more": "secret"}], "at *.more, is left out"),
    ],
)
def test_a_loss_is_named_and_no_value_is_quoted(hint, value, warning):
    (said,) = send(hint, value)[1]
    assert said.startswith("argument 'value' of task 'take'")
    assert (warning in said, "secret" in said) == (True, False), said


@pytest.mark.parametrize(
    ("hint", "value", "wanted"),
    [
        (bytes, "abcd", b"abcd"),
        (list[bytes], ["abcd", b"\xff"], [b"abcd", b"\xff"]),
        (Point, {"x": 1, "data": "abcd"}, Point(1, b"abcd")),
        (str, lazystr("Hello"), "Hello"),
        (dict[str, list[str]], {"a": [lazystr("Hello")]}, {"a": ["Hello"]}),
        (NO_HINT, {"a": lazystr("Hello")}, {"a": "Hello"}),
        (NO_HINT, (1, (2,)), [1, [2]]),
        (Box, Box[int](item=1), Box(item=1)),
        (Attachment, Attachment(content=b"aGk="), Attachment(content=b"aGk=")),
        (Upload, Upload(None, b"abcd"), Upload(None, b"abcd")),
        (tuple[Attachment | None, float], (None, math.inf), (None, math.inf)),
        (Iterable[date], [date.min], [date.min]),
        (float, 1, 1.0),
        (float, math.inf, math.inf),
        (SecretStr, SecretStr("a"), SecretStr("a")),
    ],
)
def test_what_arrives_with_no_warning(hint, value, wanted):
    assert send(hint, value) == (wanted, [])


def test_a_validator_that_cannot_read_its_own_output_is_warned_of():
    @App().task
    def label(tagged: Tagged): ...

    with pytest.warns(LossyValueWarning, match="makes a validator raise AttributeError"):
        label.prepare(Tagged(tags="a,b"))


def test_a_time_in_a_repeated_hour_keeps_its_instant():
    moment = datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    arrived, said = send(datetime, moment)
    assert (arrived.timestamp(), said) == (moment.timestamp(), [])


def test_none_fits_where_it_is_the_default():
    assert send(str, None, default=None) == send(Change, None, default=None) == (None, [])
    with pytest.raises(InvalidJob, match="got NoneType"):
        send(str, None, default="")


TEXT = st.text(st.characters(codec="utf-8"), max_size=5)
CHANGES = st.fixed_dictionaries({}, optional={"name": st.none() | TEXT, "tags": st.lists(TEXT)})
LEAVES = [
    (int, st.integers()),
    (float, st.floats()),
    (bool, st.booleans()),
    (str, TEXT),
    (bytes, st.binary(max_size=5)),
    (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    (date, st.dates()),
    (datetime, st.datetimes()),
    (timedelta, st.timedeltas(timedelta(days=-999), timedelta(days=999))),
    (uuid.UUID, st.uuids()),
    (Colour, st.just(Colour.RED)),
    (Point, st.builds(Point, st.integers(), st.binary(max_size=3))),
    (Change, CHANGES.map(Change.model_validate)),
]


def containers(inner):
    """Hints with the values that fit them, from those of their parts."""
    return st.one_of(
        inner.map(lambda one: (list[one[0]], st.lists(one[1], max_size=3))),
        inner.map(lambda one: (dict[str, one[0]], st.dictionaries(TEXT, one[1], max_size=3))),
        inner.map(lambda one: (dict[int, one[0]], st.dictionaries(st.integers(), one[1]))),
        inner.map(lambda one: (one[0] | None, st.none() | one[1])),
        st.tuples(inner, inner).map(
            lambda two: (tuple[two[0][0], two[1][0]], st.tuples(two[0][1], two[1][1]))
        ),
    )


def vague(inner):
    """Hints that leave a value's type open."""
    return st.one_of(
        inner.map(lambda one: (Any, one[1])),
        st.tuples(inner, inner).map(lambda two: (two[0][0] | two[1][0], two[0][1] | two[1][1])),
    )


def exact(value):
    """A form in which values are equal only if their types are too. A tuple counts as a list."""
    if isinstance(value, BaseModel):
        return type(value), value.model_dump(), value.model_fields_set
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [exact(item) for item in value]
    if isinstance(value, int | float | Decimal):
        return "NaN" if value != value else value, isinstance(value, float) and value != value
    return type(value), value


@settings(max_examples=300)
@given(st.recursive(st.sampled_from(LEAVES), containers, max_leaves=4), st.data())
def test_a_value_with_an_exact_hint_arrives_as_it_was_sent(kind, data):
    value = data.draw(kind[1])
    arrived, said = send(kind[0], value)
    assert (exact(arrived), said) == (exact(value), [])


@settings(max_examples=400)
@given(
    st.recursive(st.sampled_from(LEAVES), lambda k: containers(k) | vague(k), max_leaves=4),
    st.data(),
)
def test_any_value_arrives_as_it_was_sent_or_else_the_submit_warns(kind, data):
    value = data.draw(kind[1])
    arrived, said = send(kind[0], value)
    assert bool(said) == (exact(arrived) != exact(value)), (arrived, said)
