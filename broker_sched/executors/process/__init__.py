"""The executor that runs each job in a child process."""
