"""Training a model into a block diffusion decoder, and resuming or refusing that job."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import torch

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.convert.block.batches import GroupBatch, Masking
from mercury_engines.convert.block.examples import Demonstration, Lesson, grouped, shared_out
from mercury_engines.convert.block.ladder import find_thresholds
from mercury_engines.convert.block.student import Student
from mercury_engines.engine import Result
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_engines.optimize.job import QuantTarget, optimize
from mercury_engines.progress import silent
from tests.engines.convert.denoiser.test_convert import Killed, killed_at
from tests.support.checkpoints import MASK, write_checkpoint
from tests.support.counting import COUNTING, counting_job
from tests.support.goldens import GOLDENS

CPU = torch.device("cpu")
FEW = COUNTING[:20]
UNANSWERED = [lesson._replace(answer=None) for lesson in FEW]
GREEDY = Sampling(max_new_tokens=40, temperature=0)


def manifest(folder):
    return json.loads((folder / "mercury.json").read_text())


def test_training_raises_agreement_and_the_ladder_takes_ever_fewer_steps(diffusion):
    record = manifest(diffusion)["training"]
    assert record["same_token_before"] < 0.1 < 0.8 < record["same_token_after"]
    assert (record["prompts"], record["held_out_prompts"]) == (72, 8)
    steps = [row["steps_per_32_tokens"] for row in record["ladder"].values()]
    assert steps == sorted(steps, reverse=True)
    assert steps[0] == 32 > 2 * steps[-1]
    assert sorted(path.name for path in diffusion.iterdir()) == [
        "base",
        "diffusion.safetensors",
        "mercury.json",
    ]


@pytest.mark.parametrize("order", ["left_first", "random"])
def test_training_sees_what_serving_will_see(diffusion, monkeypatch, order):
    """Whatever the block holds, a served row has the logits of the row that is trained for it."""
    monkeypatch.setattr("mercury_engines.convert.block.student._has_fast_bf16", lambda _: False)
    monkeypatch.setattr("mercury_engines.convert.block.batches._PARTLY_FILLED", 0.8)
    model, prompt = Model(locate(diffusion)), COUNTING[0].prompt
    engine, rows = Engine.load(model, backend="torch", precision="fp32"), []
    update = engine.loop.method.update

    def recording(work, hidden, sampled):
        span, logits = work.span, engine.loop.backend.head(hidden)
        filled = {p: t for p, t in zip(span.positions, span.tokens, strict=True) if t != MASK}
        first = span.positions[work.logit_rows[0]] + 1
        for row, own in zip(work.logit_rows, logits, strict=True):
            ahead = frozenset(at for at in filled if at > first)
            rows.append(((first, span.positions[row] + 1, ahead), filled, own))
        return update(work, hidden, sampled)

    engine.loop.method.update = recording
    (result,) = engine.generate([prompt], replace(GREEDY, order=order, threshold=1.0))
    # A row that saw a token which was then masked again has no counterpart in training.
    text = dict(enumerate([*prompt, *result.token_ids]))
    served = {key: own for key, filled, own in rows if filled.items() <= text.items()}
    student = Student(Model(locate(diffusion / "base")), 16, model.trained, 0, CPU)
    group = [Demonstration.given(prompt, result.token_ids), Demonstration.given(*COUNTING[1])]
    compared = set()
    for seed in range(12):
        shape, rng = model.config.attention[0], random.Random(seed)
        batch = GroupBatch(group, Masking(MASK, 4), shape, rng, CPU)
        hidden, head = student.forward(batch)
        for key, logits in zip(rows_of_first(batch), head(hidden), strict=False):
            if key in served:
                torch.testing.assert_close(logits, served[key], atol=2e-4, rtol=0)
                compared.add((key[1] - key[0], bool(key[2])))
    assert compared >= {(0, False), (1, False), (3, False)}
    assert ((0, True) in compared) == (order == "random")


def rows_of_first(batch):
    """Yields for each scored row of the first example: its first mask, its target, and the tokens ahead."""
    shared, mask = batch.sizes[0], batch.masks[1]
    for row, distance in zip(batch.scored.tolist(), batch.distances.tolist(), strict=True):
        if row >= shared + len(mask):
            return
        target = int(batch.positions[row]) + 1
        first, seen = target - max(0, distance), (mask[row - shared] == 0).nonzero()[:, 0]
        filled = {int(batch.positions[key]) for key in seen if batch.tokens[key] != MASK}
        yield first, target, frozenset(at for at in filled if at > first)


@pytest.mark.parametrize(("task", "done"), [("Answering", 9), ("Training", 2), ("Finding", 1)])
def test_a_killed_job_resumes_to_the_same_weights(llama, tmp_path, monkeypatch, task, done):
    for module in ("teacher", "trainer"):
        monkeypatch.setattr(f"mercury_engines.convert.block.{module}._SAVE_SECONDS", 0)

    def run(name, progress):
        job = counting_job(llama, tmp_path / name, answer_tokens=6, job={"progress": progress})
        return job.run("data", lambda teacher: UNANSWERED)

    expected, reports = run("whole", silent), []
    with pytest.raises(Killed):
        run("killed", killed_at(task, done))
    with pytest.raises(MercuryError):
        Engine.load(tmp_path / "killed")
    assert run("killed", lambda *report: reports.append(report)) == expected
    assert manifest(tmp_path / "killed") == manifest(tmp_path / "whole")
    if task != "Finding":
        assert next(count for name, count, _ in reports if name == task) == done + 1
    assert run("killed", killed_at("", 0)) == expected


def test_a_given_answer_is_used_and_only_the_others_are_asked_of_the_teacher(llama, tmp_path):
    asked, plans = [], []

    def stop(plan, progress):
        plans.append(plan)
        raise Killed

    teacher = write_checkpoint(tmp_path / "teacher", "llama", seed=3)
    hooks = {"train": stop, "progress": lambda *report: asked.append(report)}
    job = counting_job(llama, tmp_path / "out", teacher=teacher, answer_tokens=5, job=hooks)
    with pytest.raises(Killed):
        job.run("data", lambda _: FEW[:12] + UNANSWERED[12:] + FEW[:3])
    assert {total for task, _, total in asked if task == "Answering"} == {8}
    engine = Engine.load(teacher, backend="torch", precision="fp32")
    own = engine.generate([each.prompt for each in FEW[12:]], replace(GREEDY, max_new_tokens=5))
    answers = [each.answer for each in FEW[:12]] + [result.token_ids for result in own]
    expected = {bytes(each.prompt): answer for each, answer in zip(FEW, answers, strict=True)}
    assert len(plans[0].examples) == 18
    for example in plans[0].examples:
        assert example.answer == expected[bytes(example.prompt)] == example.top_ids[:, 0].tolist()


def test_all_the_weights_can_be_trained_and_steps_set_the_default_pace(llama, tmp_path):
    record = counting_job(llama, tmp_path, rank=None, steps=10, learning_rate=0.01).run(
        "data", lambda _: FEW
    )
    base, trained = Model(locate(llama)), Model(locate(tmp_path))
    assert not any(torch.equal(base.read(name), trained.read(name).float()) for name in base.shapes)
    assert record["ladder"]["high"]["steps_per_32_tokens"] < 12
    sampling = Sampling(max_new_tokens=64, temperature=0, ignore_eos=True)
    engine = Engine.load(tmp_path, backend="torch")
    (usual, own) = engine.generate(
        [FEW[0].prompt] * 2, [sampling, replace(sampling, threshold=1.0)]
    )
    assert usual.steps <= 20
    assert own.steps == 64


def test_training_goes_on_from_an_earlier_conversion(llama, diffusion, tmp_path):
    record = counting_job(llama, tmp_path, earlier=diffusion, epochs=0.1).run("data", lambda _: FEW)
    assert min(record["same_token_before"], record["same_token_after"]) > 0.8
    assert record["started_from"] == Model(locate(diffusion)).fingerprint
    assert record["teacher_fingerprint"] == Model(locate(llama)).fingerprint


def test_a_higher_rank_keeps_what_was_learnt_and_trains_its_new_rows(llama, diffusion, tmp_path):
    job = counting_job(llama, tmp_path, earlier=diffusion, rank=24, learning_rate=1e-5)
    job.run("data", lambda _: FEW)
    before, after = (Model(locate(folder)).trained for folder in (diffusion, tmp_path))
    assert (before.rank, after.rank) == (16, 24)
    for name in (name for name in after.shapes if name.endswith(".up")):
        assert after.read(name)[16:].any()
        weight, zero = name.removesuffix(".up"), torch.zeros(())
        old, new = (each.updated(weight, zero) for each in (before, after))
        torch.testing.assert_close(new, old, atol=1e-3, rtol=0)


def test_a_converted_teacher_is_not_recorded_as_its_base(llama, diffusion, tmp_path):
    record = counting_job(llama, tmp_path, teacher=diffusion, epochs=0.1).run("data", lambda _: FEW)
    assert record["teacher_fingerprint"] == Model(locate(diffusion)).fingerprint


def test_what_cannot_be_trained_is_refused_before_any_work(
    llama, stranger, diffusion, converted, tmp_path
):
    other = shutil.copytree(llama, tmp_path / "other")
    (other / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    for cause, base, settings in (
        ("already a diffusion model", diffusion, {}),
        ("from left to right", llama, {"teacher": GOLDENS / "llada"}),
        ("cannot learn from other, because its eos_token", llama, {"teacher": other}),
        ("needs a folder that `convert --method block` wrote", llama, {"earlier": converted}),
        ("another base model", converted / "base", {"earlier": diffusion}),
        ("give --rank 16 or more", llama, {"earlier": diffusion, "rank": 4}),
        ("give --rank 16 or more", llama, {"earlier": diffusion, "rank": None}),
    ):
        with pytest.raises(MercuryError, match=cause):
            counting_job(base, tmp_path / "out", **settings).run("data", pytest.fail)
    assert not (tmp_path / "out").exists()
    with pytest.raises(MercuryError, match="at least 3 different prompts"):
        counting_job(llama, tmp_path / "out").run("data", lambda _: [Lesson([1, 2])] * 9)
    with pytest.raises(MercuryError, match="cannot be the mask"):
        counting_job(llama, tmp_path / "out").run("data", lambda _: [Lesson([1, MASK])])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda m: m["diffusion"].update(digest="0"), "not the file that was trained"),
        (lambda m: m["diffusion"]["thresholds"].pop("low"), "damaged"),
        (lambda m: m["diffusion"]["thresholds"].update(low=7), "from 0 to 1"),
        (lambda m: m["diffusion"].update(block_size=0), "from 1 to 32"),
        (lambda m: m["base"].update(fingerprint="0"), "trained for other weights"),
        (lambda m: m.update(format_version=3), "format version 3"),
    ],
)
def test_a_damaged_folder_is_refused(diffusion, tmp_path, damage, cause):
    folder, record = shutil.copytree(diffusion, tmp_path / "copy"), manifest(diffusion)
    damage(record)
    (folder / "mercury.json").write_text(json.dumps(record))
    with pytest.raises(MercuryError, match=cause):
        Engine.load(folder, backend="torch")


def test_an_optimized_copy_is_still_the_trained_diffusion_decoder(diffusion, tmp_path):
    prompts, model = [lesson.prompt for lesson in FEW[:4]], Model(locate(diffusion))
    optimize(model, prompts, tmp_path / "out", QuantTarget(precision="int8", answer_tokens=8))
    engine = Engine.load(tmp_path / "out", backend="torch")
    (result,) = engine.generate(
        [[*b"Go on: 3 k"]], replace(GREEDY, max_new_tokens=12, quality="low")
    )
    (expected,) = Engine.load(model, backend="torch").generate(
        [[*b"Go on: 3 k"]], replace(GREEDY, max_new_tokens=12, quality="low")
    )
    assert (engine.method, result.token_ids) == ("block", expected.token_ids)
    assert result.steps < 12
    assert Model(locate(engine.model.original.model)).fingerprint == model.fingerprint


def test_a_group_shares_a_system_prompt_and_every_example_is_in_one():
    examples = [Demonstration.given([system, 0, n], [1], 2) for system in (1, 2) for n in range(11)]
    examples += [Demonstration.given([system, 0, 0], [1], 2) for system in (3, 4, 5)]
    groups = grouped(examples, random.Random(0))
    systems = sorted([example.prompt[0] for example in group] for group in map(list, groups))
    assert list(map(sorted, systems)) == [[1] * 5, [1] * 6, [2] * 5, [2] * 6, [3, 4, 5]]
    assert sorted(e.prompt for group in groups for e in group) == sorted(e.prompt for e in examples)


def test_workers_share_a_steps_groups_by_their_work():
    groups = [[Demonstration.given([1], [2] * length)] for length in (10, 90, 30, 50)]
    assert shared_out(groups, 2) == [[1], [3, 2, 0]]
    assert shared_out(groups[:1], 2) == [[0], []]


@pytest.mark.parametrize("steps", [None, 14])
def test_each_rung_gets_the_threshold_of_its_share_of_steps(steps):
    def answer(threshold):
        return [Result([0] * 3200, round(100 * (4 + 20 * threshold)), "length", 0)]

    found = find_thresholds(answer, steps, silent)
    high = min(22, steps or 22)
    for rung, share in {"high": 1, "medium": 0.7, "low": 0.48, "instant": 0.38}.items():
        assert 4 + 20 * found[rung] == pytest.approx(share * high, abs=0.11)


def test_rungs_stay_apart_when_no_threshold_saves_their_share_of_steps():
    def answer(threshold):
        return [Result([0] * 3200, round(100 * (11 + 10 * threshold)), "length", 0)]

    found = find_thresholds(answer, None, silent)
    assert found == {"high": 0.9, "medium": 0.46, "low": 0.15, "instant": 0.0}
