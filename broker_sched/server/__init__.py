"""The server: it records every job, and answers requests about them."""
