"""Every Triton kernel compiles for real GPUs, and fits in their shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SMALLEST_SHARED_MEMORY = 99 * 1024  # Bytes per thread block, on SM86 and SM89.
KERNELS = {
    "_attend", "attend", "_rms_norm", "_gate", "_rotate", "_transform", "_matmul",
    "_route", "_tile_by_expert", "_combine", "_floors", "_draw_tiles", "_draw_rows",
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "shared"), [(80, SMALLEST_SHARED_MEMORY), (90, 227 * 1024)])
def test_every_kernel_compiles_in_bf16_at_real_sizes(tmp_path, capability, shared):
    command = [sys.executable, Path(__file__).with_name("compile_all.py"), str(capability)]
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    kernels = json.loads(subprocess.check_output(command, env=variables))
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert all(kernel["bytes"] > 0 and kernel["shared"] <= shared for kernel in kernels)
