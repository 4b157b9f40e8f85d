"""The executors that run Python functions: on a thread, on an event loop or in a child process."""
