"""The back end of a tensor-parallel replica."""

import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from mercury_engines.backends.base import Activations, Backend, Span
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.kv_cache import KVCache
from mercury_engines.backends.parallel.messages import send_call
from mercury_engines.backends.parallel.rank import Rank
from mercury_engines.errors import MercuryError
from mercury_engines.machine import usable_cores
from mercury_engines.models.denoiser import Block, Slot
from mercury_engines.models.model import Model
from mercury_engines.options import EngineOptions

_FOLLOWER = "mercury_engines.backends.parallel.follower"
_ENDED_EARLY = "a tensor-parallel worker ended while it was starting"
_BROKEN = "a tensor-parallel worker has stopped, so the whole replica must restart"


class ShardedBackend(Backend):
    """Runs rank 0 in this process, starts a follower process for each other rank, and relays every call."""

    def __init__(
        self, rank_type: type[Rank], model: Model, choice: BackendChoice, options: EngineOptions
    ) -> None:
        size = options.tensor_parallel_size
        self._pipes: list[Connection] = []
        self._followers: list[subprocess.Popen[bytes]] = []
        folder = tempfile.mkdtemp(prefix="mercury-ranks-")
        ranks: list[Rank] = []
        self._stop = weakref.finalize(self, _stop, self._followers, self._pipes, ranks, folder)
        try:
            threads = max(1, (options.threads or usable_cores()) // size)
            for index in range(1, size):
                self._start_follower().send(
                    (rank_type, model.source, choice, options, index, threads)
                )
            self._rank = rank = rank_type(model, choice, options, 0)
            ranks.append(rank)
            num_pages = min(rank.affordable_pages, *self._receive_all())
            self._send_all(num_pages)
            rank.load(num_pages)
            self._receive_all()
            self._send_all(f"{folder}/rendezvous")
            rank.join(f"{folder}/rendezvous")
        except BaseException as error:
            self.close()
            if isinstance(error, BrokenPipeError):
                raise MercuryError(_ENDED_EARLY) from error
            raise
        self.kv_cache = _MirroredKVCache(rank.backend.kv_cache, weakref.proxy(self))

    @property
    def is_alive(self) -> bool:
        return self._stop.alive and all(follower.poll() is None for follower in self._followers)

    @property
    def graph_failures(self) -> int:
        return self._rank.backend.graph_failures

    def close(self) -> None:
        self._stop()

    def forward(self, spans: Sequence[Span]) -> Activations:
        return Activations(*self.call("forward", spans))

    def head(self, hidden: Tensor) -> Tensor:
        return torch.as_tensor(self.call("head", hidden))

    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        return torch.as_tensor(self.call("expected_embedding", probabilities))

    def denoise(self, spans: Sequence[Span], block: Block[Tensor]) -> Tensor:
        return torch.as_tensor(self.call("denoise", spans, block))

    def read_out(self, slot: Slot[Tensor]) -> tuple[Tensor, Tensor]:
        logits, correction = self.call("read_out", slot)
        return logits, correction

    @torch.inference_mode()
    def call(self, name: str, *arguments: Any) -> Any:
        """Runs a method of `Rank` on every rank. A failure leaves them out of step, so it ends them all."""
        if not self.is_alive:
            self.close()
            raise MercuryError(_BROKEN)
        try:
            send_call(self._pipes, self._rank.group, name, arguments)
            return getattr(self._rank, name)(*arguments)
        except BaseException as error:
            self.close()
            if isinstance(error, Exception):
                raise MercuryError(f"{_BROKEN} ({error})") from error
            raise

    def _start_follower(self) -> Connection:
        ours, theirs = Pipe()
        with theirs:
            follower = subprocess.Popen(
                [sys.executable, "-m", _FOLLOWER, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
            self._followers.append(follower)
        self._pipes.append(ours)
        return ours

    def _send_all(self, value: object) -> None:
        for pipe in self._pipes:
            pipe.send(value)

    def _receive_all(self) -> list[Any]:
        try:
            replies = [pipe.recv() for pipe in self._pipes]
        except (EOFError, OSError) as error:
            raise MercuryError(_ENDED_EARLY) from error
        for reply in replies:
            if isinstance(reply, MercuryError):
                raise reply
        return replies


class _MirroredKVCache(KVCache):
    """The leader's KV cache. It relays writes, and each rank stores its own heads from the last pass."""

    def __init__(self, own: KVCache, backend: ShardedBackend) -> None:
        vars(self).update(vars(own))
        self._backend = backend

    def commit(self, kv: Tensor, slots: Sequence[int], rows: Sequence[int] | None = None) -> None:
        self._backend.call("commit", slots, rows)

    def clear(self, pages: Sequence[int]) -> None:
        self._backend.call("clear", pages)


def _stop(
    followers: "list[subprocess.Popen[bytes]]",
    pipes: list[Connection],
    ranks: list[Rank],
    folder: str,
) -> None:
    for follower in followers:
        follower.kill()
        follower.communicate()
    for pipe in pipes:
        pipe.close()
    while ranks:
        ranks.pop().close()
    shutil.rmtree(folder, ignore_errors=True)
