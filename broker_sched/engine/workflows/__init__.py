"""Decisions about runs and their steps."""
