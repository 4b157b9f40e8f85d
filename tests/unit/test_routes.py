from broker_sched.protocol.requests import OPERATIONS
from broker_sched.web.routes import ROUTES


def test_every_operation_has_one_route():
    for_users = [op for op, spec in OPERATIONS.items() if not spec.is_for_workers]
    assert sorted(route.op for route in ROUTES) == sorted(for_users)
