from broker_sched.protocol.requests import OPERATIONS
from broker_sched.web.routes import ROUTES


def test_every_operation_has_one_route():
    assert sorted(route.op for route in ROUTES) == sorted(OPERATIONS)
