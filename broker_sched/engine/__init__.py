"""The server's decisions. Each runs in one transaction, and none contains SQL."""
