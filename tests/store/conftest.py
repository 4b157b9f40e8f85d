import pytest

from tests.support.store import START, Store


@pytest.fixture
def engine(database_url):
    """A store with a fixed clock, inside one transaction that is rolled back."""
    with Store(database_url) as store, store.scratch():
        store.now = START
        yield store
