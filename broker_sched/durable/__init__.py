"""Runs durable functions, wherever their task runs: on a thread, on a loop or in a child."""
