"""DiffusionGemma's text model, checked against transformers."""

import json
import shutil
from itertools import count

import pytest
import torch

from mercury_engines import Engine, Sampling
from mercury_engines.backends.base import Span
from mercury_engines.methods.uniform import noise
from mercury_engines.models.config import read_config
from tests.support.checkpoints import VOCAB_SIZE, random_prompts
from tests.support.gemma import CANVAS
from tests.support.goldens import BACKENDS

PROMPTS = random_prompts([3, 21, 40])  # Shorter than the sliding window, longer, and several pages.


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("conditioned", [False, True])
def test_canvas_logits(gemma, backend, conditioned):
    folder, model = gemma
    runner = Engine.load(folder, backend=backend, precision="fp32").loop.backend
    (canvas,) = random_prompts([CANVAS], seed=1)
    earlier = 3 * torch.randn(CANVAS, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    added = runner.expected_embedding(earlier.softmax(dim=1)) * conditioned
    for prompt in PROMPTS:
        expected = model(
            input_ids=torch.tensor([prompt]),
            decoder_input_ids=torch.tensor([canvas]),
            self_conditioning_logits=earlier[None] if conditioned else None,
        ).logits[0]
        length = len(prompt) + CANVAS
        visible_until = [*range(1, len(prompt) + 1), *[length] * CANVAS]
        hidden = runner.forward(
            [Span(prompt + canvas, range(length), visible_until, [], 0, added)]
        ).hidden
        torch.testing.assert_close(runner.head(hidden[-CANVAS:]), expected, atol=2e-3, rtol=0)


def reference_answer(model, prompt, monkeypatch):
    """Runs transformers' own sampler with our noise, always drawing the likeliest token."""
    from transformers.models.diffusion_gemma import generation_diffusion_gemma as generation

    start, steps = len(prompt) - CANVAS, None

    def our_noise(sampler, batch_size, device):
        return torch.tensor([noise(5, start, next(steps), CANVAS, VOCAB_SIZE)])

    def next_canvas(*args, **kwargs):
        nonlocal start, steps
        start, steps = start + CANVAS, count()
        return prepare(*args, **kwargs)

    prepare = model._prepare_denoiser_inputs
    with monkeypatch.context() as patch:
        patch.setattr(model, "_prepare_denoiser_inputs", next_canvas)
        patch.setattr(generation.EntropyBoundSampler, "initialize_canvas", our_noise)
        patch.setattr(
            torch, "multinomial", lambda probs, num_samples: probs.argmax(-1, keepdim=True)
        )
        output = model.generate(
            torch.tensor([prompt]),
            max_new_tokens=2 * CANVAS,
            max_denoising_steps=6,
            eos_token_id=None,
        )
    return output.sequences[0, len(prompt) :].tolist()


@pytest.mark.parametrize("backend", BACKENDS)
def test_generations_alone_batched_and_from_a_warm_cache(gemma, backend, monkeypatch):
    folder, model = gemma
    expected = [reference_answer(model, prompt, monkeypatch) for prompt in PROMPTS]
    sampling = Sampling(
        max_new_tokens=2 * CANVAS, temperature=0, seed=5, steps_per_block=6, ignore_eos=True
    )
    engine = Engine.load(folder, backend=backend, precision="fp32", chunk_size=5)
    assert [engine.generate([prompt], sampling)[0].token_ids for prompt in PROMPTS] == expected
    batched = engine.generate(PROMPTS, sampling)
    assert [result.token_ids for result in batched] == expected
    assert [result.cached_tokens for result in batched] == [0, 16, 32]


def test_denoising_stops_early_once_the_canvas_stops_changing(gemma):
    engine = Engine.load(gemma[0], backend="torch", stop_token_ids=[])
    engine.loop.backend.head = lambda hidden: 30 * torch.eye(VOCAB_SIZE)[[7] * len(hidden)]
    (result,) = engine.generate([[1, 2]], Sampling(max_new_tokens=CANVAS))
    assert (result.token_ids, result.steps) == ([7] * CANVAS, 2)


def test_both_spellings_of_the_full_layers_shape_are_read(gemma, tmp_path):
    path = shutil.copy(gemma[0] / "config.json", tmp_path)
    config = json.loads((gemma[0] / "config.json").read_text())
    del config["text_config"]["per_layer_config"]
    config["text_config"] |= {"global_head_dim": 16, "num_global_key_value_heads": 1}
    with open(path, "w") as file:
        json.dump(config, file)
    assert read_config(tmp_path) == read_config(gemma[0])
    assert read_config(tmp_path).layer_heads == [(2, 8), (2, 8), (1, 16)]
