"""The process of a rank above 0. It repeats each of the leader's calls, and exits when the leader does."""

import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from mercury_engines.backends.parallel.messages import receive_call
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model


def follow(pipe: Connection) -> None:
    rank_type, source, choice, options, index, threads = pipe.recv()
    torch.set_num_threads(threads)
    if choice.gpus:
        torch.cuda.set_device(choice.gpus[index].device)
    try:
        rank = rank_type(Model(source), choice, options, index)
        pipe.send(rank.affordable_pages)
        rank.load(pipe.recv())
        pipe.send(None)
    except MercuryError as error:
        pipe.send(MercuryError(str(error)))
        return
    rank.join(pipe.recv())
    with torch.inference_mode():
        while True:
            name, arguments = receive_call(pipe, rank.group)
            getattr(rank, name)(*arguments)


def _end_with_leader() -> None:
    """Exits when standard input closes, as it does however the leader ends, even during a collective."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    # A signal to the whole process group is for the leader, which drains its requests first.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_leader, daemon=True).start()
    with suppress(EOFError):
        follow(Connection(int(sys.argv[1])))
