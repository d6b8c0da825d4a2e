import json
from decimal import Decimal
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mercury_engines import MercuryError
from mercury_engines.benchmark.shapes import SHAPES
from mercury_serve.bench.evaluation import Evaluation
from mercury_serve.bench.scores import agreement, final_number, proportion, ratio
from mercury_serve.bench.tasks.catalogue import make_task
from mercury_serve.cli.main import app
from mercury_serve.config import Settings
from mercury_serve.control.calibration import Calibration
from mercury_serve.protocol.replica import Trial
from mercury_serve.replica.loading import load_engine
from mercury_serve.replica.profile import profile_of
from mercury_serve.text.datasets import PromptRow
from mercury_serve.text.model_text import ModelText
from tests.support.checkpoints import edit_json

VERSION_1 = Path(__file__).with_name("calibration_v1.json")


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7.", "7"),
        ("It costs $1,430.00", "1430"),
        ("5 #### -2 or 9", "-2"),
        ("from 10-12", "12"),
        ("none", None),
    ],
)
def test_the_final_number_is_found(text, number):
    assert final_number(text) == (number and Decimal(number))


def test_intervals_and_agreement_have_their_known_values():
    assert proportion([True] * 8 + [False] * 2) == pytest.approx((0.8, 0.490, 0.943), abs=1e-3)
    assert proportion([False] * 20) == pytest.approx((0, 0, 0.161), abs=1e-3)
    assert ratio([0, 2] * 50, [1] * 100) == pytest.approx((1, 0.8, 1.2), abs=0.03)
    assert [agreement(text, "a b c d") for text in ("a b c d", "a x c d", "")] == [1, 0.75, 0]


@pytest.mark.parametrize(
    ("right_at_high", "measure", "quality"), [(80, "accuracy", 0.5), (2, "agreement", 0.99)]
)
def test_accuracy_is_the_quality_measure_only_if_it_is_precise(right_at_high, measure, quality):
    def trials(right):
        return [Trial(str(int(row < right)), 10, 5, 1.0, 5, 5) for row in range(100)]

    rows = [PromptRow(text="?", answer="so #### 1")] * 100
    evaluation = Evaluation(
        {"high": trials(right_at_high), "low": trials(right_at_high // 2)}, make_task(rows)
    )
    assert (evaluation.task.name, evaluation.is_above_chance) == ("gsm8k", right_at_high == 80)
    assert evaluation.table()["high"]["score"]["value"] == right_at_high / 100
    assert (evaluation.measure.split()[0], evaluation.quality("low")) == (
        measure,
        pytest.approx(quality),
    )


def test_calibrating_drops_a_rung_that_saves_nothing_and_the_controller_reads_it(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(SHAPES["tiny"] | {"block_size": 32, "mask_token_id": 255})
    )
    # Each prompt fills one block. An answer that ended inside a block would also pay for some
    # positions past its end, and rounding would decide how many.
    rows = [{"text": "a" * 32}, {"question": "b" * 15}, {"text": "unused"}]
    (tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = Settings(model=str(tmp_path), load_format="dummy", cache_dir=tmp_path / "cache")
    engine = load_engine(settings, ModelText.load(settings))
    assert not profile_of(engine, settings).ladder.calibrated

    flags = f"--data {tmp_path}/d.jsonl --limit 2 --max-tokens 64 --ignore-eos --plot {tmp_path}/p.svg --json"
    command = f"eval {tmp_path} --load-format dummy --cache-dir {tmp_path}/cache --calibrate --presets {flags}"
    report = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)
    assert (report["rows"], report["task"], report["rungs"]["high"]["score"]["value"]) == (
        2,
        "agreement",
        1,
    )
    paces = {n: report["rungs"][n]["tokens_per_step"]["value"] for n in ("chat", "code", "long")}
    # A digit may take a step of its own.
    assert paces == pytest.approx({"chat": 32 / 8, "code": 32 / 12, "long": 32 / 15}, rel=0.1)
    assert "medium (saves nothing)" in (tmp_path / "p.svg").read_text()
    ladder = profile_of(engine, settings).ladder
    assert ladder.calibrated
    found = {rung: pace.tokens for rung, pace in ladder.paces.items()}
    assert found == pytest.approx({"high": 1, "low": 2, "instant": 4}, rel=0.15)
    assert (list(ladder.batch_paces), ladder.batch_size) == (list(found), 2)

    with pytest.raises(MercuryError, match="measured on other weights"):
        profile_of(engine, settings.model_copy(update={"calibration": VERSION_1}))


def test_a_calibration_of_format_1_round_trips(tmp_path):
    Calibration.read(VERSION_1).save(tmp_path / "again.json")
    again, stored = (json.loads(path.read_text()) for path in (tmp_path / "again.json", VERSION_1))
    for record in stored["rungs"].values():
        record |= {"length": 1, "in_batch": None}
    assert again == stored | {"batch_size": 1, "drafter": None, "draft_cost": None}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"rungs": {}}, "no rung high"),
        ({"rungs": {"high": {}}}, "rungs.high.tokens_per_step: Field required"),
        ({"max_sequences": 0}, "out of range"),
        ({"cost": {"positions": [4, 1], "seconds": [1, 1], "seconds_per_key": 0}}, "rising widths"),
    ],
)
def test_a_damaged_calibration_is_refused(tmp_path, changes, cause):
    (tmp_path / "c.json").write_bytes(VERSION_1.read_bytes())
    edit_json(tmp_path / "c.json", **changes)
    with pytest.raises(MercuryError, match=cause):
        Calibration.read(tmp_path / "c.json")


def test_a_rung_is_judged_by_finished_answers_alone_and_in_a_batch_with_paired_marks():
    def trials(tokens, steps, right=50):
        return [Trial(str(int(row < right)), tokens, steps, steps / 10, 5, 5) for row in range(100)]

    alone = {"high": trials(30, 10), "medium": trials(60, 12), "low": trials(30, 8, right=49)}
    task = make_task([PromptRow(text="?", answer="#### 1")] * 100)
    table = Evaluation(alone, task, dict.fromkeys(alone, trials(30, 30))).table()
    medium, low = table["medium"], table["low"]
    assert (medium["speed_up"] > 1.6, medium["length"], medium["kept"]) == (True, 2, False)
    assert (low["answer_speed_up"]["value"], low["in_a_batch"]["value"], low["kept"]) == (
        1.25,
        1,
        True,
    )
    assert -0.04 < low["score_change"]["low"] < low["score_change"]["value"] == -0.01


def test_a_draft_models_calibration_reaches_the_controller_and_the_simulator(
    tmp_path, llama, stranger
):
    flags = f"--limit 2 --max-tokens 8 --ignore-eos --plot {tmp_path}/p.svg --calibration {tmp_path}/c.json"
    command = f"eval {llama} --draft-model {llama} --calibrate {flags}"
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    profile = Calibration.read(tmp_path / "c.json").profile
    assert (profile.rungs[-1], profile.ladder.floor != "instant") == ("instant", True)
    assert profile.draft.ladder.quality == {"high": 1}
    settings = Settings(model=str(llama), draft_model=str(llama), calibration=tmp_path / "c.json")
    engine = load_engine(settings, ModelText.load(settings))
    assert profile_of(engine, settings).draft.ladder == profile.draft.ladder
    with pytest.raises(MercuryError, match="another draft model"):
        profile_of(engine, settings.model_copy(update={"draft_model": str(stranger)}))
