"""The process that runs jobs. `lifecycle.py` is the life of a job, `worker.py` that of a worker."""
