"""The model whose answers are learnt. All that it writes is saved, so a resumed job asks nothing twice."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from mercury_engines.convert.block.examples import TOP_TOKENS
from mercury_engines.convert.block.running import run_all
from mercury_engines.convert.workspace import Workspace, digest
from mercury_engines.engine import Engine
from mercury_engines.files import replacing
from mercury_engines.progress import Progress
from mercury_engines.sampling import Sampling
from mercury_engines.state.request import EngineRequest, StepOutput

_SAVE_SECONDS = 10.0

Asked = tuple[Sequence[int], Sampling]
"""A prompt, and how to sample its answer."""


class Written(NamedTuple):
    """An answer, `[tokens]`, and the likeliest tokens at each of its positions, `[tokens, top]`."""

    tokens: Tensor
    top_ids: Tensor
    top_logprobs: Tensor


class Teacher:
    """Its engine is loaded when it is first needed, and kept until `rest`."""

    def __init__(
        self, load: Callable[[], Engine], workspace: Workspace, progress: Progress
    ) -> None:
        self._load, self._workspace, self._progress = load, workspace, progress
        self._engine: Engine | None = None
        self._written = {k: v for path in workspace.shards() for k, v in _unpacked(load_file(path))}

    def write(self, task: str, asked: Sequence[Asked]) -> list[Written]:
        keys = [digest(list(prompt), sampling) for prompt, sampling in asked]
        missing = {
            key: each for key, each in zip(keys, asked, strict=True) if key not in self._written
        }
        requests = [
            EngineRequest(key, prompt, replace(sampling, logprobs=TOP_TOKENS))
            for key, (prompt, sampling) in missing.items()
        ]
        answers = run_all(self.engine, requests) if requests else ()
        unsaved, last_save = dict[str, Written](), time.monotonic()
        for done, (key, outputs) in enumerate(answers, len(keys) - len(missing) + 1):
            self._written[key] = unsaved[key] = _written(outputs)
            if done == len(keys) or time.monotonic() - last_save >= _SAVE_SECONDS:
                with replacing(self._workspace.next_shard()) as scratch:
                    save_file(_packed(unsaved), scratch)
                unsaved, last_save = {}, time.monotonic()
            self._progress(task, done, len(keys))
        return [self._written[key] for key in keys]

    @property
    def engine(self) -> Engine:
        self._engine = self._engine or self._load()
        return self._engine

    def rest(self) -> None:
        """Frees the engine's memory."""
        if self._engine:
            self._engine.close()
        self._engine = None


def _written(outputs: Sequence[StepOutput]) -> Written:
    tokens = torch.tensor([token for output in outputs for token in output.tokens])
    top = torch.tensor([logprob.top for output in outputs for logprob in output.logprobs])
    return Written(tokens.int(), top[..., 0].int(), top[..., 1].half())


def _packed(answers: dict[str, Written]) -> dict[str, Tensor]:
    columns = zip(Written._fields, zip(*answers.values(), strict=True), strict=True)
    return {name: torch.cat(column) for name, column in columns} | {
        "keys": torch.tensor([list(bytes.fromhex(key)) for key in answers], dtype=torch.uint8),
        "lengths": torch.tensor([len(answer.tokens) for answer in answers.values()]),
    }


def _unpacked(shard: dict[str, Tensor]) -> Iterator[tuple[str, Written]]:
    bounds = pairwise(accumulate(shard["lengths"].tolist(), initial=0))
    for key, (start, end) in zip(shard["keys"].tolist(), bounds, strict=True):
        yield (
            bytes(key).hex(),
            Written(*(shard[name][start:end].clone() for name in Written._fields)),
        )
