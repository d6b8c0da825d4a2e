"""Published DFlash and DSpark drafters, against what their authors' code computes from the same files."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.drafters.dflash import DFlashDrafter
from mercury_engines.models.dflash import sequential_outputs
from mercury_engines.sample.table import CONFIDENCE, TOKEN
from mercury_engines.state.request import EngineRequest
from tests.support.checkpoints import edit_json, random_prompts, write_checkpoint
from tests.support.drafters import write_drafter
from tests.support.goldens import GOLDENS
from tests.support.scripted import all_pages_are_back, run_to_end, tokens_of

FOLDER = GOLDENS / "drafters"
LAYOUTS = ["z-lab", "z-lab-sliding", "z-lab-sliding-both-ways", "deepspec", "speculators"]
EXPECTED = load_file(FOLDER / "expected.safetensors")
PROMPT, ANSWER = EXPECTED["prompt"].tolist(), EXPECTED["answer"].tolist()
GREEDY = Sampling(temperature=0, max_new_tokens=len(ANSWER))
EXACT = {"backend": "torch", "precision": "fp32"}


def load(drafter, **options):
    return Engine.load(FOLDER / "target", draft_model=FOLDER / drafter, **options)


@pytest.fixture
def rounds(monkeypatch):
    """Makes the drafter run in every step, and records what it drew, by the position of each block."""
    seen, read_out = {}, DFlashDrafter._read_out

    def reading_out(self, works, states):
        logits = self._backend.draft_head(states.flatten(0, 1)).unflatten(0, states.shape[:2])
        parts = {"logits": logits}
        if sequential_outputs(self._config):
            table = self._draw_in_turn(works, states)
            parts |= {"tokens": table[..., TOKEN].long(), "confidence": table[..., CONFIDENCE]}
        for row, work in enumerate(works):
            seen[len(work.sequence.tokens) - 1] = {
                name: own[row].cpu() for name, own in parts.items()
            }
        read_out(self, works, states)

    monkeypatch.setattr(DFlashDrafter, "_gain", lambda self, work: 1.0)
    monkeypatch.setattr(DFlashDrafter, "_read_out", reading_out)
    return seen


def pairs(rounds, layout, part):
    keys = {at: f"{layout}.{part}.{at}" for at in rounds}
    found = [(rounds[at][part], EXPECTED[key]) for at, key in keys.items() if key in EXPECTED]
    return [(own, expected[: len(own)]) for own, expected in found]


def assert_like_the_authors(rounds, layout, least=5):
    assert len(pairs(rounds, layout, "logits")) >= least
    for part in ("logits", "tokens", "confidence"):
        for own, expected in (
            pairs(rounds, layout, part) if f"{layout}.{part}.21" in EXPECTED else ()
        ):
            torch.testing.assert_close(own, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_round_has_the_authors_logits_although_drafts_are_rejected(layout, rounds):
    (result,) = load(layout, chunk_size=8, **EXACT).generate([PROMPT], GREEDY)
    assert result.token_ids == ANSWER
    assert_like_the_authors(rounds, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_native_kernels_draft_nearly_the_same_in_int8(layout, rounds):
    engine = load(layout, self_check=True)
    assert engine.backend == "native"
    engine.generate([PROMPT + ANSWER[:3]], Sampling(temperature=0, max_new_tokens=6))
    own, expected = pairs(rounds, layout, "logits")[0]
    assert (own - expected).norm() / expected.norm() < 0.1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("layout", LAYOUTS[1:4])
def test_the_triton_kernels_give_the_authors_logits(layout, rounds, gpu):
    engine = load(layout, kernels="triton", precision="fp32", kv_cache_tokens=64)
    engine.generate([PROMPT], Sampling(temperature=0, max_new_tokens=6))
    assert_like_the_authors(rounds, layout, least=3)
    assert gpu.replays


def test_its_keys_follow_the_prefix_cache_preemption_and_failover(rounds):
    engine, other = load("z-lab", **EXACT), load("z-lab", **EXACT)
    engine.generate([[*PROMPT[:16], 1, 2]], GREEDY)
    rounds.clear()
    loop = engine.loop
    sequence = loop.add(EngineRequest("a", PROMPT, GREEDY))
    tokens = tokens_of(loop.step() + loop.step())
    assert sequence.cached_prompt_tokens == 16
    loop.scheduler._preempt(sequence)
    tokens += tokens_of(loop.step() + loop.step())
    other.loop.add(EngineRequest("a", PROMPT, GREEDY, resume=loop.abort("a")))
    assert tokens + tokens_of(run_to_end(other.loop)["a"]) == ANSWER
    assert_like_the_authors(rounds, "z-lab")
    assert all_pages_are_back(loop)


@pytest.mark.parametrize("layout", ["z-lab", "speculators"])
@pytest.mark.parametrize("options", [EXACT, {}], ids=["torch", "native"])
def test_sampled_answers_are_the_targets_own(layout, options, rounds):
    prompts = [[token % 63 for token in prompt] for prompt in random_prompts([5, 30, 17])]
    settings = [
        Sampling(seed=seed, max_new_tokens=24, presence_penalty=seed / 2) for seed in range(3)
    ]
    plain = Engine.load(FOLDER / "target", method="autoregressive", **options)
    expected = [result.token_ids for result in plain.generate(prompts, settings)]
    assert [r.token_ids for r in load(layout, **options).generate(prompts, settings)] == expected
    assert rounds


def test_lower_rungs_accept_its_near_misses_and_it_never_writes_alone(rounds):
    engine, sampling = load("deepspec", **EXACT), {"temperature": 0, "max_new_tokens": 60}
    high, low = (
        engine.generate([PROMPT], Sampling(quality=rung, **sampling))[0]
        for rung in ("high", "instant")
    )
    assert low.tokens_by_quality == {"low": 60}
    assert low.token_ids != high.token_ids


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("mistral", {"sliding_window": 8}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
@pytest.mark.parametrize("options", [EXACT, {}], ids=["torch", "native"])
def test_mistral_and_qwen3_moe_take_a_drafter(tmp_path, family, sizes, options, rounds):
    target = write_checkpoint(tmp_path / "target", family, head_dim=16, **sizes)
    drafter, prompts = write_drafter(target, tmp_path / "drafter", []), random_prompts([20])
    expected = Engine.load(target, method="autoregressive", **options).generate(prompts, GREEDY)
    found = Engine.load(target, draft_model=drafter, self_check=True, **options).generate(
        prompts, GREEDY
    )
    assert found[0].token_ids == expected[0].token_ids
    assert rounds


@pytest.mark.parametrize(
    ("layout", "changes", "cause"),
    [
        ("z-lab", {"num_target_layers": 36}, "another model: its num_target_layers is 36"),
        ("z-lab", {"hidden_size": 64}, "another model: its hidden_size is 64"),
        ("deepspec", {"vocab_size": 128}, "another model: its vocab_size is 128"),
        ("speculators", {"aux_hidden_state_layer_ids": [2, 9]}, "a layer beyond the 5"),
        ("z-lab", {"selector_rank": 8}, "selector_rank 8 is not supported"),
        ("z-lab", {"output_multiplier": 0.5}, "output_multiplier 0.5 is not supported"),
        ("deepspec", {"markov_head_type": "rnn"}, "markov_head_type 'rnn' is not supported"),
        ("speculators", {"speculators_model_type": "eagle3"}, "type 'eagle3' is not supported"),
        ("z-lab", {"architectures": ["DFlash2DraftModel"]}, "'DFlash2DraftModel' is not supported"),
        ("deepspec", {"enable_confidence_head": False}, "has the tensor confidence_head.proj.bias"),
        ("deepspec", {"mask_token_id": None}, "lacks the key 'mask_token_id'"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_by_name(tmp_path, layout, changes, cause):
    edit_json(shutil.copytree(FOLDER / layout, tmp_path / "d") / "config.json", **changes)
    with pytest.raises(MercuryError, match=cause):
        load(tmp_path / "d", **EXACT)


def test_a_smaller_vocabulary_needs_its_offsets(tmp_path):
    path = shutil.copytree(FOLDER / "speculators", tmp_path / "d") / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(path).items() if name != "d2t"}, path)
    with pytest.raises(MercuryError, match="lacks the tensor d2t"):
        load(tmp_path / "d", **EXACT)


def test_what_cannot_run_a_drafter_says_so():
    with pytest.raises(MercuryError, match="does not run a DFlash or DSpark drafter"):
        load("z-lab", backend="onnxruntime")
    with pytest.raises(MercuryError, match="name this one with draft_model"):
        Engine.load(FOLDER / "z-lab")
    with pytest.raises(MercuryError, match="served model is a diffusion model"):
        Engine.load(GOLDENS / "sdar", draft_model=FOLDER / "z-lab")
    assert load("z-lab", precision="fp32").backend == "torch"


def test_z_labs_layers_are_spread_over_the_target_if_none_are_named(tmp_path):
    config = json.loads((FOLDER / "z-lab-sliding" / "config.json").read_text())
    del config["dflash_config"]["target_layer_ids"]
    folder = shutil.copytree(FOLDER / "z-lab-sliding", tmp_path / "d")
    (folder / "config.json").write_text(json.dumps(config))
    assert load(folder, **EXACT).model.config.dflash.target_states == (2, 3)
