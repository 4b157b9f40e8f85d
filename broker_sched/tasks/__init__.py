"""Tasks as a worker sees them: their definitions, and the running of one attempt."""
