"""Gives each submitted job a priority: from a language model, or else by rules."""

from broker_sched_triage.plugin import Triage

__all__ = ["Triage"]
