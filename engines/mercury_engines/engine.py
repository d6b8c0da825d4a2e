"""The engine's public interface: load a model, and generate token ids from token ids."""

import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mercury_engines.backends.base import DFlashBackend
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.memory import MAX_STEP_TOKENS, materialises_scores
from mercury_engines.backends.opening import open_backend
from mercury_engines.drafters.composite import MAX_DRAFTS, CompositeDrafter, open_draft_model
from mercury_engines.drafters.dflash import DFlashDrafter
from mercury_engines.errors import RequestError
from mercury_engines.methods.factory import make_method
from mercury_engines.models.methods import choose_editing, choose_method
from mercury_engines.models.model import Model
from mercury_engines.models.sources.adapter_paths import AdapterPaths
from mercury_engines.models.sources.drafts import draft_model_for, locate_draft, with_drafter
from mercury_engines.models.sources.source import ModelSource, locate
from mercury_engines.options import EngineOptions
from mercury_engines.progress import Progress, silent
from mercury_engines.runner.warm_up import warm_up
from mercury_engines.runtime.adapter_cache import AdapterCache
from mercury_engines.runtime.cascade import Cascade, DraftLoop
from mercury_engines.runtime.loop import StepLoop
from mercury_engines.runtime.overlap import OverlapTuner
from mercury_engines.sampling import Sampling
from mercury_engines.state.limits import read_limits
from mercury_engines.state.request import EngineRequest, FinishReason, Logprob


@dataclass(frozen=True)
class Result:
    """The answer to one prompt of `Engine.generate`."""

    token_ids: list[int]
    """The generated tokens, including the stop token."""
    steps: int
    """Forward passes of the full model after prefill. The first is the one over the prompt's last token."""
    finish_reason: FinishReason
    cached_tokens: int
    """Prompt tokens that the prefix cache supplied."""
    logprobs: Sequence[Logprob] = ()
    """One for each token, if `Sampling.logprobs` was set."""
    tokens_by_quality: Mapping[str, int] = field(default_factory=dict)


