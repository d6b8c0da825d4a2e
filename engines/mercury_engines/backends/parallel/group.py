"""The collectives among a replica's ranks: NCCL between GPUs, and gloo between CPU processes."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

# A rank may be compiling kernels. A dead one is noticed by its pipe.
_TIMEOUT = timedelta(minutes=10)


class Group:
    """Not torch's default group, so that a process may hold several, or one of its own."""

    def __init__(self, rendezvous: str, rank: int, size: int, device: torch.device) -> None:
        self.device = device
        distributed: Any = torch.distributed  # What it offers depends on how torch was built.
        store = distributed.FileStore(rendezvous, size)
        if device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # The ranks share a machine.
            self._group = distributed.ProcessGroupNCCL(store, rank, size, _TIMEOUT)
        else:
            gloo = distributed.ProcessGroupGloo
            options = gloo._Options()  # The only way to keep it on loopback.
            options._devices = [gloo.create_device(hostname="127.0.0.1")]
            options._timeout = _TIMEOUT
            self._group = gloo(store, rank, size, options)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        self._group.allreduce([tensor]).wait()
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """In place, from rank 0."""
        self._group.broadcast([tensor]).wait()
        return tensor
