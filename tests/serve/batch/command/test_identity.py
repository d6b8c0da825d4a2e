"""A job resumes under any change that cannot alter an answer, and under no other."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from mercury_engines import MercuryError
from mercury_serve.config import Settings
from tests.support.batch_jobs import Echo, job_for, mercury
from tests.support.checkpoints import edit_json, write_checkpoint

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture
def run(llama, adapters, tmp_path, monkeypatch):
    """Begins a job whose settings name many files, and returns a function that resumes it."""
    monkeypatch.chdir(tmp_path)
    for name in ("model", "draft"):
        shutil.copytree(llama, name)
    shutil.copytree(adapters[0] / "qv", "adapter")
    Path("in.csv").write_text("prompt\na\nb\n")
    Path("chat.jinja").write_text(TEMPLATE)
    Path("hook.py").write_text("def check(text, place): return False")
    begun = {
        "model": "./model",
        "draft_model": "./draft",
        "chat_template": "chat.jinja",
        "adapters": {"tuned": "adapter"},
        "content_filter": {"hook": "hook.py:check"},
    }

    def run(limit=None, **changes):
        return job_for("in.csv", "out.csv", Settings(**begun | changes)).run(Echo(limit))[0]

    with pytest.raises(KeyboardInterrupt):
        run(limit=1)
    return run


def nudge(path):
    """Changes one weight that a fingerprint does not sample."""
    tensors = load_file(path)
    largest = max(tensors.values(), key=lambda tensor: tensor.numel()).view(-1)
    largest[len(largest) // 4] += 1
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda: nudge("model/model.safetensors"), "weights"),
        (lambda: edit_json(Path("model/config.json"), eos_token_id=[3]), "weights"),
        (lambda: nudge("draft/model.safetensors"), "draft_model"),
        (lambda: nudge("adapter/adapter_model.safetensors"), "adapters"),
        (lambda: edit_json(Path("adapter/adapter_config.json"), lora_alpha=99), "adapters"),
        (lambda: Path("chat.jinja").write_text(f"Q: {TEMPLATE}"), "chat_template"),
        (lambda: Path("hook.py").write_text("check = max"), "content_filter hook"),
    ],
)
def test_a_file_that_changed_under_the_same_name_stops_a_resume(run, edit, cause):
    edit()
    with pytest.raises(MercuryError, match=f"another (model, )?{cause};"):
        run()


def test_a_setting_that_can_change_an_answer_stops_a_resume(run):
    for changes, cause in (
        ({"draft_model": "none"}, "draft_model"),
        ({"seed": 0}, "seed setting"),
        ({"default_chat_template_kwargs": {"tone": "dry"}}, "default_chat_template_kwargs"),
        ({"sampling_defaults": {"top_k": 2}}, "sampling_defaults"),
        ({"kv_cache_dtype": "int8"}, "kv_cache_dtype"),
        ({"kv_cache_tokens": 32}, "context length"),
        ({"device": "cpu"}, "device"),
        ({"kernels": "plain"}, "kernels"),
        ({"max_body_bytes": 99}, "max_body_bytes"),
        ({"content_filter": {"hook": "hook.py:check", "words": ["x"]}}, "content_filter"),
    ):
        with pytest.raises(MercuryError, match=f"another {cause};"):
            run(**changes)


def test_files_may_move_and_the_machines_settings_may_change(run):
    for name in ("model", "draft", "adapter"):
        Path(name).rename(f"moved-{name}")
    counts = run(
        model="./moved-model",
        draft_model="./moved-draft",
        adapters={"tuned": "moved-adapter"},
        chat_template=TEMPLATE,
        served_model_aliases=["other"],
        threads=3,
        max_sequences=2,
        kv_cache_tokens=2**16,
        max_replicas=4,
        min_quality="low",
        cache_dir="cache",
        log_format="json",
        self_check=False,
    )
    assert (counts["rows_reused"], counts["rows_generated"]) == (1, 1)


def test_a_job_runs_in_int4_on_a_model_that_is_not_quantised(tmp_path):
    model = write_checkpoint(tmp_path / "model", "llama", num_hidden_layers=1)
    (tmp_path / "in.csv").write_text("prompt\na\nb\n")
    flags = ("--model", model, "--precision", "int4", "--max-tokens", 2, "--lite", "--json")
    done = mercury("batch", tmp_path / "in.csv", tmp_path / "out.csv", *flags)
    assert json.loads(done.stdout)["rows_generated"] == 2
    assert "in int4" in done.stderr
