"""Memory figures for docs/benchmarks/memory.md. Each part runs on its own.

python -m benchmarks.memory precisions support.jsonl mixed.jsonl --folders int4 mixed
python -m benchmarks.memory cache support.jsonl
python -m benchmarks.memory context
python -m benchmarks.memory small support.jsonl
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from mercury_serve.text.datasets import read_rows

CLIENTS = 32
ROWS, LONGEST_PROMPT = 24, 400
PROFILE = Path(__file__).parents[1] / "examples" / "small-device.yaml"
TINY = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 8192,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192},
}


def megabytes(field: str, pid: int | str = "self") -> float:
    return 1024e-6 * int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0])


def precisions(paths: list[Path], folders: list[str]) -> None:
    """What `mercury eval` reports, with fp32's answers made only once, on the back end that runs all."""
    from mercury_engines import Engine, Sampling
    from mercury_engines.progress import silent
    from mercury_serve.config import Settings
    from mercury_serve.replica.evaluation import Baseline, sizes
    from mercury_serve.text.model_text import ModelText

    text, greedy = ModelText.load(Settings()), Sampling(max_new_tokens=64, temperature=0)
    cases = [("mercury-mini", "auto"), ("mercury-mini", "int8"), *((f, "auto") for f in folders)]
    for path in paths:
        prompts = [row.token_ids(text.tokenizer) for row in read_rows(path)]
        prompts = [prompt for prompt in prompts if len(prompt) <= LONGEST_PROMPT]
        drawn = prompts[:: len(prompts) // ROWS][:ROWS]
        baseline = Baseline(Settings(), text, None, drawn, greedy, silent)
        for model, kv in cases:
            engine = Engine.load(model, backend="onnxruntime", kv_cache_dtype=kv)
            print(path.name, model, kv, sizes(engine), baseline.compare(engine), flush=True)


def cache(path: Path) -> None:
    """The most pages in use, against the most that each request's own 16-bit pages would be."""
    from mercury_engines import Engine, Sampling
    from mercury_engines.state.request import EngineRequest
    from mercury_serve.config import Settings
    from mercury_serve.text.model_text import ModelText

    tokenizer = ModelText.load(Settings()).tokenizer
    prompts = [row.token_ids(tokenizer) for row in read_rows(path)[:CLIENTS]]
    for answer_tokens in (16, 32, 64):
        engine = Engine.load("mercury-mini", kv_cache_dtype="int8")
        loop, pool, held, private = engine.loop, engine.loop.backend.kv_cache, 0, 0
        for number, prompt in enumerate(prompts):
            loop.add(
                EngineRequest(
                    str(number), prompt, Sampling(max_new_tokens=answer_tokens, temperature=0)
                )
            )
        while loop.busy:
            loop.step()
            allocator = loop.scheduler.allocator
            held = max(held, allocator.capacity - allocator.num_available)
            private = max(private, sum(len(s.pages) for s in loop.scheduler.running))
        wide = 2 * engine.model.config.cache_width * pool.page_size
        print(
            f"answers of {answer_tokens}: {held * pool.page_bytes / 1e6:.1f} MB for "
            f"{private * wide / 1e6:.1f} MB, {1 - held * pool.page_bytes / (private * wide):.1%} less; "
            f"sharing {1 - held / private:.1%}, precision {1 - pool.page_bytes / wide:.1%} of the rest",
            flush=True,
        )


def context() -> None:
    """Each length in a process of its own."""
    with TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(TINY))
        for backend, chunk in (("onnxruntime", 256), ("onnxruntime", 64), ("torch", 256)):
            for length in (4096, 32760):
                call = f"one_prompt({folder!r}, {backend!r}, {chunk}, {length})"
                subprocess.run(
                    [sys.executable, "-c", f"from benchmarks.memory import *; {call}"], check=True
                )


def one_prompt(folder: str, backend: str, chunk: int, length: int) -> None:
    from mercury_engines import Engine, Sampling

    options = {"max_model_len": 32768, "kv_cache_tokens": 32768, "chunk_size": chunk}
    engine = Engine.load(folder, load_format="dummy", backend=backend, precision="fp32", **options)
    sampling = Sampling(max_new_tokens=8, temperature=0)
    engine.generate([[1, 2, 3]], sampling)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, started = megabytes("VmRSS"), time.perf_counter()
    (result,) = engine.generate([[7 * at % 512 for at in range(length)]], sampling)
    pool = engine.loop.backend.kv_cache
    kv = length / pool.page_size * pool.page_bytes / 1e6
    print(
        f"{backend}, chunks of {chunk}, {length} tokens: {megabytes('VmHWM') - before - kv:.0f} MB "
        f"beyond {kv:.0f} MB of cache and {before:.0f} MB at rest; {len(result.token_ids)} tokens "
        f"in {time.perf_counter() - started:.0f} s"
    )


def small(path: Path) -> None:
    """The first start fills the caches, and is not counted."""
    from tests.support.servers import loopback_only, mercury_serve, run_mercury

    run_mercury("build", "--config", PROFILE).check_returncode()
    chats = [
        [m.model_dump(exclude_unset=True) for m in row.messages] for row in read_rows(path)[:16]
    ]
    for turn in range(4):
        started = time.perf_counter()
        with (
            loopback_only(),
            mercury_serve("mercury-mini", "--config", PROFILE) as (server, process),
        ):
            ready, resting = time.perf_counter(), megabytes("VmRSS", process.pid)
            report = f"healthy in {ready - started:.1f} s with {resting:.0f} MB"
            if turn == 3:
                with ThreadPoolExecutor(4) as pool:
                    replies = pool.map(
                        lambda m: server.chat(messages=m, max_tokens=64, temperature=0), chats
                    )
                    tokens = sum(reply.json()["usage"]["completion_tokens"] for reply in replies)
                report += f"; {tokens / (time.perf_counter() - ready):.0f} tokens a second"
            if turn:
                peak, own = (megabytes(field, process.pid) for field in ("VmHWM", "RssAnon"))
                print(f"{report}; peak {peak:.0f} MB; {own:.0f} MB is not mapped files", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["precisions", "cache", "context", "small"])
    parser.add_argument("data", nargs="*", type=Path)
    parser.add_argument("--folders", nargs="*", default=[], help="from `mercury optimize`")
    given = parser.parse_args()
    if given.part == "precisions":
        precisions(given.data, given.folders)
    else:
        {"cache": cache, "context": context, "small": small}[given.part](*given.data)


if __name__ == "__main__":
    main()
