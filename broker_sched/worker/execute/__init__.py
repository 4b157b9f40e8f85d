"""Runs the jobs that a worker holds."""
