"""What crosses the broker beside a job: headers, events, requests, notices and heartbeats."""
