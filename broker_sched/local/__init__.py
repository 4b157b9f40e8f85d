"""A real RabbitMQ on this machine, and throwaway namespaces in it."""
