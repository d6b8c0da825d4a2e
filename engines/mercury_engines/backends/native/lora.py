"""Tells the native kernels where the LoRA factors of each row of a forward pass are."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.models.config import DecoderConfig
from mercury_engines.models.weights.adapters import Adapter, adaptable

FACTORS_WIDTH = 6
"""The size of the C struct `Factors` in `rows.c`, counted in floats as a program's columns are."""


class LoraTables:
    """Keeps each adapter's factors in the kernels' layout for as long as the adapter stays loaded."""

    def __init__(self, config: DecoderConfig) -> None:
        self._modules = list(adaptable(config))
        self._none = np.zeros((len(self._modules), 3), np.int64)
        self._tables: WeakKeyDictionary[Adapter, tuple[NDArray[np.int64], list[Tensor]]]
        self._tables = WeakKeyDictionary()

    def for_rows(self, spans: Sequence[Span]) -> NDArray[np.int64]:
        """Returns one `Factors` struct for each row and adaptable module, `[rows, modules, 3]`."""
        tables = [self._table(span.adapter) if span.adapter else self._none for span in spans]
        return np.repeat(tables, [len(span.tokens) for span in spans], axis=0)

    def _table(self, adapter: Adapter) -> NDArray[np.int64]:
        if adapter not in self._tables:
            table, held = self._none.copy(), list[Tensor]()
            for module, factors in adapter.factors.items():
                down, up = factors.down.contiguous(), factors.up.T.contiguous()
                table[self._modules.index(module)] = down.data_ptr(), up.data_ptr(), len(down)
                held += down, up
            self._tables[adapter] = table, held
        return self._tables[adapter][0]
