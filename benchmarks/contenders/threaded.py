"""The fastest confirmed bulk submit for a library that waits for each confirm."""

from concurrent.futures import ThreadPoolExecutor

THREADS = 8


def in_threads(submit):
    def submit_many(task, count):
        def share(index):
            for _ in range(index, count, THREADS):
                submit(task)

        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(share, range(THREADS)))

    return submit_many
