"""The server over HTTP: probes, metrics, the API and the dashboard."""
