"""Jobs, states, retry policy and events: data and rules, with no I/O."""
