import pytest

from tests.simulation.history import play
from tests.simulation.servers import Servers


@pytest.mark.parametrize("first", range(100, 200, 5))
def test_many_histories(database_url, first):
    with Servers(database_url) as servers:
        play(servers, range(first, first + 5))
