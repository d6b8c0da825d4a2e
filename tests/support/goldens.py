"""The tiny checkpoints in tests/goldens, with the reference implementations' outputs."""

import json
from pathlib import Path

from mercury_engines import Engine

GOLDENS = Path(__file__).parents[1] / "goldens"
FAMILIES = sorted(path.parent.name for path in GOLDENS.glob("*/cases.json"))
BACKENDS = ["torch", "onnxruntime"]
MASK = 250


def cases_of(family):
    return json.loads((GOLDENS / family / "cases.json").read_text())


def load_golden(family, backend="torch", **options):
    cases = cases_of(family)
    ids = {name: cases[name] for name in ("mask_token_id", "stop_token_ids")}
    return Engine.load(GOLDENS / family, backend=backend, **{"precision": "fp32"} | ids | options)
