"""The check that a back end computes the model: a few rows against eager torch in fp32.

A compiler can be silently wrong on one GPU or one release, so this runs wherever a replica starts.
"""

import random
from collections.abc import Iterator, Mapping
from functools import lru_cache

import torch
from torch import Tensor

from mercury_engines.backends.base import Backend, Span
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.eager.backend import TorchBackend, read_weight
from mercury_engines.backends.kv_cache import CPU
from mercury_engines.backends.memory import PAGE_SIZE
from mercury_engines.errors import MercuryError
from mercury_engines.models.denoiser import Block, Slot
from mercury_engines.models.model import Model
from mercury_engines.progress import Progress, silent

TOLERANCES = {"fp32": 0.01, "bf16": 0.25, "int8": 0.45, "fp8": 0.45, "int4": 0.45, "mixed": 0.45}
"""Of the median row's error in its logits, relative to their spread."""
_PREFIX, _BLOCK = 11, 5  # Together they fit one page, which is the smallest pool.
_PAGES = [1]


class Reference:
    """Made before any back end is opened, so that the two never need their memory at once."""

    @torch.inference_mode()
    def __init__(self, model: Model, choice: BackendChoice, progress: Progress) -> None:
        self._model = model
        # Few distinct ones: a token whose own weights are damaged should fail only its own requests.
        chance = random.Random(0)
        self._tokens = chance.choices(
            chance.choices(range(model.config.vocab_size // 2), k=6), k=_PREFIX + _BLOCK
        )
        device = choice.gpus[0].device if choice.gpus else CPU
        weights = StreamedWeights(model, device, progress)
        devices = [device] * model.config.num_layers
        eager = TorchBackend(model, 2, PAGE_SIZE, torch.float32, devices, weights=weights)
        self._expected = self._outputs(eager, through_cache=False)
        if not all(logits.isfinite().all() for logits in self._expected.values()):
            raise MercuryError(
                "the model's output is not finite even in fp32; its weights are damaged"
            )

    @torch.inference_mode()
    def compare(self, backend: Backend, choice: BackendChoice) -> None:
        """Raises if they differ. The page that it wrote is cleared again."""
        allowed = TOLERANCES["int8" if backend.kv_cache.scales else choice.precision]
        for part, got in self._outputs(backend, through_cache=True).items():
            wanted = self._expected[part]
            spread = (wanted - wanted.mean(dim=1, keepdim=True)).norm(dim=1).clamp(min=1e-6)
            # The median, since rounding may send a row to another expert.
            error = float(((got - wanted).norm(dim=1) / spread).median())
            if not error <= allowed:
                raise MercuryError(
                    f"{choice} in {choice.precision} failed its self-check: the logits of {part} are "
                    f"{error:.1%} off the reference, and {allowed:.0%} is allowed"
                )

    def _outputs(self, backend: Backend, through_cache: bool) -> dict[str, Tensor]:
        """A causal prompt, and then a block that sees all of itself."""
        tokens, end = self._tokens, _PREFIX + _BLOCK
        slots = range(backend.kv_cache.page_size, backend.kv_cache.page_size + _PREFIX)
        until = [end] * _BLOCK
        first = (
            Span.causal(tokens[:_PREFIX], _PAGES, 0)
            if through_cache
            else Span(tokens, range(end), [*range(1, _PREFIX + 1), *until], _PAGES, 0)
        )
        hidden, kv = backend.forward([first])
        backend.kv_cache.commit(kv, slots, range(_PREFIX))
        if through_cache:
            block = Span(tokens[_PREFIX:], range(_PREFIX, end), until, _PAGES, _PREFIX)
            for _ in range(3):  # The last is the replay of a CUDA graph, where there are any.
                last = backend.forward([block]).hidden
            hidden = torch.cat([hidden, last])
        logits = backend.head(hidden).cpu()
        outputs = {"a prompt": logits[:_PREFIX], "a block after cached keys": logits[_PREFIX:]}
        if self._model.denoiser:
            outputs["the denoiser"] = self._drafts(
                backend, hidden[_PREFIX - 1], self._model.denoiser.block_size
            )
        backend.kv_cache.clear(_PAGES)
        return outputs

    def _drafts(self, backend: Backend, hidden: Tensor, size: int) -> Tensor:
        ids = torch.full((size,), self._tokens[_PREFIX])
        zeros = torch.zeros_like(ids)
        span = Span(
            ids.tolist(), range(_PREFIX, _PREFIX + size), [_PREFIX + size] * size, _PAGES, _PREFIX
        )
        states = backend.denoise(
            [span], Block(hidden.repeat(size, 1), ids, ids, zeros, torch.arange(size))
        )
        return backend.read_out(Slot(states, ids, ids, zeros))[0].cpu()


class StreamedWeights(Mapping[str, Tensor]):
    """Holds only the last two weights, which is what a loop over experts goes back to."""

    def __init__(self, model: Model, device: torch.device, progress: Progress = silent) -> None:
        self._names = model.shapes
        done: set[str] = set()

        @lru_cache(maxsize=2)
        def read(name: str) -> Tensor:
            done.add(name)
            progress("Computing reference outputs", len(done), len(model.shapes))
            return read_weight(model, name, torch.float32, device)

        self._read = read

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
