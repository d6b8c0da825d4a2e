"""`NgramIndex.hint` on a GPU, so that a denoiser's next draft token need not wait for the host."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mercury_engines.models.denoiser import MAX_MATCH
from mercury_engines.state.ngrams import NgramIndex
from mercury_engines.tensors import HostArrays

_WINDOWS = (1024, 4096, 16384)
"""The lengths that a batch's histories are padded to. Tokens further back than the last are not searched."""
_NO_TOKEN, _NO_ENDING = -1, -2  # These two kinds of padding must not match each other.


def pack_histories(indices: Sequence[NgramIndex], drafts: Sequence[Sequence[int]]) -> HostArrays:
    """Returns each sequence's `history`, and the `ending` of its text and drafts. Both are padded in front."""
    longest = max(len(index.history) for index in indices)
    window = next((size for size in _WINDOWS if size >= longest), _WINDOWS[-1])
    histories = np.full((len(indices), MAX_MATCH + window), _NO_TOKEN, np.int32)
    endings = np.full((len(indices), MAX_MATCH), _NO_ENDING)
    for history, ending, index, own in zip(histories, endings, indices, drafts, strict=True):
        newest, last = index.history[-window:], index.ending(own)
        history[-len(newest) :], ending[-len(last) :] = newest, last
    return {"history": histories, "ending": endings}


class DeviceHints:
    """Searches the arrays of `pack_histories`. It holds all tokens newest first."""

    def __init__(self, arrays: Mapping[str, Tensor]) -> None:
        history = arrays["history"].flip(1).long()
        self._followers = history[:, :-MAX_MATCH]
        self._contexts = history.where(history >= 0, -2 - history)[:, 1:].unfold(1, MAX_MATCH, 1)
        self._longest = (self._followers >= 0).to(torch.uint8)[..., None] * MAX_MATCH
        self._depths = torch.arange(MAX_MATCH, dtype=torch.uint8, device=history.device)
        self._ending = arrays["ending"].flip(1)

    @property
    def previous(self) -> Tensor:
        return self._ending[:, 0]

    def hint(self) -> tuple[Tensor, Tensor]:
        """Returns each sequence's guess and the length of its match, both `[sequences]`."""
        is_equal = self._contexts == self._ending[:, None]
        lengths = self._longest.where(is_equal, self._depths).amin(dim=2)
        # Of equal matches this takes the first, which is the newest.
        match, place = lengths.max(dim=1)
        follower = self._followers.gather(1, place[:, None])[:, 0]
        return follower.where(match > 0, self.previous), match.long()

    def append(self, tokens: Tensor) -> None:
        self._ending = torch.cat([tokens[:, None], self._ending[:, :-1]], dim=1)
