"""The manual: its tutorial works as written, and everything that it links to exists."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from mercury_engines.models.sources.source import locate

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
BUILD_OUTPUTS = {ROOT / "bench", ROOT / "build", ROOT / "dist"}
SOURCES = ("mercury_serve", "engines", "k8s", "cluster", "benchmarks", "examples")

FENCED_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
INLINE_CODE = re.compile(r"`[^`]*`")
LINK_TARGET = re.compile(r"\]\(([^)\s]+)[^)]*\)|^\[[^\]]+\]: +(\S+)", re.MULTILINE)


def files_under(top):
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith((".", "__pycache__"))
            and not name.endswith(".egg-info")
            and Path(folder, name) not in BUILD_OUTPUTS
        ]
        yield from (Path(folder, name) for name in names)


def pages_under(top):
    return sorted(path for path in files_under(top) if path.suffix == ".md")


def prose_of(page):
    return FENCED_BLOCK.sub("", page.read_text())


def anchors_of(page):
    """GitHub keeps a heading's letters, digits, hyphens and underscores, and numbers any repeats."""
    slugs = Counter()
    for heading in re.findall(r"^#{1,6} +(.+?) *$", prose_of(page), re.MULTILINE):
        text = re.sub(r"\]\([^)]*\)", "", heading)
        slugs[re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")] += 1
    return {f"{slug}-{i}" if i else slug for slug, count in slugs.items() for i in range(count)}


def relative_links_of(page):
    """Yields each link or image as it is written, the file that it names, and its anchor."""
    for inline, reference in LINK_TARGET.findall(INLINE_CODE.sub("", prose_of(page))):
        link = urlsplit(inline or reference)
        if not link.scheme and not link.netloc:
            target = (page.parent / unquote(link.path)).resolve() if link.path else page
            yield inline or reference, target, unquote(link.fragment)


def exists(target, anchor):
    if anchor and target.suffix == ".md":
        return target.is_file() and anchor in anchors_of(target)
    return target.exists()


def test_anchors_follow_githubs_rules(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# 1. `top_k`, [n-grams](a.md) & more\n## Use\n```sh\n# no\n```\n### Use\n")
    assert anchors_of(page) == {"1-top_k-n-grams--more", "use", "use-1"}


@pytest.mark.parametrize("page", pages_under(ROOT), ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_image_and_anchor_exists(page):
    broken = [
        written
        for written, target, anchor in relative_links_of(page)
        if not (target.is_relative_to(ROOT) and exists(target, anchor))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    listed = {index} | {target for _, target, _ in relative_links_of(index)}
    assert [page for page in pages_under(DOCS) if page not in listed] == []


def test_every_page_named_outside_the_manual_exists():
    files = [ROOT / "Makefile", *(path for top in SOURCES for path in files_under(ROOT / top))]
    named = [
        (str(path.relative_to(ROOT)), page, anchor)
        for path in files
        for page, anchor in re.findall(
            r"\b(docs/[\w/-]+\.md)(?:#([\w-]+))?", path.read_text(errors="ignore")
        )
    ]
    assert named
    assert [(by, page, at) for by, page, at in named if not exists(ROOT / page, at)] == []


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def in_background(script, ready_line, folder, environment):
    """Enters once `script` has printed `ready_line`, and ends it with Ctrl-C as the reader does."""
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            ["bash", "-c", f"exec {script}"],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        give_up = time.monotonic() + 240
        while ready_line not in log.read_text():
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < give_up, log.read_text()
            time.sleep(0.1)
        yield
        os.killpg(process.pid, signal.SIGINT)
        process.wait(60)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def outcome_of(reply):
    if "error" in reply:
        assert reply["error"]["code"] == "deadline_unreachable"
        return "refused"
    assert {"high", "medium", "low"} >= set(reply["denoising"]["steps_by_quality"]) != set()
    return {True: "met", False: "missed"}[reply["denoising"]["deadline_met"]]


@pytest.mark.default_model
@pytest.mark.skipif(not shutil.which("curl"), reason="the tutorial needs curl")
def test_the_tutorial_works_as_written(tmp_path):
    locate("mercury-mini")
    page = re.sub(r"\b8000\b", str(free_port()), (DOCS / "tutorial.md").read_text())
    blocks = {}
    for language, body in FENCED_BLOCK.findall(page):
        blocks.setdefault(language, []).append(body)
    # Unpacking fails if the page gains a block that this test does not check.
    install, serve, ask, stream, generous, tight, serve_diffusion, watch, batch, show_answers = (
        blocks["sh"]
    )
    ready_line, _shortened_stream, shown_frames, shown_answers = blocks["text"]
    (shown_denoising,) = blocks["json"]

    # The tests already run in an installation, so putting it on PATH stands in for the first block.
    assert install == "make install\nsource .venv/bin/activate\n"
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "no_proxy": "127.0.0.1",
        # These two only save time on a machine that is running other tests.
        "MERCURY_SELF_CHECK": "false",
        "MERCURY_THREADS": "1",
    }

    def run(script):
        command = ["bash", "-e", "-o", "pipefail", "-c", script]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    with in_background(serve, ready_line, tmp_path, environment):
        reply = json.loads(run(ask))
        answer = reply["choices"][0]["message"]["content"]
        assert answer == "The capital of France is Paris."
        assert reply["denoising"].keys() == json.loads(shown_denoising).keys()
        assert reply["denoising"]["steps"] <= reply["usage"]["completion_tokens"] == 8

        *events, end = re.findall(r"^data: (.*)$", run(stream), re.MULTILINE)
        chunks = [json.loads(event) for event in events]
        assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == answer
        assert "denoising" in chunks[-1]
        assert end == "[DONE]"

        denoising = json.loads(run(generous))["denoising"]
        assert denoising["deadline_met"] is True
        assert list(denoising["steps_by_quality"]) == ["high"]

        # The outcome depends on the machine, but must be one of those that the page describes.
        began = time.monotonic()
        if outcome_of(json.loads(run(tight))) == "missed":
            assert time.monotonic() - began > 0.25
        # No machine writes 128 tokens in 30 ms on one thread.
        hopeless = tight.replace('"deadline_ms": 250', '"deadline_ms": 30, "ignore_eos": true')
        assert outcome_of(json.loads(run(hopeless))) != "met"

    (tmp_path / "examples").symlink_to(DOCS.parent / "examples")
    ready_line = ready_line.replace("mercury-mini", "mercury-diffusion")
    with in_background(serve_diffusion, ready_line, tmp_path, environment):
        frames = run(watch).splitlines()
    # Another processor may round otherwise, so the steps need not be the page's.
    assert "▒" in frames[0]
    assert "7 working days" in frames[-1]
    assert "7 working days" in shown_frames.splitlines()[-1]

    assert re.search(r"^rows generated +3$", run(batch), re.MULTILINE)
    assert run(show_answers) == shown_answers
    assert (tmp_path / "answers.csv.mercury").is_dir()
