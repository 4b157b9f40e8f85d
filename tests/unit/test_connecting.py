"""What a client says when it cannot even reach a broker."""

import pytest

from broker_sched import BrokerUnavailable, Client, ConfigError
from tests.support.clients import either_client
from tests.support.proxy import refusing_url


@either_client
def test_no_broker(workspace, make):
    with refusing_url() as url:
        client = make(workspace, url=url, submit_timeout=0.3, request_timeout=0.3)
        with pytest.raises(BrokerUnavailable, match="cannot reach the broker") as error:
            client.submit("noop")
        assert "hunter2" not in str(error.value)
        with pytest.raises(BrokerUnavailable):
            client.job("a").status()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("amqps://localhost:1/?cacertfile=absent.pem", "cacertfile cannot be read"),
        (f"amqps://localhost:1/?certfile={__file__}", "certfile or keyfile cannot be read"),
        ("amqp://localhost:1/?cacertfile=ca.pem", "must begin with amqps"),
        ("amqps://localhost:1/?auth_mechanism=external", "need a certfile"),
    ],
)
def test_a_mistake_in_the_tls_options_is_named(url, cause):
    with Client(url) as client, pytest.raises(ConfigError, match=cause):
        client.submit("noop")
