"""The fault suite: real processes under a mixed load, harmed on purpose, against a ledger."""
