"""Training a denoiser, and resuming or refusing a convert job."""

import json
import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from filelock import FileLock

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.backends.torch.ops import TorchOps
from mercury_engines.convert.denoiser import job
from mercury_engines.convert.denoiser.batches import make_batch
from mercury_engines.convert.denoiser.collect import collect
from mercury_engines.models.denoiser import REVEALED, denoise
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from tests.support.checkpoints import random_prompts

PROMPTS = random_prompts([5] * 12)
RECIPE = job.Recipe(steps=2, block_size=3, answer_tokens=8, epochs=0.5)


class Killed(BaseException):
    pass


def examples_of(*arguments):
    return [example for _, finished in collect(*arguments) for example in finished]


def killed_at(task, done):
    def progress(name, count, total):
        if name.startswith(task) and count >= done:
            raise Killed

    return progress


def test_training_is_what_makes_drafts_good(converted, tmp_path):
    trained = json.loads((converted / "mercury.json").read_text())["training"]
    barely = job.Recipe(**trained["recipe"] | {"epochs": 0.01})
    untrained = job.convert(
        converted, random_prompts([6] * 120, seed=99), tmp_path / "out", barely, precision="fp32"
    )
    assert trained["held_out_tokens_per_step"] > 1.1 * untrained["held_out_tokens_per_step"]


def test_training_sees_what_drafting_will_see(converted):
    model, engine = Model(locate(converted)), Engine.load(converted, backend="torch")
    backend, seen = engine.loop.backend, {}
    original = backend.denoise
    backend.denoise = lambda spans, block: seen.setdefault(
        spans[0].num_cached, original(spans, block)
    )
    engine.generate([PROMPTS[0]], Sampling(max_new_tokens=20, temperature=0))

    (example,) = examples_of(engine, [PROMPTS[0]], model.denoiser.cache_layers, 20)
    anchors = [cached - len(PROMPTS[0]) for cached in seen]
    batch = make_batch(
        [(example, anchors)], model.config, model.denoiser, 0, random.Random(0), torch.device("cpu")
    )
    ops = TorchOps(
        {name: model.read(name) for name in model.shapes}, model.config.norm_eps, batch.attend
    )
    trained_on = denoise(ops, model.config, model.denoiser, batch.block)
    drafted_with = torch.cat([*seen.values()])
    # The two differ slightly, because examples are stored in bf16.
    assert (trained_on - drafted_with).norm() < 0.01 * drafted_with.norm()


def test_revealed_slots_show_the_answer_and_are_not_scored(converted):
    model = Model(locate(converted))
    (example,) = examples_of(Engine.load(converted), [PROMPTS[0]], model.denoiser.cache_layers, 8)
    batch = make_batch(
        [(example, [1])], model.config, model.denoiser, 1, random.Random(0), torch.device("cpu")
    )
    revealed = int((batch.block.states == REVEALED).sum())
    assert revealed in (1, 2)
    assert batch.block.tokens[:revealed].tolist() == example.tokens[7 : 7 + revealed].tolist()
    assert batch.scored.tolist() == list(range(revealed, 3))
    assert batch.top_ids[:, 0].tolist() == example.tokens[7 + revealed : 10].tolist()


