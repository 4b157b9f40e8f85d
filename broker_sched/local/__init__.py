"""A real RabbitMQ on this machine, and the commands that use it."""
