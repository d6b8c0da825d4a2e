"""Tests the native kernels of processors that this machine is not: Arm under qemu, and AMX in plain C."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from mercury_engines import Engine
from mercury_engines.backends.layout import rotation
from mercury_engines.backends.native import library, loader
from mercury_engines.files import read_json
from mercury_engines.options import EngineOptions
from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.goldens import GOLDENS, MASK
from tests.support.native import backend_of, prefill, relative_error

HERE, CROSS_COMPILER = Path(__file__).parent, "aarch64-linux-gnu-gcc"
CHUNKS = [37, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]
(TOKENS,) = [[token % 90 + 5 for token in prompt] for prompt in random_prompts([sum(CHUNKS)])]
pytestmark = pytest.mark.skipif(
    "avx2" not in library.usable_sets() or not library.find_compiler(),
    reason="needs AVX2 and a C compiler",
)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    sizes = {"hidden_size": 96, "num_attention_heads": 2, "intermediate_size": 200}
    folder = tmp_path_factory.mktemp("uneven")
    return write_checkpoint(folder, "qwen2", initializer_range=0.05, **sizes)


@pytest.fixture(scope="module")
def arm_commands(tmp_path_factory):
    if not (shutil.which(CROSS_COMPILER) and shutil.which("qemu-aarch64")):
        pytest.skip(f"needs {CROSS_COMPILER} and qemu-aarch64")
    folder, commands = tmp_path_factory.mktemp("arm"), []
    headers = Path(library.__file__).with_name("kernels")
    # A Neoverse N1, as in Graviton 2, has no i8mm, so it would trap if the first build used any.
    for name, processor in (("arm-dotprod", "neoverse-n1"), ("arm-i8mm", "max")):
        compiler = [CROSS_COMPILER, *library.INSTRUCTION_SETS[name].flags]
        library.compile_kernels(compiler, kernels := folder / f"{name}.so")
        subprocess.run(
            [*compiler, f"-I{headers}", HERE / "prefill.c", kernels, "-o", folder / name],
            check=True,
        )
        commands.append(
            ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", processor, folder / name]
        )
    return commands


def write_case(engine, folder):
    """Writes the files that `prefill.c` reads."""
    build = loader.NativeLoader("native").folder(engine.model, engine.choice, EngineOptions())
    shutil.copytree(build, folder)
    config, program = engine.model.config, read_json(folder / "programs.json")["decoder"]
    attention, is_int8 = config.attention[0], bool(engine.loop.backend.kv_cache.scales)
    cache = [0, config.num_layers, 8, attention.num_kv_heads, attention.head_size, is_int8]
    sizes = [len(program["instructions"]), program["scratch_bytes"], *program["outputs"]]
    sizes += attention.num_heads, len(attention.rope.frequencies), len(TOKENS)
    cos, sin = rotation(np.arange(len(TOKENS)), attention.rope)
    integers = {
        "sizes": cache + sizes + CHUNKS,
        "tokens": TOKENS,
        "program": program["instructions"],
    }
    floats = {"cos": cos, "sin": sin, "gain": [attention.scale] * 37, "epsilon": config.norm_eps}
    for arrays, dtype in ((integers, np.int64), (floats, np.float32)):
        for name, values in arrays.items():
            np.array(values, dtype).tofile(folder / name)


@pytest.mark.parametrize(
    ("has_experts", "options"),
    [
        (False, {}),
        (False, {"kv_cache_dtype": "int8"}),
        (False, {"precision": "int4", "load_format": "dummy"}),
        (True, {"mask_token_id": MASK, "token_editing": False}),
    ],
)
@pytest.mark.slow
def test_arm_agrees_with_x86(uneven, arm_commands, tmp_path, has_experts, options):
    folder = GOLDENS / "llada2_moe" if has_experts else uneven
    engine = Engine.load(folder, backend="native", **options)
    expected = prefill(engine.loop.backend, TOKENS, CHUNKS, range(1, 9))
    write_case(engine, tmp_path / "case")
    dotprod, i8mm = (subprocess.check_output(each, cwd=tmp_path / "case") for each in arm_commands)
    assert dotprod == i8mm
    found = torch.frombuffer(bytearray(dotprod), dtype=torch.float32).view_as(expected)
    # Sums are grouped differently, so now and then an activation rounds to the next level.
    assert relative_error(found, expected, torch.median if has_experts else torch.max) < 0.04


def test_amx_gives_the_same_bits_as_vectors(uneven, tmp_path, monkeypatch):
    def hidden(cache_dir):
        kernels = library.load_set("avx2", cache_dir)
        monkeypatch.setattr(loader, "load_kernels", lambda cache: kernels)
        return prefill(backend_of(uneven), TOKENS, CHUNKS, range(1, 9)), kernels.functions

    expected, _ = hidden(None)
    monkeypatch.setenv("CC", f"{library.find_compiler()[0]} -include {HERE / 'amx_in_c.h'}")
    found, functions = hidden(tmp_path)
    assert ctypes.c_int64.in_dll(functions, "tile_multiplies").value
    assert torch.equal(found, expected)
