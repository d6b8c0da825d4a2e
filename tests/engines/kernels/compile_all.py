"""Compiles every kernel that real-sized models launch, with no GPU, and prints what each needs.

This runs as its own process, because Triton cannot both interpret and compile in one.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from mercury_engines.backends.base import Span
from mercury_engines.backends.cuda.packing import pack_ragged
from mercury_engines.kernels import attention, attention_plugin, experts, matmul, rows, sampling
from mercury_engines.kernels.hadamard import NO_OPERAND, Operand
from mercury_engines.kernels.launch import Target
from mercury_engines.models.config import AttentionConfig, MoeConfig
from mercury_engines.models.rope import Rope
from mercury_engines.models.weights.packed import STORAGE_DTYPES, Packed

CAPABILITY = int(sys.argv[1])
TARGET = Target.of(torch.device("meta"), 132, CAPABILITY)
empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")
floats, ints = partial(empty, dtype=torch.float32), partial(empty, dtype=torch.int32)
compiled, launch = [], JITFunction.run


def compile_instead(kernel, *arguments, warmup, **options):
    binary = launch(kernel, *arguments, warmup=True, **options)
    facts = {"shared": binary.metadata.shared, "bytes": len(binary.asm["cubin"])}
    compiled.append({"name": kernel.__name__, **facts})


def attend(batch, heads, kv_heads, size, window=None, int8=False, operand=NO_OPERAND):
    sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_size": size}
    config = AttentionConfig(**sizes, rope=Rope(()), scale=0.1, window=window)
    arrays = pack_ragged(
        [Span([0] * 32, range(32), [32] * 32, [], 0)] * batch, 32 * batch, 16, True
    )
    packed = {name: torch.from_numpy(array) for name, array in arrays.items()}
    q, k = empty(32 * batch, config.query_width), empty(32 * batch, config.kv_width)
    plane = empty(9, kv_heads, 16, size, dtype=torch.int8 if int8 else torch.bfloat16)
    scales = (empty(9, kv_heads, 16, 1, dtype=torch.float16),) * 2 if int8 else None
    attention.paged_attention(q, k, k, (plane, plane), packed, config, TARGET, scales, operand)


def weight(precision, *shape):
    if precision == "dense":
        return empty(*shape, 4096)
    is_int4 = precision == "int4"
    values = empty(*shape, 2048 if is_int4 else 4096, dtype=STORAGE_DTYPES[precision])
    scales = empty(*shape, 128, dtype=torch.float16) if is_int4 else floats(*shape, 1)
    return Packed(values, scales, floats(()) if precision == "fp8" else None)


def compile_plugin():
    """Its PTX is edited after Triton has written it, so it is assembled again."""
    fixed = attention_plugin.constants(0.1, 8, 4, 128, 16, 256, 16, 2)
    name, code, shared = attention_plugin.compile_ptx("bf16", CAPABILITY, fixed)
    assert code.count(".param .u") == attention_plugin.attend.arg_names.index("SCALE")
    assert shared <= 48 * 1024
    ptxas = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(code)
        target = re.search(r"\.target (\w+)", code)[1]
        subprocess.run([ptxas, "--gpu-name", target, "k.ptx", "-o", "k"], cwd=folder, check=True)
        compiled.append({"name": name, "shared": shared, "bytes": Path(folder, "k").stat().st_size})


def compile_all():
    compile_plugin()
    attend(1, 32, 8, 128)  # SDAR-8B, in short and tall tiles.
    attend(32, 32, 8, 128)
    attend(32, 32, 8, 128, int8=True)
    attend(32, 16, 8, 256, window=1024)  # DiffusionGemma's two kinds of layer.
    attend(32, 16, 2, 512)
    x, k = empty(32, 4096), empty(32, 1024)
    rows.rms_norm(x, 4096, empty(4096), 1e-6, TARGET, x)
    rows.gate(x, 2048, False, TARGET)
    norms, angles = rows.HeadNorms(empty(128), empty(128), 1e-6), floats(32, 64)
    rows.rotate(x, k, k, empty(32, 2048), (angles, angles, None), 128, norms, TARGET)

    moe = MoeConfig(
        num_experts=256, top_k=8, expert_size=512, sigmoid=True, num_groups=8, top_groups=4
    )
    choices, shares = experts.route(floats(4, 256), floats(256), None, moe, TARGET)
    tiles = experts.tile_by_expert(choices, 256, TARGET)
    experts.combine(x, tiles, shares, TARGET)
    for precision in ("dense", "int8", "int4", "fp8")[: 4 if CAPABILITY >= 89 else 3]:
        for count in (4, 16, 32, 64, 2048):
            matmul.matmul(empty(count, 4096), weight(precision, 4096), TARGET)
        matmul.matmul(x, weight(precision, 256, 1024), TARGET, tiles)
        if precision != "dense":
            operand = Operand.of(weight(precision, 4096), 32, x)
            rows.rms_norm(x, 4096, empty(4096), 1e-6, TARGET, x, operand)
            rows.gate(empty(32, 8192), 4096, False, TARGET, operand)
            attend(1, 32, 8, 128, operand=operand)
            attend(32, 32, 8, 128, operand=operand)

    if CAPABILITY >= 89:  # An imported fp8 weight, whose inputs are not quantised.
        matmul.matmul(x, replace(weight("fp8", 4096), input_scale=None, is_rotated=False), TARGET)
    logits, settings = floats(32, 151936), floats(32, 3)
    sampling.draw(logits, settings, ints(32, 3), sampling.floors(logits, settings, 0), 0, True)


if __name__ == "__main__":
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", CAPABILITY, 32),
    )
    triton.runtime.driver.set_active(driver)
    JITFunction.run = compile_instead
    compile_all()
    print(json.dumps(compiled))
