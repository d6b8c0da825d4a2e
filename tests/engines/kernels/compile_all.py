"""Compiles every kernel that real-sized models launch, with no GPU, and prints what each needs.

A process of its own, because Triton cannot both interpret and compile in one.
"""

import json
import sys
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from mercury_engines.backends.base import Span
from mercury_engines.backends.cuda.packing import PassShape, pack
from mercury_engines.kernels import attention, experts, rows, sampling
from mercury_engines.models.config import AttentionConfig
from mercury_engines.models.rope import Rope

TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64", torch.int32: "*i32"}
TYPES |= {torch.int8: "*i8", torch.float16: "*fp16"}
empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")
compiled = []


def compile_instead(kernel, *arguments, grid, warmup, **options):
    signature, constants, aligned = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        is_tensor = isinstance(value, torch.Tensor)
        if parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = (
            TYPES[value.dtype] if is_tensor else {int: "i32", float: "fp32"}[type(value)]
        )
        # As a real launch would find.
        if is_tensor or (isinstance(value, int) and value % 16 == 0):
            aligned[(index,)] = [["tt.divisibility", 16]]
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    binary = triton.compile(ASTSource(kernel, signature, constants, aligned), target, options)
    compiled.append(
        {
            "name": kernel.__name__,
            "shared": binary.metadata.shared,
            "bytes": len(binary.asm["cubin"]),
        }
    )


def attend(batch, heads, kv_heads, size, window=None, int8=False):
    config = AttentionConfig(
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=size,
        rope=Rope(()),
        scale=0.1,
        window=window,
    )
    spans = [Span([0] * 32, range(32), [32] * 32, [], 0)] * batch
    shape = PassShape.of(spans, 16)
    packed = {name: torch.from_numpy(array) for name, array in pack(spans, shape, 16).items()}
    q, k = empty(shape.tokens, config.query_width), empty(shape.tokens, config.kv_width)
    plane = empty(9, kv_heads, 16, size, dtype=torch.int8 if int8 else torch.bfloat16)
    scales = (empty(9, kv_heads, 16, 1, dtype=torch.float16),) * 2 if int8 else None
    attention.paged_attention(q, k, k, (plane, plane), packed, config, 132, scales)


if __name__ == "__main__":
    JITFunction.run = compile_instead
    attend(1, 32, 8, 128)  # SDAR-8B, split and whole.
    attend(32, 32, 8, 128)
    attend(32, 32, 8, 128, int8=True)
    attend(32, 16, 8, 256, window=1024)  # DiffusionGemma's two kinds.
    attend(32, 16, 2, 512)
    for size in (128, 4096):
        rows.rms_norm(empty(32, 4096), size, empty(size), 1e-6)
    rows.rotate(empty(32, 4096), *[empty(32, 64, dtype=torch.float32)] * 2, 128)
    for count in (256, 8192):
        tiles = experts.tile_by_expert(torch.zeros(count, dtype=torch.int64), 128)
        experts.grouped_linear(empty(count, 2048), empty(128, 1536, 2048), tiles)
    ids, keys = empty(151936, dtype=torch.int32), empty(32, 3, dtype=torch.int32)
    sampling.noisy_argmax(empty(32, 151936, dtype=torch.float32), ids, keys)
    print(json.dumps(compiled))
