"""The public face of the engine: load a model, and generate token ids from token ids."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mercury_engines.backends.choose import choose, open_backend
from mercury_engines.denoise.drafter import Drafter
from mercury_engines.denoise.verify import Verify
from mercury_engines.errors import MercuryError, RequestError
from mercury_engines.models.config import context_length, read_stop_token_ids
from mercury_engines.models.model import Model
from mercury_engines.models.source import ModelSource, locate
from mercury_engines.progress import Progress, silent
from mercury_engines.runtime.loop import StepLoop
from mercury_engines.runtime.request import FinishReason, Limits, Request
from mercury_engines.sampling import Sampling

_PAGE_SIZE = 16
_CPU_CACHE_BYTES = 384 * 2**20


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
        source = model if isinstance(model, ModelSource) else locate(model, revision)
        weights = Model(source)
        config = weights.config
        method = choose_method(method, weights)
        if mask_token_id is not None:
            raise MercuryError(
                f"mask_token_id does not apply to method {method!r}, which has no mask token"
            )

        context = context_length(config.max_positions, max_model_len, kv_cache_tokens)
        token_bytes = 2 * config.num_layers * config.kv_width * choice.dtype.itemsize
        cache_tokens = kv_cache_tokens or max(
            context, min(_CPU_CACHE_BYTES // token_bytes, context * max_sequences)
        )
        runner = open_backend(
            weights,
            choice,
            num_pages=1 + -(-cache_tokens // _PAGE_SIZE),
            page_size=_PAGE_SIZE,
            threads=threads,
            cache_dir=cache_dir,
            progress=progress,
        )
        drafter = None
        if method == "verify" and weights.denoiser:
            drafter = Drafter(runner, weights.denoiser, weights.draft_vocabulary)
        stops = (
            read_stop_token_ids(source.folder)
            if stop_token_ids is None
            else frozenset(stop_token_ids)
        )
        loop = StepLoop(
            runner,
            Verify(drafter),
            Limits(config.vocab_size, context, stops),
            weights.fingerprint,
            max_sequences=max_sequences,
            chunk_size=chunk_size,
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


def choose_method(method: str | None, model: Model) -> str:
    if method in (None, "auto"):
        return "verify" if model.denoiser else "autoregressive"
    if method == "verify" and not model.denoiser:
        raise MercuryError(
            "method 'verify' needs a denoiser, and this model has none; make one with `mercury convert`"
        )
    if method not in ("verify", "autoregressive"):
        raise MercuryError(
            f"method {method!r} is not available for this model; use verify or autoregressive"
        )
    return method
