"""Sends the leader's calls to its followers: plain data by pipe, and tensors by broadcast between devices."""

import io
import pickle
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from mercury_engines.backends.parallel.group import Group


def send_call(
    pipes: Iterable[Connection], group: Group, name: str, arguments: tuple[Any, ...]
) -> None:
    tensors: list[Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return None
            tensors.append(value)
            return tuple(value.shape), value.dtype

    message = io.BytesIO()
    Pickler(message).dump((name, arguments))
    for pipe in pipes:
        pipe.send_bytes(message.getbuffer())
    for tensor in tensors:
        group.broadcast(tensor.to(group.device, non_blocking=True).contiguous())


def receive_call(pipe: Connection, group: Group) -> tuple[str, tuple[Any, ...]]:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, description: Any) -> Tensor:
            shape, dtype = description
            return group.broadcast(torch.empty(shape, dtype=dtype, device=group.device))

    name, arguments = Unpickler(io.BytesIO(pipe.recv_bytes())).load()
    return name, arguments
