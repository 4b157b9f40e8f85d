import time

from broker_sched.protocol.notices import JOB, KEPT_SECONDS, Notice
from broker_sched.worker.notices import NoticeFollower
from tests.support.deliveries import delivery_of


def test_a_cancel_is_forgotten_after_an_hour_unless_a_server_repeats_it():
    follower = NoticeFollower("stream", publisher=None, on_change=list)
    for name in ("repeated", "old"):
        follower._apply(Notice(JOB, name), time.time() - KEPT_SECONDS - 1)
    follower._apply(Notice(JOB, "repeated"), time.time())
    follower._apply(Notice(JOB, "from a server of 0.1"), None)
    follower.forget_old()
    names = ("old", "repeated", "from a server of 0.1")
    kept = [name for name in names if follower.has_cancelled(delivery_of(None, {"id": name}))]
    assert kept == ["repeated", "from a server of 0.1"]
