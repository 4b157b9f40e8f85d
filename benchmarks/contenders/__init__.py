"""One module for each contender, with the same tasks and the same three functions.

`worker(task)` gives the command that suits that task best. `submit(task, *args)` returns after the
broker's confirm, and `submit_many(task, count)` after all of theirs.
"""
