"""Submits to the project's real namespace, from a test."""

import pytest
from shop import tasks

from broker_sched import JobFailed


@pytest.mark.django_db
def test_a_real_worker_refuses_the_job():
    for job in (tasks.write.submit("test"), tasks.write.options(delay=0.01).submit("test")):
        with pytest.raises(JobFailed, match="a test submitted this job"):
            job.result(60)
