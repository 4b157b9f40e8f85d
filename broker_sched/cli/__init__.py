"""The `broker-sched` command: one file for each command group."""
