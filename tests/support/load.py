"""Load that runs while a test disturbs a cluster."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def unchanged_answers(ask, expected):
    """Each client repeats `ask(number)` during the block. Every answer must equal `expected[number]`."""
    stop = threading.Event()

    def client(number):
        count = 0
        while not (count and stop.is_set()):
            assert ask(number) == expected[number]
            count += 1
        return count

    with ThreadPoolExecutor(len(expected)) as pool:
        clients = [pool.submit(client, number) for number in range(len(expected))]
        try:
            yield
        finally:
            stop.set()
    print(sum(each.result() for each in clients), "streams, none failed or changed")
