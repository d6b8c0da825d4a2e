"""LoRA adapters, checked against peft."""

import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from mercury_engines import Engine, MercuryError, RequestError, Sampling
from mercury_engines.state.request import EngineRequest
from tests.support.checkpoints import (
    edit_json,
    greedy_answer,
    oracle,
    random_prompts,
    write_adapter,
    write_checkpoint,
)
from tests.support.goldens import GOLDENS

(PROMPT,) = random_prompts([40])
NAMES = ["all", None, "qv"]


def greedy(adapter=None, tokens=12):
    return Sampling(max_new_tokens=tokens, temperature=0, adapter=adapter)


@pytest.fixture(scope="module")
def expected(llama, adapters):
    answers = [greedy_answer(adapters[1].get(name) or oracle(llama), PROMPT, 12) for name in NAMES]
    assert len({tuple(answer) for answer in answers}) == 3
    return answers


def mixed_batches(engine):
    """Returns a list that records which adapters each forward pass uses."""
    passes, forward = [], engine.loop.backend.forward
    engine.loop.backend.forward = lambda spans: (
        passes.append({span.adapter for span in spans}) or forward(spans)
    )
    return passes


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_two_adapters_and_the_base_share_passes_and_no_cache(llama, adapters, expected, backend):
    engine = Engine.load(llama, backend=backend, precision="fp32", adapter_dir=adapters[0])
    passes = mixed_batches(engine)
    assert engine.generate([PROMPT], greedy())[0].token_ids == expected[1]
    for cached in ([0, 32, 0], [32, 32, 32]):
        results = engine.generate([PROMPT] * 3, list(map(greedy, NAMES)))
        assert [result.token_ids for result in results] == expected
        assert [result.cached_tokens for result in results] == cached
    assert max(map(len, passes)) == 3


@pytest.mark.slow
def test_adapters_also_share_a_batch_in_replayed_cuda_graphs(llama, adapters, expected, gpu):
    engine = Engine.load(llama, precision="fp32", kernels="triton", adapter_dir=adapters[0])
    results = engine.generate([PROMPT] * 3, [greedy(name, 4) for name in NAMES])
    assert [result.token_ids for result in results] == [each[:4] for each in expected]


def test_no_more_than_max_adapters_run_at_once(llama, adapters, expected):
    engine = Engine.load(llama, precision="fp32", adapter_dir=adapters[0], max_adapters=1)
    passes = mixed_batches(engine)
    results = engine.generate([PROMPT] * 3, list(map(greedy, NAMES)))
    assert [result.token_ids for result in results] == expected
    assert max(len(each - {None}) for each in passes) == 1


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_a_merged_adapter_gives_the_same_tokens(llama, adapters, expected, backend):
    engine = Engine.load(
        llama, backend=backend, precision="fp32", merge_adapter=adapters[0] / "all"
    )
    assert engine.generate([PROMPT], greedy())[0].token_ids == expected[0]


def test_an_adapter_that_is_replaced_is_read_again_and_resumes_nothing_of_the_old(
    llama, adapters, expected, tmp_path
):
    engine = Engine.load(llama, backend="torch", adapter_dir=tmp_path)
    shutil.copytree(adapters[0] / "all", tmp_path / "live")
    assert engine.generate([PROMPT], greedy("live"))[0].token_ids == expected[0]
    engine.loop.add(EngineRequest("r", PROMPT, greedy("live")))
    engine.loop.step()
    record = engine.loop.abort("r")
    shutil.copytree(adapters[0] / "qv", tmp_path / "live", dirs_exist_ok=True)
    (result,) = engine.generate([PROMPT], greedy("live"))
    assert (result.token_ids, result.cached_tokens) == (expected[2], 0)
    with pytest.raises(RequestError, match="another model"):
        engine.loop.add(EngineRequest("r", PROMPT, greedy("live"), resume=record))


@pytest.mark.parametrize("family", ["dream", "sdar", "nemotron_labs_diffusion"])
def test_a_diffusion_model_answers_as_with_the_adapter_merged(family, tmp_path):
    weights, chance = load_file(GOLDENS / family / "model.safetensors"), torch.manual_seed(0)
    factors = {
        f"base_model.model.{name[:-7]}.lora_{side}.weight": torch.randn(shape, generator=chance) / 4
        for name, weight in weights.items()
        if name.endswith(("k_proj.weight", "up_proj.weight"))
        for side, shape in (("A", (2, weight.shape[1])), ("B", (len(weight), 2)))
    }
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 2}')
    options, prompt = {"backend": "torch", "precision": "fp32"}, list(range(5, 25))
    merged = Engine.load(GOLDENS / family, merge_adapter=tmp_path, **options)
    mixing = Engine.load(GOLDENS / family, adapters={"a": tmp_path}, **options)
    adapted, plain = mixing.generate([prompt] * 2, [greedy("a"), greedy()])
    assert merged.generate([prompt], greedy())[0].token_ids == adapted.token_ids != plain.token_ids


@pytest.mark.parametrize(
    ("base", "changes", "cause"),
    [
        ({"hidden_size": 32}, {"base_model_name_or_path": None}, "for another base: its factors"),
        ({"num_hidden_layers": 4}, {"base_model_name_or_path": None}, "layers.3.* another base"),
        ({"seed": 1}, {}, "it is for another base, "),
        (None, {"use_dora": True}, "it sets use_dora"),
        (None, {"peft_type": "IA3"}, "not LORA"),
        (None, {"lora_alpha": "big"}, "lora_alpha"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_at_the_start(
    llama, tmp_path, base, changes, cause
):
    other = write_checkpoint(tmp_path / "other", "llama", **base) if base else llama
    write_adapter(other, tmp_path / "a", target_modules=["q_proj"])
    edit_json(tmp_path / "a" / "adapter_config.json", **changes)
    for options in ({"adapters": {"a": tmp_path / "a"}}, {"merge_adapter": tmp_path / "a"}):
        with pytest.raises(MercuryError, match=cause):
            Engine.load(llama, backend="torch", **options)


def test_an_adapter_is_read_only_once_its_copy_is_whole(llama, adapters, tmp_path):
    folder, models = adapters
    whole = (folder / "qv" / "adapter_model.safetensors").read_bytes()
    engine = Engine.load(llama, backend="torch", adapter_dir=tmp_path)
    weights = shutil.copytree(folder / "qv", tmp_path / "new") / "adapter_model.safetensors"
    weights.write_bytes(whole[:-400] + bytes(400))  # Like a copy that reserves its size first.
    threading.Timer(0.3, weights.write_bytes, [whole]).start()
    (result,) = engine.generate([PROMPT], greedy("new"))
    assert result.token_ids == greedy_answer(models["qv"], PROMPT, len(result.token_ids))
    assert (
        engine.loop.adapter("new").digest
        == Engine.load(llama, backend="torch", adapter_dir=folder).loop.adapter("qv").digest
    )
