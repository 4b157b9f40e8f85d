"""What releases have promised: the public surface, and what each one stored and queued."""
