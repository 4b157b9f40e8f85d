"""Decisions about schedules and their ticks."""
