"""What the faults did, as far as the checker must know it."""

from dataclasses import dataclass, field


@dataclass
class Purge:
    at: float
    certain: set
    """The ids of the jobs that entered the queue before the purge, while nobody consumed."""
    possible: set
    """Those, and the ids of the jobs that entered it just before the pause or during the purge."""


@dataclass
class Restore:
    backup: dict
    """The jobs that the store had right after the restore, by id."""
    discarded: dict
    """The jobs that it had right before, if they differ from the backup."""
    forgotten_runs: dict
    """The states of the runs that the backup lacks, by id."""
    changed_journals: set = field(default_factory=set)
    """The jobs whose journals differ. A stretch claims one even before its job has a row."""

    def undone(self):
        """The ids of the jobs of which it may have taken anything."""
        unfinished = (key for key, row in self.backup.items() if not row.finished_at)
        return {*self.discarded, *unfinished, *self.changed_journals}


@dataclass
class History:
    windows: list = field(default_factory=list)
    """For each fault, the times of its start and of the recovery."""
    purges: list = field(default_factory=list)
    restores: list = field(default_factory=list)
    jumps: list = field(default_factory=list)
    """For each jump of a clock, the times of its start and of the first tick after it."""
    breaches: list = field(default_factory=list)
    """What an injector saw go wrong, each with an example."""
