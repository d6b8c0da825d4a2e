"""The input shapes that a model's plans accept, as TensorRT optimisation profiles.

Every profile comes from one `Ranges`, because TensorRT builds inconsistent ones without complaint. It sizes
scratch memory for a profile's largest shape, so many short spans and a few long ones get separate profiles.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mercury_engines.backends.base import Span
from mercury_engines.backends.cuda.packing import PassShape, bucket
from mercury_engines.backends.memory import DEVICE_LOGIT_ROWS, MAX_STEP_TOKENS, PAGE_SIZE
from mercury_engines.backends.tensorrt.plugin import MAX_SPANS
from mercury_engines.errors import MercuryError
from mercury_engines.models.config import DecoderConfig

_MAX_ELEMENTS = 2**31 - 1  # TensorRT's limit for one tensor.
_MAX_GATHERED = 2**28  # Bounds the keys that one layer copies out of the KV cache in a pass.
_MAX_KEYS = 2**18
_DENOISING_SPANS, _PREFILL_SPANS = 64, 8
_USUAL = PassShape(tokens=256, spans=8, queries=256, pages=64)
_MAX_HEAD_SIZE = 256
_SMALLEST = PassShape(1, 1, 1, 1)


def require_compilable(config: DecoderConfig) -> None:
    if config.family.gemma or config.moe:
        what = "DiffusionGemma" if config.family.gemma else "a mixture of experts"
        raise MercuryError(
            f"TensorRT cannot run {what}, since its MoE layer is only for Blackwell GPUs and short "
            "blocks; use back end torch"
        )
    if config.attention[0].window:
        raise MercuryError("TensorRT cannot run a sliding window; use back end torch")
    size = config.attention[0].head_size
    if size % 8 or size > _MAX_HEAD_SIZE:
        raise MercuryError(
            f"TensorRT's attention needs a head size that is a multiple of 8 up to {_MAX_HEAD_SIZE}, "
            f"and this model's is {size}; use back end torch"
        )


@dataclass(frozen=True)
class Ranges:
    """The size limits that a model's plans are built for. The manifest stores these fields by name."""

    context: int
    block: int  # The most tokens of one sequence in a denoising step.
    chunk: int  # The most in an ordinary prefill chunk.
    widest: int  # The most in any forward pass. A masked model's whole canvas is one span.
    keys: int  # The most cached keys in one forward pass, padding included.
    pool_rows: int  # The most `pages * kv_heads` that the KV cache may have.

    @classmethod
    def of(cls, config: DecoderConfig, method: str, context: int, chunk_size: int) -> "Ranges":
        layer = config.attention[0]
        block = bucket(max(64, 2 * (config.decoding.block_size or 1)))
        chunk = bucket(chunk_size + 2 * block)
        canvas = bucket(min(context, 2 * MAX_STEP_TOKENS)) if method == "masked" else 0
        return cls(
            context,
            block,
            chunk,
            min(max(chunk, canvas), _MAX_ELEMENTS // config.cache_width),
            min(_MAX_KEYS, _MAX_GATHERED // layer.kv_width),
            _MAX_ELEMENTS // (PAGE_SIZE * layer.head_size),
        )

    def profiles(self, graph: str) -> list[PassShape]:
        """Returns the largest shape of each of a graph's profiles, in order of preference."""
        if graph in ("head", "readout"):
            return [_SMALLEST._replace(tokens=DEVICE_LOGIT_ROWS)]
        context_pages = -(-self.context // PAGE_SIZE)
        budget = max(context_pages, self.keys // PAGE_SIZE)

        def profile(spans: int, queries: int) -> PassShape:
            tokens = max(queries, min(spans * queries, MAX_STEP_TOKENS))
            return PassShape(tokens, spans, queries, min(context_pages, budget // spans))

        chosen = [
            profile(_DENOISING_SPANS, self.block),
            profile(min(_DENOISING_SPANS, budget // context_pages), self.block),
        ]
        if graph == "decoder":
            chosen.append(profile(_PREFILL_SPANS, min(self.chunk, self.widest)))
            chosen.append(profile(1, self.widest))
        return [p for i, p in enumerate(chosen) if not any(p.fits(other) for other in chosen[:i])]

    def dimensions(self, largest: PassShape) -> dict[str, tuple[int, int, int]]:
        """Returns the minimum, optimum and maximum size of each named dimension of the ONNX graphs."""
        usual = PassShape(*map(min, _USUAL, largest))
        low, opt, high = (
            shape._asdict()
            | {"keys": shape.pages * PAGE_SIZE + shape.queries, "page_size": PAGE_SIZE}
            for shape in (_SMALLEST, usual, largest)
        )
        sizes = {name: (low[name], opt[name], high[name]) for name in low}
        return sizes | {"pool_rows.0": (1, min(self.pool_rows, 2**14), self.pool_rows)}


class PluginRanges(Ranges):
    """With the attention plugin nothing is padded or gathered, so one profile takes any step."""

    def profiles(self, graph: str) -> list[PassShape]:
        if graph in ("head", "readout"):
            return super().profiles(graph)
        tokens = max(self.widest, MAX_STEP_TOKENS + self.chunk)
        return [PassShape(tokens, MAX_SPANS, self.widest, -(-self.context // PAGE_SIZE))]

    def dimensions(self, largest: PassShape) -> dict[str, tuple[int, int, int]]:
        return super().dimensions(largest) | {"listed": (largest.spans * largest.pages,) * 3}


def split_into_passes(
    spans: Sequence[Span], profiles: Sequence[PassShape]
) -> list[tuple[int, PassShape, list[int]]]:
    """Splits `spans` into forward passes, and returns each one's profile, padded shape and span indices.

    Blocks are never padded to a prefill chunk's width, which would cost more than another pass.
    """
    by_profile: dict[int, list[int]] = {}
    for index, span in enumerate(spans):
        shape = PassShape.of([span], PAGE_SIZE)
        profile = next((i for i, largest in enumerate(profiles) if shape.fits(largest)), None)
        if profile is None:
            raise MercuryError(
                f"no TensorRT profile takes {shape.queries} positions after {span.num_cached} cached ones"
            )
        by_profile.setdefault(profile, []).append(index)

    passes = []
    for profile, waiting in by_profile.items():
        largest = profiles[profile]
        while waiting:
            batch = [spans[index] for index in waiting[: largest.spans]]
            while not (shape := PassShape.of(batch, PAGE_SIZE)).fits(largest):
                batch.pop()
            padded = PassShape(*map(min, shape.bucketed(), largest))
            passes.append((profile, padded, waiting[: len(batch)]))
            waiting = waiting[len(batch) :]
    return passes
