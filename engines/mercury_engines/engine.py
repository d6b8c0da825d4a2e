"""The public face of the engine: load a model, and generate token ids from token ids."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mercury_engines.backends.choose import (
    choose,
    default_cache_tokens,
    open_backend,
    require_memory,
)
from mercury_engines.denoise.catalogue import choose_method, make_method
from mercury_engines.errors import MercuryError, RequestError
from mercury_engines.models.model import Model
from mercury_engines.models.source import ModelSource, locate
from mercury_engines.progress import Progress, silent
from mercury_engines.runtime.limits import read_limits
from mercury_engines.runtime.loop import StepLoop
from mercury_engines.runtime.request import FinishReason, Request
from mercury_engines.sampling import Sampling

_PAGE_SIZE = 16


@dataclass(frozen=True)
class Result:
    token_ids: list[int]
    """The new tokens, the stop id included."""
    steps: int
    """Passes of the full model after prefill; the first is the one over the prompt's last token."""
    finish_reason: FinishReason
    cached_tokens: int
    """Prompt tokens that the prefix cache supplied."""


class Engine:
    """A loaded model. Make one with `load`, and use it from one thread at a time.

    `load`, `generate`, `backend`, `precision` and `method` are public. `loop` is for the service.
    """

    def __init__(self, loop: StepLoop, backend: str, precision: str, method: str) -> None:
        self.loop = loop
        self.backend = backend
        self.precision = precision
        self.method = method

    @classmethod
    def load(
        cls,
        model: str | Path | ModelSource,
        *,
        backend: str = "auto",
        precision: str = "auto",
        method: str | None = None,
        mask_token_id: int | None = None,
        stop_token_ids: Iterable[int] | None = None,
        revision: str | None = None,
        load_format: str = "auto",
        max_model_len: int | None = None,
        kv_cache_tokens: int | None = None,
        max_sequences: int = 64,
        chunk_size: int = 256,
        threads: int | None = None,
        cache_dir: Path | None = None,
        progress: Progress = silent,
    ) -> "Engine":
        """Load a folder, a hub id or `mercury-mini`. docs/python.md describes the options."""
        sizes = {
            "max_model_len": max_model_len,
            "kv_cache_tokens": kv_cache_tokens,
            "max_sequences": max_sequences,
            "chunk_size": chunk_size,
            "threads": threads,
        }
        for name, size in sizes.items():
            if size is not None and size < 1:
                raise MercuryError(f"{name} must be 1 or more, not {size}")
        choice = choose(backend, precision)
        source = (
            model
            if isinstance(model, ModelSource)
            else locate(model, revision, load_format=load_format)
        )
        weights = Model(source)
        method = choose_method(method, weights)
        limits = read_limits(
            source,
            max_model_len=max_model_len,
            kv_cache_tokens=kv_cache_tokens,
            mask_token_id=mask_token_id,
            stop_token_ids=stop_token_ids,
        )
        cache_tokens, resident_tokens = (
            (kv_cache_tokens, None)
            if kv_cache_tokens
            else default_cache_tokens(weights, choice, limits.max_model_len, max_sequences)
        )
        require_memory(weights, choice, cache_tokens)
        runner = open_backend(
            weights,
            choice,
            num_pages=1 + -(-cache_tokens // _PAGE_SIZE),
            page_size=_PAGE_SIZE,
            threads=threads,
            cache_dir=cache_dir,
            progress=progress,
        )
        loop = StepLoop(
            runner,
            make_method(method, weights, runner, limits),
            limits,
            weights.fingerprint,
            max_sequences=max_sequences,
            chunk_size=chunk_size,
            resident_pages=resident_tokens and resident_tokens // _PAGE_SIZE,
        )
        return cls(loop, choice.backend, choice.precision, method)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling | Sequence[Sampling] | None = None,
    ) -> list[Result]:
        """Answer every prompt in one batch, with one `Sampling` for all or one for each."""
        settings = (
            sampling if isinstance(sampling, Sequence) else [sampling or Sampling()] * len(prompts)
        )
        if len(settings) != len(prompts):
            raise RequestError(
                f"{len(prompts)} prompts came with {len(settings)} settings", "sampling"
            )
        requests = [Request(uuid.uuid4().hex, p, s) for p, s in zip(prompts, settings, strict=True)]
        tokens: dict[str, list[int]] = {request.id: [] for request in requests}
        results: dict[str, Result] = {}
        try:
            for request in requests:
                self.loop.add(request)
            while len(results) < len(requests):
                for update in self.loop.step():
                    if update.error:
                        raise update.error
                    answer = tokens[update.request_id]
                    answer += update.tokens
                    if update.finish_reason:
                        steps = sum(update.steps_by_quality.values())
                        results[update.request_id] = Result(
                            answer, steps, update.finish_reason, update.cached_prompt_tokens
                        )
        finally:
            for request_id in tokens.keys() - results.keys():
                self.loop.abort(request_id)
        return [results[request.id] for request in requests]
