"""The paged attention kernel in the form that TensorRT runs as an ahead-of-time plugin.

TensorRT launches one PTX kernel with the inputs, then any integers, and then the outputs. All else is constant.
"""

import re
from typing import Any, NamedTuple

import triton
import triton.language as tl

from mercury_engines.kernels.attention import _attend

NUM_WARPS = 4
_TILE_BYTES, _STAGES = 8192, 2  # These keep shared memory within the 48 KB that needs no opt-in.


@triton.jit(do_not_specialize=["wanted"])
def attend(
    q, k, v, cache_k, cache_v, parts, lse, counters, lengths, cached, page_table, untils, wanted, out,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, SPANS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
):  # fmt: skip
    _attend(
        q, k, v, cache_k, cache_v, None, None, out, parts, lse, counters,
        lengths, cached, page_table, untils, None,
        KV_HEADS * GROUP * SIZE, KV_HEADS * SIZE, KV_HEADS * SIZE, wanted, SCALE, None, None, 1, 1,
        KV_HEADS, GROUP, SIZE, PAGE, 0, SPANS, TILE_ROWS, TILE_KEYS, TILE_SIZE, False,
    )  # fmt: skip


class Ptx(NamedTuple):
    name: str
    code: str
    shared_bytes: int


def constants(
    scale: float,
    kv_heads: int,
    group: int,
    size: int,
    page: int,
    spans: int,
    rows: int,
    element_bytes: int,
) -> dict[str, Any]:
    tile_size = max(16, triton.next_power_of_2(size))
    tile_keys = max(16, min(64, _TILE_BYTES // (tile_size * element_bytes)))
    names = attend.arg_names[attend.arg_names.index("SCALE") :]
    values = scale, kv_heads, group, size, page, spans, rows, tile_keys, tile_size
    return dict(zip(names, values, strict=True))


def compile_ptx(floats: str, capability: int, fixed: dict[str, Any]) -> Ptx:
    """Compiles for a compute capability, with no GPU. `floats` is `bf16` or `fp32`."""
    from triton.backends.compiler import GPUTarget

    types = [*[f"*{floats}"] * 5, "*fp32", "*fp32", "*i32", *["*i64"] * 4, "i32", f"*{floats}"]
    signature = dict(zip(attend.arg_names, types + ["constexpr"] * len(fixed), strict=True))
    aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(types) if kind != "i32"}
    # The driver assembles this PTX, and refuses a version newer than itself. 8.7 is CUDA 12.8's.
    version = 87 if capability < 100 else None
    kernel = triton.compile(
        triton.compiler.ASTSource(attend, signature, fixed, aligned),
        GPUTarget("cuda", capability, 32),
        {"num_warps": NUM_WARPS, "num_stages": _STAGES, "ptx_version": version},
    )
    name, code = kernel.metadata.name, kernel.asm["ptx"]
    # Triton appends pointers to scratch memory, which this kernel does not use and TensorRT does not pass.
    for index in range(len(types), code.count(".param .u")):
        code = re.sub(rf",\s*\.param [^,)]*\b{name}_param_{index}\b", "", code)
        if f"{name}_param_{index}" in code:
            raise RuntimeError("the attention kernel reads Triton's scratch memory")
    return Ptx(name, code, kernel.metadata.shared)
