"""Trains variants of a denoiser equally, and compares their tokens a pass. See docs/benchmarks/convert.md.

    python -m benchmarks.denoisers MODEL FOLDER --seen A --more B --broader C support.jsonl mixed.jsonl

Each variant goes on from the denoiser of MODEL, with a block of four, and adds nothing at its start.
FOLDER keeps the recorded answers and each variant's result.
"""

import argparse
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path

import torch
from torch import Tensor

from mercury_engines import Engine
from mercury_engines.backends.torch.ops import TorchOps
from mercury_engines.convert.denoiser.batches import AnchoredExamples, Batch, make_batch
from mercury_engines.convert.denoiser.collect import collect
from mercury_engines.convert.denoiser.examples import Example, load_shard, save_shard
from mercury_engines.convert.denoiser.trainer import Trainer
from mercury_engines.drafters.denoiser import mask_duplicate_columns, slot_inputs
from mercury_engines.models.denoiser import REVEALED, Slot, denoise, read_out
from mercury_engines.models.layers import layer
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_engines.state.ngrams import NgramIndex
from mercury_serve.bench.scores import ratio
from mercury_serve.config import Settings
from mercury_serve.text.datasets import read_rows
from mercury_serve.text.model_text import ModelText

SIZE, LATENT, LATENTS, NARROW = 4, 128, 4, 256
TRAINING_TOKENS, HELD_OUT = 28_000, 40
CPU = torch.device("cpu")


