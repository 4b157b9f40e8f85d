"""How long a job holds its key."""

from enum import IntEnum

from broker_sched.model.job import Job


class Point(IntEnum):
    """A point in a job's life. A job holds its key until one of them. The values are stored."""

    SUBMIT = 0
    RELEASE = 1
    START = 2
    END = 3
    REMOVAL = 4


_BY_UNIQUE = {"unstarted": Point.START, "unfinished": Point.END}


def held_until(job: Job) -> Point:
    if job.debounce is not None:
        return Point.RELEASE
    return _BY_UNIQUE.get(job.unique or "", Point.REMOVAL)
