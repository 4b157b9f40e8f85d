"""Takes deliveries from the broker's queues."""
