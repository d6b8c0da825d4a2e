"""A task that a tiny model learns in seconds: going on through the alphabet."""

import random
from string import ascii_lowercase

from mercury_engines.convert.block.examples import Lesson
from mercury_engines.convert.block.job import BlockJob, BlockRecipe
from mercury_engines.models.sources.source import locate
from tests.support.checkpoints import EOS, MASK

OPENING = [*b"Go on: "]


def lesson(seed):
    """After `e` and `i` a dash may come, so what follows them is in doubt."""
    rng = random.Random(seed)
    letters = ascii_lowercase[rng.randrange(8) :]
    rest = "".join(each + rng.choice(["", "-"]) if each in "ei" else each for each in letters[1:])
    prompt = [*OPENING, *f"{seed} {letters[0]}".encode()]
    return Lesson(prompt, [*(rest + ascii_lowercase.upper()[:20]).encode(), EOS], len(OPENING))


COUNTING = [lesson(seed) for seed in range(80)]


def counting_job(base, output, *, teacher=None, earlier=None, job=None, **recipe):
    settings = {
        "mask_token_id": MASK,
        "block_size": 4,
        "answer_tokens": 56,
        "epochs": 1,
        "rank": 16,
    }
    return BlockJob(
        base=locate(base),
        teacher=locate(teacher or base),
        earlier=earlier and locate(earlier),
        recipe=BlockRecipe(**settings | {"batch_size": 8, "learning_rate": 0.02} | recipe),
        output=output,
        engine_options={"backend": "torch", "precision": "fp32", "max_model_len": 128},
        **job or {},
    )
