"""What RabbitMQ 3.13 does differently. `make test RABBITMQ=3.13` runs every test on it."""

from tests.integration import test_retries
from tests.support.lab import Lab


def test_thirty_retries_are_not_taken_for_a_dead_letter_cycle(private_broker, tmp_path):
    with private_broker(version="3.13") as broker, Lab(broker.url, tmp_path) as lab:
        test_retries.test_thirty_retries_do_not_grow_the_headers(lab)
