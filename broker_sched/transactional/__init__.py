"""Submitting inside the user's transaction: a table in their database, and its relay."""
