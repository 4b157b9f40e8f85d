"""Seeded histories of the engine on a real store, with the messages in memory.

The workers' decisions and the tracker's parsing are the real ones too. What the simulation decides
is the order: any message may come late or twice, and any transaction may be cut by a crash.
"""
