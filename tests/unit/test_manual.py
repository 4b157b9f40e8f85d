"""Checks that the manual's links resolve, and that its pages agree with the code."""

import re

import pytest

from broker_sched.hooks.loading import HOOKS
from broker_sched.model.job import Job
from broker_sched.model.states import Reason
from broker_sched.protocol.requests import OPERATIONS
from broker_sched.settings import Settings
from tests.support import schemas
from tests.support.lab import ROOT
from tests.support.pages import blocks

README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [README, *MANUAL, *sorted(ROOT.glob("plugins/*/README.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def relative_links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [target for target in targets if "://" not in target]


def anchors(page):
    """The anchor that GitHub gives each heading."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


def test_a_link_to_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `job`, retried\n```sh\n# comment\n```\n"
        "[a](#a-job-retried) [b](page.md#comment) [c](gone.md) [d](https://example.org)"
    )
    broken = [link for link in relative_links(page) if not resolves(page, link)]
    assert broken == ["page.md#comment", "gone.md"]


def test_the_readme_links_to_every_page():
    linked = {ROOT / link for link in relative_links(README)}
    assert [page.name for page in MANUAL if page not in linked] == []


def test_the_page_on_django_quotes_the_example_project():
    apps, tasks, _, checkout, *_ = blocks("docs/django.md")
    quoted = {"settings.py": apps, "store/tasks.py": tasks, "store/checkout.py": checkout}
    for file, text in quoted.items():
        assert text in (ROOT / "workers/django_site" / file).read_text()


def test_the_published_schemas_are_current():
    for name, schema in schemas.generated().items():
        assert schemas.published(name) == schema, "run python -m tests.support.schemas"


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("settings", [name.upper() for name in Settings.model_fields]),
        ("failures", list(Reason)),
        ("plugins", HOOKS),
        ("wire-protocol", [*OPERATIONS, *Job.__struct_fields__]),
    ],
)
def test_the_manual_names_all_of_the_contract(page, names):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in names if f"`{name}`" not in text] == []
