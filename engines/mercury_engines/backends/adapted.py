"""Which rows of a pass belong to which adapter."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, from_numpy

from mercury_engines.backends.base import Span
from mercury_engines.models.adapters import Adapter, Factors


class Adapted(NamedTuple):
    owners: Tensor
    """`[tokens]`: each row's index in `factors`, or -1."""
    factors: Sequence[Mapping[str, Factors]]


def adapters_of(spans: Sequence[Span]) -> tuple[tuple[Adapter, ...], Tensor]:
    """The pass's adapters, in an order that does not depend on the spans', and each row's owner."""
    present = tuple(sorted({s.adapter for s in spans if s.adapter}, key=lambda a: a.digest))
    each = [present.index(span.adapter) if span.adapter else -1 for span in spans]
    return present, from_numpy(np.repeat(each, [len(span.tokens) for span in spans]))