class Plain(Trainer):
    """The shipped design, with a place between its two layers for more."""

    def __init__(self, model: Model, examples: Sequence[Example], epochs: float = 1) -> None:
        config = replace(model.denoiser, block_size=SIZE)
        super().__init__(
            model,
            config,
            model.draft_vocabulary,
            examples,
            epochs=epochs,
            seed=0,
            device=CPU,
            earlier=model,
        )
        torch.manual_seed(0)
        self.added = {
            name: (torch.randn(shape) / shape[1] ** 0.5).requires_grad_()
            for name, shape in self.shapes(
                model.config.hidden_size, examples[0].kv[0].numel()
            ).items()
        }
        if "out" in self.added:
            torch.nn.init.zeros_(self.added["out"])
        self._optimisers[0].param_groups[0]["params"] += self.added.values()

    def shapes(self, hidden: int, cached: int) -> dict[str, tuple[int, int]]:
        return {}

    def between(self, x: Tensor) -> Tensor:
        return x

    def _batch(self, anchored: AnchoredExamples, rng: random.Random) -> Batch:
        self.anchored = anchored
        return super()._batch(anchored, rng)

    def _denoise(self, batch: Batch) -> tuple[TorchOps, Tensor]:
        ops = TorchOps(self._frozen | self.weights, self._base.norm_eps, batch.attend)
        first, second = self._config.cache_layers
        x = denoise(ops, self._base, replace(self._config, cache_layers=(first,)), batch.block)
        sizes = self._config.layer_config(self._base)
        return ops, ops.add(*layer(ops, sizes, "denoiser.layers.1", second, self.between(x)))

    @torch.no_grad()
    def passes(self, example: Example, steps: int, plan_first: bool = False) -> int:
        """How many passes of the base model its recorded answer would take."""
        answer = example.tokens[example.prompt_length :].tolist()
        self.anchored = [(example, range(len(answer) - 1))]
        batch = make_batch(self.anchored, self._base, self._config, 0, random.Random(0), CPU)
        drafts: list[list[int]] = [[] for _ in answer[1:]]
        if plan_first:  # The surest slot of a first pass is shown to a second, and kept.
            sure = self._reveal(example, batch, drafts, SIZE).argmax(dim=0)
            rows = torch.arange(len(drafts)) * SIZE + sure
            outline = torch.tensor(drafts).flatten()[rows]
            batch.block.tokens[rows], batch.block.states[rows] = outline, REVEALED
            drafts = [[] for _ in drafts]
            self._reveal(
                example,
                batch,
                drafts,
                SIZE,
                dict(zip(rows.tolist(), outline.tolist(), strict=True)),
            )
        for left in range(0 if plan_first else steps, 0, -1):
            inputs = [
                slot_inputs(index, chosen, block, SIZE)
                for index, chosen, block in zip(_indices(example), answer, drafts, strict=False)
            ]
            batch.block.tokens[:], batch.block.states[:] = torch.tensor(inputs).flatten(0, 1).T
            self._reveal(example, batch, drafts, -(-(SIZE - len(drafts[0])) // left))
        count, done = 1, 0
        while done < len(drafts):
            pairs = zip(drafts[done], answer[done + 1 :], strict=False)
            count, done = count + 1, done + 1 + len(list(takewhile(lambda p: p[0] == p[1], pairs)))
        return count

    def _reveal(
        self,
        example: Example,
        batch: Batch,
        drafts: list[list[int]],
        count: int,
        fixed: dict[int, int] | None = None,
    ) -> Tensor:
        """One pass, which adds `count` drafts to every block. Returns their log-probabilities."""
        ops, states = self._denoise(batch)
        answer, sureness = example.tokens[example.prompt_length :].tolist(), []
        for place in range(len(drafts[0]), len(drafts[0]) + count):
            guides = [
                ([chosen, *block][-1], *index.hint(block))
                for index, chosen, block in zip(_indices(example), answer, drafts, strict=False)
            ]
            slot = Slot(states[place::SIZE], *torch.tensor(guides).T)
            logits = mask_duplicate_columns(
                read_out(ops, self._config, slot)[0], self._vocabulary, slot
            )
            best = logits.log_softmax(dim=1).max(dim=1)
            ids = torch.cat([self._vocabulary.expand(len(drafts), -1), slot.hint[:, None]], dim=1)
            for row, token in enumerate(ids.gather(1, best.indices[:, None])[:, 0].tolist()):
                drafts[row].append((fixed or {}).get(row * SIZE + place, token))
            sureness.append(best.values)
        return torch.stack(sureness)


class Latent(Plain):
    """Learnt queries pool the whole prompt into latents, to which every slot attends."""

    def shapes(self, hidden: int, cached: int) -> dict[str, tuple[int, int]]:
        return {
            "read": (LATENT, cached),
            "pool": (LATENTS, LATENT),
            "query": (LATENT, hidden),
            "out": (hidden, LATENT),
        }

    def between(self, x: Tensor) -> Tensor:
        added, found = self.added, []
        queries = (_unit(x) @ added["query"].T).split([SIZE * len(a) for _, a in self.anchored])
        for (example, _), query in zip(self.anchored, queries, strict=True):
            prompt = _unit(example.kv[: example.prompt_length].float()).flatten(1) @ added["read"].T
            latents = _unit((added["pool"] @ prompt.T).softmax(dim=1) @ prompt)
            found.append((query @ latents.T / LATENT**0.5).softmax(dim=1) @ latents)
        return x + torch.cat(found) @ added["out"].T


class UNet(Plain):
    """Slots are pooled in pairs and then whole, and each scale is gated back into the finer one."""

    def shapes(self, hidden: int, cached: int) -> dict[str, tuple[int, int]]:
        inner = ("halve", "halve again", "gate pairs", "gate slots")
        return {"in": (NARROW, hidden), "out": (hidden, NARROW)} | dict.fromkeys(
            inner, (NARROW, 2 * NARROW)
        )

    def between(self, x: Tensor) -> Tensor:
        def down(name: str, fine: Tensor) -> Tensor:
            return torch.nn.functional.silu(fine.reshape(-1, 2 * NARROW) @ self.added[name].T)

        def up(name: str, fine: Tensor, coarse: Tensor) -> Tensor:
            spread = coarse.repeat_interleave(2, dim=0)
            return fine + (torch.cat([fine, spread], dim=1) @ self.added[name].T).sigmoid() * spread

        slots = _unit(x) @ self.added["in"].T
        pairs = down("halve", slots)
        mixed = up("gate slots", slots, up("gate pairs", pairs, down("halve again", pairs)))
        return x + mixed @ self.added["out"].T


class PlanFirst(Plain):
    """Three blocks in ten are shown the right token in one slot, anywhere."""

    def _batch(self, anchored: AnchoredExamples, rng: random.Random) -> Batch:
        batch = make_batch(anchored, self._base, self._config, 0, rng, CPU)
        starts = ((e.tokens, e.prompt_length + a + 1) for e, anchors in anchored for a in anchors)
        for number, (tokens, start) in enumerate(starts):
            if rng.random() < 0.3 and start + (slot := rng.randrange(SIZE)) < len(tokens):
                row = number * SIZE + slot
                batch.block.tokens[row], batch.block.states[row] = tokens[start + slot], REVEALED
                batch.weights[batch.scored == row] = 0
        return batch


def _unit(x: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:])


def _indices(example: Example) -> Iterator[NgramIndex]:
    """One index, as it stands after each token of the answer."""
    index, tokens = NgramIndex(), example.tokens.tolist()
    for end in range(example.prompt_length + 1, len(tokens) + 1):
        index.extend(tokens[index.length : end])
        yield index


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("tests", nargs="+", type=Path)
    for name, meaning in (
        ("seen", "MODEL has trained on"),
        ("more", "of that kind"),
        ("broader", "of others"),
    ):
        parser.add_argument(f"--{name}", type=Path, required=True, help=f"prompts {meaning}")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    model = Model(locate(options.model))
    tokenizer = ModelText.load(Settings(model=options.model)).tokenizer
    engine = cache(lambda: Engine.load(model))

    def answers(path: Path) -> list[Example]:
        is_test, shard = path in options.tests, options.folder / f"{path.stem}.safetensors"
        if not shard.exists():
            rows, count = read_rows(path), HELD_OUT if is_test else TRAINING_TOKENS // 70
            rows = [rows[at * len(rows) // count] for at in range(count)]
            prompts = [row.token_ids(tokenizer) for row in rows]
            steps = collect(engine(), prompts, model.denoiser.cache_layers, 64 if is_test else 96)
            save_shard(shard, [example for _, finished in steps for example in finished])
        examples = load_shard(shard)
        while not is_test and sum(len(example.hidden) for example in examples) > TRAINING_TOKENS:
            examples.pop(random.Random(len(examples)).randrange(len(examples)))
        return examples

    variants = {
        "broader data": (Plain, options.broader, 1),
        "no further training": (Plain, options.broader, 0),
        "prompt latent": (Latent, options.broader, 1),
        "multi-scale mixing": (UNet, options.broader, 1),
        "plan_first": (PlanFirst, options.broader, 1),
        "more data": (Plain, options.more, 1),
        "the same data again": (Plain, options.seen, 1),
    }
    tests, passes = {path.stem: answers(path) for path in options.tests}, {}
    for name, (kind, data, epochs) in variants.items():
        if not (result := options.folder / f"{name}.json").exists():
            trainer = kind(model, answers(data), epochs)
            while trainer.steps_done < trainer.num_steps:
                trainer.step()
            counted = {
                f"{name}, {steps} steps" if steps > 1 else name: {
                    test: [
                        trainer.passes(example, steps, kind is PlanFirst) for example in examples
                    ]
                    for test, examples in tests.items()
                }
                for steps in ((1, 2, 3) if name == "broader data" else (1,))
            }
            result.write_text(json.dumps(counted))
        passes |= (counted := json.loads(result.read_bytes()))
        for row, counts in counted.items():
            cells = [
                "{:.2f} | {:.3f} ({:.3f}-{:.3f})".format(
                    sum(len(example.hidden) for example in tests[test]) / sum(own),
                    *ratio(passes["broader data"][test], own),
                )
                for test, own in counts.items()
            ]
            print("|", row, "|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
