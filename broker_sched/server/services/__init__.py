"""The server's background loops, each named for its one duty."""
