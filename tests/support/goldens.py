"""The tiny checkpoints in tests/goldens, with the reference implementations' outputs."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from mercury_engines import Engine, Sampling
from mercury_engines.backends.base import Span

GOLDENS = Path(__file__).parents[1] / "goldens"
FAMILIES = sorted(path.parent.name for path in GOLDENS.glob("*/cases.json"))
DENSE = [family for family in FAMILIES if "moe" not in family]
BACKENDS = ["torch", "onnxruntime"]
MASK = 250
METHODS = {"a2d_qwen3_mdlm": "masked", "a2d_qwen3_bd3lm": "block"}  # Their files are alike.
EDITING = {"llada2_moe": False}  # So are LLaDA2.0's and LLaDA2.1's.


def cases_of(family):
    return json.loads((GOLDENS / family / "cases.json").read_text())


def load_golden(family, backend="torch", **options):
    cases = cases_of(family)
    ids = {name: cases[name] for name in ("mask_token_id", "stop_token_ids")}
    ids |= {"method": METHODS.get(family), "token_editing": EDITING.get(family)}
    return Engine.load(GOLDENS / family, backend=backend, **{"precision": "fp32"} | ids | options)


def generations(family):
    cases = cases_of(family)["generate"]
    return (
        [c["prompt_ids"] for c in cases],
        [Sampling(**c["sampler"]) for c in cases],
        [c["output_ids"] for c in cases],
    )


def stored_logits(family):
    """The forward cases as spans, and all their logits."""
    cases, stored = cases_of(family)["forward"], load_file(GOLDENS / family / "logits.safetensors")
    spans = [Span(c["input_ids"], c["position_ids"], c["visible_until"], [], 0) for c in cases]
    return spans, torch.cat([stored[c["name"]] for c in cases])


def check_logits(engine, family):
    runner, (spans, expected) = engine.loop.backend, stored_logits(family)
    alone = torch.cat([runner.forward([span]).hidden for span in spans])
    for hidden in (alone, runner.forward(spans).hidden):
        found = runner.head(hidden).cpu()
        torch.testing.assert_close(found, expected, atol=cases_of(family)["logits_atol"], rtol=0)


def check_generations(engine, family):
    prompts, settings, expected = generations(family)
    alone = [engine.generate([p], s)[0] for p, s in zip(prompts, settings, strict=True)]
    assert [result.token_ids for result in alone] == expected
    assert [result.token_ids for result in engine.generate(prompts, settings)] == expected


def median_error(engine, family):
    """The median, since rounding may send a row to another expert."""
    runner, (spans, expected) = engine.loop.backend, stored_logits(family)
    found = runner.head(runner.forward(spans).hidden).cpu()
    return ((found - expected).norm(dim=1) / expected.norm(dim=1)).median()
