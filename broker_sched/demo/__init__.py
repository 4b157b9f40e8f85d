"""What `broker-sched demo` runs: a short tour, or a pretend shop behind the dashboard."""
