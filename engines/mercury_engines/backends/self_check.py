"""Checks that a back end computes the model, by comparing a few rows of logits with eager torch in fp32.

A compiler can be silently wrong on one GPU or in one release, so this runs wherever a replica starts.
"""

import random
from collections.abc import Iterator, Mapping
from functools import lru_cache

import torch
from torch import Tensor

from mercury_engines.backends.base import Backend, DFlashBackend, Span
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.kv_cache import CPU
from mercury_engines.backends.memory import PAGE_SIZE
from mercury_engines.backends.torch.backend import TorchBackend, read_weight
from mercury_engines.errors import MercuryError
from mercury_engines.models.denoiser import Block, Slot
from mercury_engines.models.model import Model
from mercury_engines.progress import Progress, by_name, silent

TOLERANCES = {"fp32": 0.01, "bf16": 0.25, "int8": 0.45, "fp8": 0.45, "int4": 0.45, "mixed": 0.45}
"""The error allowed in the median row of logits, relative to the spread of that row."""
_PREFIX, _LENGTH = 11, 16  # The tokens fit one page, the smallest possible KV cache.
_EVEN_PREFIX = 8  # Needs no padding rows, which would take part in their block's routing.
_PAGES = [1]


class Reference:
    """The expected logits. They are computed before a back end opens, so both never need memory at once."""

    @torch.inference_mode()
    def __init__(self, model: Model, choice: BackendChoice, progress: Progress) -> None:
        self._model = model
        # Few distinct tokens are used, since one whose own weights are damaged should fail only its requests.
        rng = random.Random(0)
        distinct = rng.choices(range(model.config.vocab_size // 2), k=6)
        self._tokens = rng.choices(distinct, k=_LENGTH)
        device = choice.gpus[0].device if choice.gpus else CPU
        weights = StreamedWeights(model, device, progress)
        devices = [device] * model.config.num_layers
        eager = TorchBackend(model, 2, PAGE_SIZE, torch.float32, devices, weights=weights)
        # Routing by block depends on which tokens share a pass, so both sides then take the same two.
        self._expected = self._outputs(eager, through_cache=bool(model.config.routing_block))
        if not all(logits.isfinite().all() for logits in self._expected.values()):
            raise MercuryError(
                "the model's output is not finite even in fp32; its weights are damaged"
            )

    @torch.inference_mode()
    def compare(self, backend: Backend, choice: BackendChoice) -> None:
        """Raises if the back end's logits are too far from the reference. It leaves the KV cache empty."""
        allowed = TOLERANCES["int8" if backend.kv_cache.scales else choice.precision]
        for part, found in self._outputs(backend, through_cache=True).items():
            expected = self._expected[part]
            spread = (expected - expected.mean(dim=1, keepdim=True)).norm(dim=1).clamp(min=1e-6)
            # The median ignores the odd row that rounding sends to another expert.
            error = float(((found - expected).norm(dim=1) / spread).median())
            if not error <= allowed:
                raise MercuryError(
                    f"{choice} in {choice.precision} failed its self-check: the logits of {part} are "
                    f"{error:.1%} off the reference, and {allowed:.0%} is allowed"
                )

    def _outputs(self, backend: Backend, through_cache: bool) -> dict[str, Tensor]:
        """Returns the logits of a causal prefill, and then of a block with bidirectional attention."""
        tokens, end = self._tokens, _LENGTH
        prefix = _EVEN_PREFIX if self._model.config.routing_block else _PREFIX
        slots = range(backend.kv_cache.page_size, backend.kv_cache.page_size + prefix)
        until = [end] * (end - prefix)
        block = Span(tokens[prefix:], range(prefix, end), until, _PAGES, prefix)
        first = (
            Span.causal(tokens[:prefix], _PAGES, 0)
            if through_cache
            else Span(tokens, range(end), [*range(1, prefix + 1), *until], _PAGES, 0)
        )
        hidden, kv = backend.forward([first])
        backend.kv_cache.commit(kv, slots, range(prefix))
        if through_cache:
            for _ in range(3):  # The third run replays a CUDA graph, if the back end uses them.
                last = backend.forward([block]).hidden
            hidden = torch.cat([hidden, last])
        logits = backend.head(hidden).cpu()
        outputs = {"a prompt": logits[:prefix], "a block after cached keys": logits[prefix:]}
        if denoiser := self._model.denoiser:
            outputs["the denoiser"] = self._draft(backend, hidden[prefix - 1], denoiser.block_size)
        if self._model.dflash_checkpoint:
            assert isinstance(backend, DFlashBackend)
            outputs["the drafter"] = backend.draft_head(backend.denoise_block([block])).cpu()
        backend.kv_cache.clear(_PAGES)
        return outputs

    def _draft(self, backend: Backend, hidden: Tensor, size: int) -> Tensor:
        ids = torch.full((size,), self._tokens[_PREFIX])
        zeros, end = torch.zeros_like(ids), _PREFIX + size
        span = Span(ids.tolist(), range(_PREFIX, end), [end] * size, _PAGES, _PREFIX)
        block = Block(hidden.repeat(size, 1), ids, ids, zeros, torch.arange(size))
        states = backend.denoise([span], block)
        return backend.read_out(Slot(states, ids, ids, zeros))[0].cpu()


class StreamedWeights(Mapping[str, Tensor]):
    """Reads fp32 weights on demand. It keeps only the last two, which a loop over experts reuses."""

    def __init__(self, model: Model, device: torch.device, progress: Progress = silent) -> None:
        self._names = model.shapes
        on_read = by_name(progress, "Computing reference outputs", len(model.shapes))

        @lru_cache(maxsize=2)
        def read(name: str) -> Tensor:
            on_read(name)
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
