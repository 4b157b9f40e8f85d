"""A consuming process: intake, the life of one job, settling and shutdown."""
