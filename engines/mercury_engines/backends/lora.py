"""Maps each token of a forward pass to its LoRA adapter, so that one batch can mix adapters."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, from_numpy

from mercury_engines.backends.base import Span
from mercury_engines.models.weights.adapters import Adapter, Factors


class LoraBatch(NamedTuple):
    """The LoRA adapters of one forward pass."""

    owners: Tensor  # `[tokens]`: each token's index in `factors`, or -1 for no adapter.
    factors: Sequence[Mapping[str, Factors]]


def adapters_of(spans: Sequence[Span]) -> tuple[tuple[Adapter, ...], Tensor]:
    """Returns the spans' adapters, in an order independent of the spans', and `owners`, `[tokens]`."""
    present = tuple(sorted({s.adapter for s in spans if s.adapter}, key=lambda a: a.digest))
    owners = [present.index(span.adapter) if span.adapter else -1 for span in spans]
    return present, from_numpy(np.repeat(owners, [len(span.tokens) for span in spans]))
