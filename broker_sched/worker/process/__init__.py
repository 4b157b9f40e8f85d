"""The worker as an operating system process: its program, supervisor and probes."""
