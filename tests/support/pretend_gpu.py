"""A GPU for machines that have none: CPU memory, with streams and CUDA graphs that keep CUDA's rules.

A graph records the operations, kernels and enqueues of its capture, and replays just those on the
same memory. So a value that Python baked in, or a buffer that moved, gives a wrong answer here too.
"""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from itertools import count
from types import ModuleType

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from mercury_engines import devices
from mercury_engines.backends.cuda.graph_runner import GraphRunner

aten = torch.ops.aten
# These read a value on the host, or take one from it.
UNCAPTURABLE = {aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.lift_fresh}


@dataclass
class Machine:
    """Change it before loading a model. It counts what happened."""

    gpus: int = 1
    capability: int = 89
    free_bytes: int = 8 * 10**9
    capture_fails: bool = False
    has_faulted: bool = False
    captures: int = 0
    replays: int = 0
    stream: "Stream | None" = None
    recording: "Graph | None" = None
    open_pools: set = field(default_factory=set)
    """The pools that the allocator still diverts memory to, as it does after a failed capture."""


machine = Machine()


class Stream:
    handles = count()

    def __init__(self, device=None):
        self.cuda_stream = next(self.handles)
        self.awaited = None

    def wait_stream(self, other):
        self.awaited = other

    def synchronize(self):
        assert machine.recording is None, "a stream cannot be synchronised during capture"
        if machine.has_faulted:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")


DEFAULT_STREAM = Stream()


@contextmanager
def on_stream(stream):
    assert stream.awaited is (machine.stream or DEFAULT_STREAM), "its inputs may not be written yet"
    before, machine.stream = machine.stream, stream
    try:
        yield
    finally:
        machine.stream, stream.awaited = before, None


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.allocated = [], []

    def capture_begin(self, pool, capture_error_mode):
        assert machine.stream is not None, "the default stream cannot be captured"
        machine.open_pools.add(pool)
        self.pool = pool
        machine.recording = self.__enter__()

    def capture_end(self):
        machine.recording = None
        self.__exit__(None, None, None)
        for tensor in self.allocated:  # A real capture computes nothing.
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
        if machine.capture_fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        end_pool(0, self.pool)
        machine.captures += 1

    def replay(self):
        machine.replays += 1
        for step in self.steps:
            step()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket not in UNCAPTURABLE, f"{func} needs the host"
        made = func(*args, **kwargs or {})

        def again():
            results = func(*args, **kwargs or {})
            for old, new in zip(tree_leaves(made), tree_leaves(results), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.steps.append(again)
        if isinstance(made, torch.Tensor) and not func.is_view and not func._schema.is_mutable:
            self.allocated.append(made)
        return made


def end_pool(device, pool):
    machine.open_pools.remove(pool)


def enqueue(work):
    """Work that torch does not see. Like torch's own, it is both run and recorded during a capture."""
    if machine.recording:
        machine.recording.steps.append(work)
    with _disable_current_modes():
        work()


class PretendGpu(devices.Gpu):
    def free_bytes(self):
        return machine.free_bytes


def leaving_on_device(run):
    return lambda *arguments: tree_map(lambda each: each.as_subclass(OnDevice), run(*arguments))


def pretend_gpu(patch):
    from triton.runtime.interpreter import GridExecutor

    vars(machine).update(vars(Machine()))
    launch = GridExecutor.__call__
    patch.setattr(GridExecutor, "__call__", lambda *a, **k: enqueue(lambda: launch(*a, **k)))
    for name in ("run", "run_capturable"):
        patch.setattr(GraphRunner, name, leaving_on_device(getattr(GraphRunner, name)))
    patch.setattr(torch.cuda, "Stream", Stream)
    patch.setattr(torch.cuda, "stream", on_stream)
    patch.setattr(torch.cuda, "current_stream", lambda device: machine.stream or DEFAULT_STREAM)
    patch.setattr(torch.cuda, "CUDAGraph", Graph)
    patch.setattr(torch.cuda, "graph_pool_handle", object)
    # The CPU build of torch lacks this function.
    patch.setattr(torch._C, "_cuda_endAllocateToPool", end_pool, raising=False)
    patch.setattr(
        devices,
        "visible_gpus",
        lambda: [PretendGpu(torch.device("cpu"), "Pretend", machine.capability, 4)] * machine.gpus,
    )
    return machine


def install(patch, name, **members):
    """Make a module importable for the length of a test."""
    module = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None))
    patch.setitem(sys.modules, name, module)
    return module


class OnDevice(torch.Tensor):
    """Claims not to be on the CPU, as does all that is computed from it, and logs each read by the host."""

    is_cpu = False
    reads: list[int] = []  # noqa: RUF012 (shared on purpose)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        reading = {"tolist", "item", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__"}
        if func.__name__ in reading:
            plain = args[0].as_subclass(torch.Tensor)
            cls.reads.append(plain.numel())
            return func(plain, *args[1:], **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)


def reads_by_step(engine):
    """Returns a list that gains, after each step, the sizes of what the host read from the device in it."""
    step, found = engine.loop.step, []

    def counted_step(*policy):
        OnDevice.reads.clear()
        outputs = step(*policy)
        found.append(list(OnDevice.reads))
        return outputs

    engine.loop.step = counted_step
    return found
