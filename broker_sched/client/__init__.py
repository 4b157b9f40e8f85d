"""Submitting jobs and asking a server about them."""
