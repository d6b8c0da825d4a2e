"""The collectives among a replica's ranks: NCCL between GPUs, and gloo between CPU processes."""

import ctypes
import os
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

# This is long because a rank may be compiling kernels. A dead rank is noticed sooner, through its pipe.
_TIMEOUT = timedelta(minutes=10)
_ABORT_SECONDS = 10.0
_CAPSULE = b"ncclComm_t"


class Group:
    """A process group separate from torch's default one, which stays free for other uses in the process."""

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

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums a tensor of any shape over all ranks, in place."""
        self._group.allreduce([tensor]).wait()
        return tensor

    def communicator(self) -> object:
        """Returns the NCCL communicator in a capsule, which is how TensorRT takes it."""
        # torch makes it at the first collective.
        self.all_reduce(torch.zeros(1, device=self.device))
        signature = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        )
        return signature(("PyCapsule_New", ctypes.pythonapi))(
            self._group._comm_ptr(), _CAPSULE, None
        )

    def abort(self) -> None:
        """Gives up on the other ranks. NCCL may block even so, and then the process must still end."""
        thread = threading.Thread(target=self._group.abort, daemon=True)
        thread.start()
        thread.join(_ABORT_SECONDS)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrites a tensor of any shape with rank 0's."""
        self._group.broadcast([tensor]).wait()
        return tensor
