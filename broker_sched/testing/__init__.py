"""A kit for testing tasks, the code that submits them, and executors."""
