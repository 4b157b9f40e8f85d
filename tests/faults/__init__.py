"""The fault suite: it injects faults into real processes under load, and checks what ran.

The tasks write each execution to a ledger, a file that the scheduler knows nothing of.
"""
