"""Work that follows a forward pass, such as the LM head and the sampler, in a form that a GPU can replay."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

from mercury_engines.tensors import HostArrays, uploaded


class CapturableCall(NamedTuple):
    """The call `function(*constants, states, arrays)`, which returns one row for each row of `states`.

    A back end may capture it as a CUDA graph, and replay that for equal constants and shapes. So the function
    must read no value on the host, and take nothing else that varies between calls. It may use the back end's
    networks that take rows, such as `head`, but not those that take spans.
    """

    function: Callable[..., Tensor]
    constants: tuple[Hashable, ...]
    states: Tensor
    """`[rows, ...]`, on the device."""
    arrays: HostArrays
    """The function gets them as tensors. To pad a graph, their last rows may be repeated."""

    def run_eagerly(self) -> Tensor:
        return self.function(*self.constants, self.states, uploaded(self.states, self.arrays))
