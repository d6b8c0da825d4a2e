"""Times a dummy block-diffusion model at 8 and at 32 steps per 32 tokens.

python -m benchmarks.block_steps
"""

import json
import statistics
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.default_model import timed_calls
from mercury_engines import Engine, Sampling

# Qwen3-0.6B's published BD3LM variant.
CONFIG = {
    "architectures": ["A2DQwen3LMHeadModel"],
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
}
PROMPT, TOKENS, ROUNDS = list(range(8)), 64, 3


def main() -> None:
    with TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(CONFIG))
        engine = Engine.load(folder, load_format="dummy", method="block")
    torch.set_num_threads(1)
    in_model = timed_calls(engine.loop.backend)
    engine.generate([PROMPT], Sampling(max_new_tokens=TOKENS, denoising_steps=1))

    seconds, outside = defaultdict(list), defaultdict(list)
    for _ in range(ROUNDS):
        for steps, temperature in ((32, 0.0), (8, 0.0), (8, 0.7)):
            sampling = Sampling(
                max_new_tokens=TOKENS,
                denoising_steps=steps,
                temperature=temperature,
                ignore_eos=True,
            )
            in_model.clear()
            started = time.perf_counter()
            engine.generate([PROMPT], sampling)
            case = f"{steps} steps, temperature {temperature}"
            elapsed = time.perf_counter() - started
            seconds[case].append(elapsed)
            outside[case].append(1 - in_model.total() / elapsed)
    for case, times in seconds.items():
        share = statistics.median(outside[case])
        print(f"{case}: {statistics.median(times):.2f} s, {share:.1%} outside the model")


if __name__ == "__main__":
    main()
