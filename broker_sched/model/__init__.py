"""Jobs, their states and transitions, retries, limits, schedules and workflows. No I/O."""
