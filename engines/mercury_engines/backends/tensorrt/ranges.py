"""The shapes that a model's plans accept. Every profile of every input comes from one `Ranges`.

TensorRT builds inconsistent profiles without complaint, and plans its scratch memory for the largest
corner of each. So many short spans and a few long ones get separate profiles.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mercury_engines.backends.base import Span
from mercury_engines.backends.cuda.packing import PassShape, bucket
from mercury_engines.backends.memory import DEVICE_LOGIT_ROWS, PAGE_SIZE, PASS_POSITIONS
from mercury_engines.errors import MercuryError
from mercury_engines.models.config import DecoderConfig

_MOST_ELEMENTS = 2**31 - 1  # In one tensor.
_GATHERED_ELEMENTS = 2**28  # One layer's keys for one pass, which attention copies out of the pool.
_MOST_KEYS = 2**18
_DENOISING_SPANS, _PREFILL_SPANS = 64, 8
_USUAL = PassShape(tokens=256, spans=8, queries=256, pages=64)
_LARGEST_HEAD = 256
_SMALLEST = PassShape(1, 1, 1, 1)


def require_compilable(config: DecoderConfig) -> None:
    if config.family.gemma or config.moe:
        what = "DiffusionGemma" if config.family.gemma else "a mixture of experts"
        raise MercuryError(f"TensorRT cannot run {what}; use back end torch")
    size = config.attention[0].head_size
    if size % 8 or size > _LARGEST_HEAD:
        raise MercuryError(
            f"TensorRT's attention needs a head size that is a multiple of 8 up to {_LARGEST_HEAD}, "
            f"and this model's is {size}; use back end torch"
        )


@dataclass(frozen=True)
class Ranges:
    context: int
    block: int
    """The most positions of one sequence in a denoising step."""
    chunk: int
    """Likewise in a usual prefill."""
    widest: int
    """Likewise in any pass. A masked model's canvas is one span."""
    keys: int
    """Cached keys in one pass, padding included."""
    pool_rows: int

    @classmethod
    def of(cls, config: DecoderConfig, method: str, context: int, chunk_size: int) -> "Ranges":
        layer = config.attention[0]
        block = bucket(max(64, 2 * (config.decoding.block_size or 1)))
        chunk = bucket(chunk_size + 2 * block)
        canvas = bucket(min(context, 2 * PASS_POSITIONS)) if method == "masked" else 0
        return cls(
            context,
            block,
            chunk,
            min(max(chunk, canvas), _MOST_ELEMENTS // config.cache_width),
            min(_MOST_KEYS, _GATHERED_ELEMENTS // layer.kv_width),
            _MOST_ELEMENTS // (PAGE_SIZE * layer.head_size),
        )

    def profiles(self, graph: str) -> list[PassShape]:
        """The largest shape of each profile, in order of preference."""
        if graph in ("head", "readout"):
            return [_SMALLEST._replace(tokens=DEVICE_LOGIT_ROWS)]
        whole = -(-self.context // PAGE_SIZE)
        budget = max(whole, self.keys // PAGE_SIZE)

        def profile(spans: int, queries: int) -> PassShape:
            tokens = max(queries, min(spans * queries, PASS_POSITIONS))
            return PassShape(tokens, spans, queries, min(whole, budget // spans))

        chosen = [
            profile(_DENOISING_SPANS, self.block),
            profile(min(_DENOISING_SPANS, budget // whole), self.block),
        ]
        if graph == "decoder":
            chosen += [
                profile(_PREFILL_SPANS, min(self.chunk, self.widest)),
                profile(1, self.widest),
            ]
        return [p for i, p in enumerate(chosen) if not any(p.fits(other) for other in chosen[:i])]

    def dimensions(self, most: PassShape) -> dict[str, tuple[int, int, int]]:
        """The least, usual and largest size of each named dimension of the ONNX graphs."""
        usual = PassShape(*map(min, _USUAL, most))
        corners = [
            shape._asdict()
            | {"keys": shape.pages * PAGE_SIZE + shape.queries, "page_size": PAGE_SIZE}
            for shape in (_SMALLEST, usual, most)
        ]
        sizes = {
            name: (corners[0][name], corners[1][name], corners[2][name]) for name in corners[0]
        }
        return sizes | {"pool_rows.0": (1, min(self.pool_rows, 2**14), self.pool_rows)}


def assign(
    spans: Sequence[Span], profiles: Sequence[PassShape]
) -> list[tuple[int, PassShape, list[int]]]:
    """The passes that cover `spans`: each one's profile, padded shape and spans.

    Blocks are never padded to a prefill chunk's width, which would cost more than another pass.
    """
    by_profile: dict[int, list[int]] = {}
    for index, span in enumerate(spans):
        shape = PassShape.of([span], PAGE_SIZE)
        profile = next((i for i, most in enumerate(profiles) if shape.fits(most)), None)
        if profile is None:
            raise MercuryError(
                f"no TensorRT profile takes {shape.queries} positions after {span.num_cached} cached ones"
            )
        by_profile.setdefault(profile, []).append(index)

    passes = []
    for profile, waiting in by_profile.items():
        most = profiles[profile]
        while waiting:
            count = min(len(waiting), most.spans)
            while not (shape := PassShape.of([spans[i] for i in waiting[:count]], PAGE_SIZE)).fits(
                most
            ):
                count -= 1
            passes.append((profile, PassShape(*map(min, shape.bucketed(), most)), waiting[:count]))
            waiting = waiting[count:]
    return passes
