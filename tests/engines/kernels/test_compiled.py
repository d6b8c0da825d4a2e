import json
import os
import subprocess
import sys
from pathlib import Path

SMALLEST_SHARED_MEMORY = 99 * 1024  # Of a block, on SM86 and SM89.


def test_every_kernel_compiles_for_sm90_in_bf16_at_real_sizes(tmp_path):
    script = Path(__file__).with_name("compile_all.py")
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    kernels = json.loads(subprocess.check_output([sys.executable, script, "90"], env=variables))
    names = {"_attend", "_merge", "_rms_norm", "_rotate", "_grouped_linear", "_noisy_argmax"}
    assert {kernel["name"] for kernel in kernels} == names
    assert all(k["bytes"] > 0 and k["shared"] <= SMALLEST_SHARED_MEMORY for k in kernels)