def test_a_killed_conversion_resumes_to_the_same_bytes(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_ANSWER_SAVE_SECONDS", 0)
    monkeypatch.setattr(job, "_SAVE_SECONDS", 0)
    job.convert(llama, PROMPTS, tmp_path / "unbroken", RECIPE)
    monkeypatch.setattr("mercury_engines.convert.denoiser.collect._MAX_IN_FLIGHT", 4)

    output, answered, reports = tmp_path / "resumed", [], []
    monkeypatch.setattr(
        job,
        "collect",
        lambda engine, prompts, *rest: (
            answered.extend(map(list, prompts)) or collect(engine, prompts, *rest)
        ),
    )
    for progress in (killed_at("Writing", 5 * RECIPE.answer_tokens), killed_at("Training", 5)):
        with pytest.raises(Killed):
            job.convert(llama, PROMPTS, output, RECIPE, progress=progress)
        with pytest.raises(MercuryError):
            Engine.load(output)
    job.convert(llama, PROMPTS, output, RECIPE, progress=lambda *report: reports.append(report))

    assert answered[:10] == PROMPTS[:10]
    assert (
        0 < len(answered[10:]) <= 6
    )  # At least the first four were saved, and none is answered a third time.
    assert min(done for task, done, _ in reports if task.startswith("Training")) == 6
    assert {path.name for path in output.iterdir()} == {
        "base",
        "denoiser.safetensors",
        "mercury.json",
    }
    for name in ("denoiser.safetensors", "mercury.json"):
        assert (output / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
    assert Model(locate(output)).denoiser.steps == 2


def test_progress_moves_with_every_step_of_the_answers(llama, tmp_path):
    reports = []
    job.convert(llama, PROMPTS, tmp_path, RECIPE, progress=lambda *report: reports.append(report))
    done = [done for task, done, _ in reports if task.startswith("Writing")]
    assert done == sorted(done)
    assert (min(done) <= 10, done[-1]) == (True, 10 * RECIPE.answer_tokens)
    assert len(set(done)) >= RECIPE.answer_tokens


def test_a_finished_conversion_is_neither_repeated_nor_overwritten(llama, tmp_path):
    record = job.convert(llama, PROMPTS, tmp_path / "out", RECIPE)
    assert (
        job.convert(llama, PROMPTS, tmp_path / "out", RECIPE, progress=killed_at("", 0)) == record
    )
    with pytest.raises(MercuryError, match="already holds another"):
        job.convert(llama, PROMPTS, tmp_path / "out", replace(RECIPE, seed=1))


def test_changed_data_or_settings_are_never_mixed_into_earlier_work(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_SAVE_SECONDS", 0)
    with pytest.raises(Killed):
        job.convert(llama, PROMPTS, tmp_path / "out", RECIPE, progress=killed_at("Training", 1))
    with pytest.raises(MercuryError, match="another model, data"):
        job.convert(llama, PROMPTS[1:], tmp_path / "out", RECIPE)
    with pytest.raises(MercuryError, match="other settings"):
        job.convert(llama, PROMPTS, tmp_path / "out", replace(RECIPE, epochs=2))


def test_two_conversions_do_not_share_a_folder(llama, tmp_path):
    (tmp_path / "work").mkdir()
    with (
        FileLock(tmp_path / "work" / "lock"),
        pytest.raises(MercuryError, match="another conversion"),
    ):
        job.convert(llama, PROMPTS, tmp_path, RECIPE)


@pytest.mark.parametrize("name", ["notes.txt", "work/notes.txt"])
def test_a_folder_with_the_users_files_is_left_alone(llama, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(MercuryError, match="not empty"):
        job.convert(llama, PROMPTS, tmp_path, RECIPE)
    assert (tmp_path / name).read_text() == "mine"


def test_training_can_start_from_an_earlier_denoiser_and_lengthen_its_block(
    converted, llama, tmp_path
):
    trained = json.loads((converted / "mercury.json").read_text())["training"]
    barely = job.Recipe(**trained["recipe"] | {"epochs": 0.01, "block_size": 5})
    prompts = random_prompts([6] * 120, seed=99)
    record = job.convert(converted, prompts, tmp_path / "out", barely, start_from=converted)
    assert record["started_from"] == Model(locate(converted)).fingerprint
    assert record["held_out_tokens_per_step"] > 0.95 * trained["held_out_tokens_per_step"]
    for base, earlier, cause in (
        (llama, converted, "another base"),
        (converted, llama, "no denoiser"),
    ):
        with pytest.raises(MercuryError, match=cause):
            job.convert(base, PROMPTS, tmp_path / "other", RECIPE, start_from=earlier)


@pytest.mark.parametrize(("threads", "expected"), [(None, 2), (3, 3)])
def test_training_takes_the_threads_asked_for_or_else_torchs_and_leaves_them_as_they_were(
    llama, tmp_path, monkeypatch, request, threads, expected
):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr("mercury_engines.convert.threads.usable_cores", lambda: 4)
    torch.set_num_threads(2)
    seen = {}

    def progress(task, done, total):
        seen[task] = torch.get_num_threads()

    job.convert(llama, PROMPTS, tmp_path / "out", RECIPE, threads=threads, progress=progress)
    assert seen["Training the denoiser"] == expected
    assert seen["Writing answer tokens"] == seen["Measuring the yield"] == 1
    assert torch.get_num_threads() == 2