class Engine:
    """A loaded model. Create one with `load`, and use it from one thread at a time.

    The attributes `loop`, `choice` and `model` are for the service. The others are public.
    """

    def __init__(self, loop: StepLoop, choice: BackendChoice, method: str, model: Model) -> None:
        self.model = model
        self.loop = loop
        self.choice = choice
        self.backend = choice.backend
        self.precision = choice.precision
        self.reason = choice.reason
        self.method = method

    @classmethod
    def load(
        cls,
        model: str | Path | ModelSource | Model,
        *,
        backend: str = "auto",
        device: str = "auto",
        precision: str = "auto",
        method: str | None = None,
        token_editing: bool | None = None,
        mask_token_id: int | None = None,
        stop_token_ids: Iterable[int] | None = None,
        revision: str | None = None,
        load_format: str = "auto",
        max_model_len: int | None = None,
        kv_cache_tokens: int | None = None,
        max_sequences: int = EngineOptions.max_sequences,
        chunk_size: int | None = None,
        threads: int | None = None,
        cache_dir: str | Path | None = None,
        kernels: str = "auto",
        cuda_graphs: bool = True,
        tensor_parallel_size: int = EngineOptions.tensor_parallel_size,
        gpu_memory_utilization: float = EngineOptions.gpu_memory_utilization,
        plans: str | Path | None = None,
        kv_cache_dtype: str = "auto",
        adapters: Mapping[str, str | Path] | None = None,
        adapter_dir: str | Path | None = None,
        max_adapters: int = EngineOptions.max_adapters,
        merge_adapter: str | Path | None = None,
        draft_model: str | Path | ModelSource | None = None,
        self_check: bool | None = None,
        progress: Progress = silent,
    ) -> "Engine":
        """Loads a folder, a hub id or `mercury-mini`. docs/python.md describes the options."""
        options = EngineOptions(
            backend=backend,
            device=device,
            precision=precision,
            kernels=kernels,
            cuda_graphs=cuda_graphs,
            tensor_parallel_size=tensor_parallel_size,
            max_model_len=max_model_len,
            kv_cache_tokens=kv_cache_tokens,
            gpu_memory_utilization=gpu_memory_utilization,
            max_sequences=max_sequences,
            chunk_size=chunk_size,
            threads=threads,
            cache_dir=_path(cache_dir),
            plans=_path(plans),
            kv_cache_dtype=kv_cache_dtype,
            max_adapters=max_adapters,
        )
        drafted_by = draft_model_for(model, draft_model, method)
        may_draft = method in (None, "auto")
        if isinstance(model, str | os.PathLike):
            model = locate(model, revision, load_format=load_format, merged=_path(merge_adapter))
        target = model.source if isinstance(model, Model) else model
        draft_source = locate_draft(drafted_by, target) if drafted_by else None
        source = with_drafter(target, draft_source)
        weights = model if isinstance(model, Model) and model.source == source else Model(source)
        method = choose_method(method, weights.source)
        edits = choose_editing(token_editing, weights.source)
        limits = read_limits(
            weights.source,
            max_model_len=max_model_len,
            kv_cache_tokens=kv_cache_tokens,
            mask_token_id=mask_token_id,
            stop_token_ids=stop_token_ids,
        )
        named = {name: Path(folder) for name, folder in (adapters or {}).items()}
        paths = AdapterPaths(named, _path(adapter_dir))
        adapter_cache = AdapterCache(weights, paths, max_adapters) if paths else None
        options = replace(
            options, method=method, context=limits.max_model_len, has_adapters=bool(paths)
        )
        # The draft model comes first, because on a GPU the target's KV cache takes all that is left.
        draft = (
            open_draft_model(draft_source, weights, limits, options, self_check, progress)
            if draft_source and not weights.dflash_checkpoint
            else None
        )
        if draft:
            draft_cache = draft.backend.kv_cache
            options = replace(
                options, reserved_bytes=draft_cache.num_pages * draft_cache.page_bytes
            )
        opened = open_backend(weights, options, self_check, progress)
        runner, on_gpu = opened.backend, bool(opened.choice.gpus)
        drafter = None
        if may_draft and method == "autoregressive":
            most = min(MAX_DRAFTS, (opened.max_span or limits.max_model_len) - 1)
            if weights.dflash_checkpoint and isinstance(runner, DFlashBackend):
                drafter = CompositeDrafter(DFlashDrafter(runner, weights.dflash_checkpoint), most)
            else:
                drafter = CompositeDrafter(draft, most)
        loop = (Cascade if draft else StepLoop)(
            runner,
            make_method(method, weights, runner, limits, drafter, edits),
            limits,
            weights.fingerprint,
            resume_fingerprint=weights.resume_fingerprint,
            max_sequences=max_sequences,
            chunk_size=options.prefill_tokens(opened.choice.kernels),
            # On a CPU, the prefix cache may keep only half of the default KV cache in memory.
            resident_pages=None if on_gpu or kv_cache_tokens else runner.kv_cache.num_pages // 2,
            max_positions=MAX_STEP_TOKENS if on_gpu else None,
            max_span=opened.max_span,
            adapters=adapter_cache,
            materialises_scores=materialises_scores(opened.choice),
            gpus=opened.choice.gpus,
            drafter=drafter,
        )
        # Tensor-parallel ranks commit from their latest pass, so they cannot have two in flight.
        loop.overlap = OverlapTuner() if on_gpu and tensor_parallel_size == 1 else None
        if draft and isinstance(loop, Cascade):
            loop.draft = DraftLoop(draft, loop, max_sequences)
        warm_up(runner, opened.choice, max_sequences * limits.max_model_len, progress)
        return cls(loop, opened.choice, method, weights)

    def close(self) -> None:
        """Stops the tensor-parallel workers now, rather than when the engine is garbage-collected."""
        self.loop.backend.close()

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        is_strict: Callable[[Sequence[int], int], bool] | None = None,
    ) -> list[Result]:
        """Answers every prompt in one batch, with one `Sampling` for all of them or one for each.

        `is_strict` takes the answer so far and a candidate token, and returns whether only `high` may write it.
        """
        if not isinstance(sampling, Sequence):
            sampling = [sampling or Sampling()] * len(prompts)
        if len(sampling) != len(prompts):
            message = f"{len(prompts)} prompts came with {len(sampling)} settings"
            raise RequestError(message, "sampling")
        requests = [
            EngineRequest(uuid.uuid4().hex, prompt, settings, is_strict=is_strict)
            for prompt, settings in zip(prompts, sampling, strict=True)
        ]
        tokens: dict[str, list[int]] = {request.id: [] for request in requests}
        logprobs: dict[str, tuple[Logprob, ...]] = dict.fromkeys(tokens, ())
        rungs: dict[str, Counter[str]] = {key: Counter() for key in tokens}
        results: dict[str, Result] = {}
        try:
            for request in requests:
                self.loop.add(request)
            while len(results) < len(requests):
                for output in self.loop.step():
                    if output.error:
                        raise output.error
                    key, cached = output.request_id, output.cached_prompt_tokens
                    tokens[key] += output.tokens
                    logprobs[key] += tuple(output.logprobs)
                    rungs[key].update([output.rung] * len(output.tokens))
                    if reason := output.finish_reason:
                        steps = sum(output.steps_by_quality.values())
                        results[key] = Result(
                            tokens[key], steps, reason, cached, logprobs[key], dict(rungs[key])
                        )
        finally:
            for request_id in tokens.keys() - results.keys():
                self.loop.abort(request_id)
        return [results[request.id] for request in requests]


def _path(given: str | Path | None) -> Path | None:
    return None if given is None else Path(given)
