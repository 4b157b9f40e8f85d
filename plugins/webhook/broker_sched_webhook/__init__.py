"""Posts signed alerts on dead letters and failed runs."""

from broker_sched_webhook.plugin import Webhook

__all__ = ["Webhook"]
