"""Relays of a user's outbox table, and their broker, are killed under load."""

import collections
import json
import signal
import threading

import psycopg

from tests.support.lab import Lab, until


def test_no_committed_job_is_lost_and_no_other_is_run(private_broker, postgres, tmp_path):
    shop, committed, enough = postgres.new_database(), [], threading.Event()

    def place_orders():
        with psycopg.connect(shop) as connection:
            for number in range(10**6):
                job = json.dumps({"task": "sleep", "args": [number]})
                connection.execute("INSERT INTO broker_sched_outbox (job) VALUES (%s)", [job])
                if number % 5:
                    connection.commit()
                    committed.append(number)
                else:
                    connection.rollback()
                if enough.wait(0.005):
                    return

    def after_more_orders():
        goal = len(committed) + 50
        until(lambda: len(committed) > goal)

    with private_broker() as broker, Lab(broker.url, tmp_path, removes_namespace=False) as lab:
        lab.settings["queue_type"] = "quorum"  # A classic queue confirms before it is on the disk.
        assert lab.cli("outbox", "create", shop).returncode == 0
        lab.fleet()
        relays = [lab.start("outbox", "relay", shop).says("is ready") for _ in range(2)]
        orders = threading.Thread(target=place_orders)
        orders.start()
        try:
            for _ in range(2):
                after_more_orders()
                relays.pop(0).stop(signal.SIGKILL)
                relays.append(lab.start("outbox", "relay", shop).says("is ready"))
            until(lab.started)
            before_the_crash = collections.Counter(lab.started())
            broker.kill()
            after_more_orders()
            broker.start()
            after_more_orders()
        finally:
            enough.set()
            orders.join()
        until(lambda: set(lab.started()) >= set(committed), 120)
        assert set(lab.started()) == set(committed)
        assert set(before_the_crash.values()) == {1}
        assert [relay.stop() for relay in relays] == [0, 0]
        assert json.loads(lab.cli("outbox", "status", shop, "--json").stdout)["waiting"] == 0
