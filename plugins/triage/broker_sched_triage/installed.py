"""What the entry point loads: the plugin with the environment's settings."""

from broker_sched_triage.plugin import Triage

plugin = Triage()
