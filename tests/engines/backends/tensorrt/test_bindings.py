"""The attention plugin against the Python half of data-centre TensorRT."""

import json
import os
import subprocess
import sys
from importlib import util
from pathlib import Path

import pytest

LIBRARIES = ("nvinfer", "nvinfer_plugin", "nvonnxparser")
SYMBOLS = (
    "createInferBuilder_INTERNAL", "createInferRefitter_INTERNAL", "createInferRuntime_INTERNAL",
    "createNvOnnxParserRefitter_INTERNAL", "createNvOnnxParser_INTERNAL", "getBuilderPluginRegistry",
    "getNvOnnxParserVersion", "getPluginRegistry", "initLibNvInferPlugins",
)  # fmt: skip


@pytest.mark.slow
@pytest.mark.skipif(
    not util.find_spec("tensorrt_bindings"), reason="NVIDIA has no wheel for this platform"
)
def test_nvidias_package_registers_the_plugin_and_takes_its_launch(tmp_path):
    # The bindings load only if something defines these symbols. None of them is called.
    (tmp_path / "empty.c").write_text("".join(f"void {name}(void) {{}}\n" for name in SYMBOLS))
    for name in LIBRARIES:
        command = ["cc", "-shared", "-fPIC", "empty.c", "-o", f"lib{name}.so.11"]
        subprocess.run(command, cwd=tmp_path, check=True)
    attributes = {
        "scale": 0.09,
        "kv_heads": 8,
        "group": 4,
        "head_size": 128,
        "programs": 64,
        "capability": 90,
    }
    variables = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_CACHE_DIR"), str(tmp_path))
    variables["TRITON_INTERPRET"] = "0"
    script = Path(__file__).with_name("register_plugin.py")
    printed = subprocess.check_output(
        [sys.executable, script, "320", json.dumps(attributes)], env=os.environ | variables
    )
    launch = json.loads(printed.splitlines()[-1])
    assert 0 < launch.pop("shared_mem") <= 48 * 1024
    assert launch == {
        "grid_x": 8, "grid_y": 320 * 4 // 16 + 256, "grid_z": 1, "block_x": 128, "block_y": 1, "block_z": 1,
        "integers": [64], "output": "BF16", "has_kernel": True,
    }  # fmt: skip
