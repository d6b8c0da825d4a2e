"""The engine's public interface: load a model, and generate token ids from token ids."""

import os
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mercury_engines.assembly import assemble
from mercury_engines.errors import RequestError
from mercury_engines.hooks import FULL_WIDTH, StepPolicy
from mercury_engines.load_plan import LoadPlan
from mercury_engines.models.model import Model
from mercury_engines.models.sources.drafts import draft_model_for, locate_draft
from mercury_engines.models.sources.source import ModelSource, locate
from mercury_engines.options import EngineOptions
from mercury_engines.progress import Progress, silent
from mercury_engines.sampling import Sampling
from mercury_engines.state.request import EngineRequest, FinishReason, Logprob

_PATHS = ("cache_dir", "plans", "adapter_dir")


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

    The attributes `loop`, `drafter`, `choice` and `model` are for the service. The others are public.
    """

    def __init__(self, plan: LoadPlan, progress: Progress = silent) -> None:
        self.loop, self.drafter, self.choice = assemble(plan, progress)
        self.model = plan.model
        self.method = plan.options.method
        self.backend = self.choice.backend
        self.precision = self.choice.precision
        self.reason = self.choice.reason

    @classmethod
    def load(
        cls,
        model: str | Path | ModelSource | Model,
        *,
        method: str | None = None,
        revision: str | None = None,
        load_format: str = "auto",
        merge_adapter: str | Path | None = None,
        draft_model: str | Path | ModelSource | None = None,
        progress: Progress = silent,
        **options: Any,
    ) -> "Engine":
        """Loads a folder, a hub id or a built-in model. `options` are the fields of `EngineOptions`."""
        for name in _PATHS:
            if options.get(name) is not None:
                options[name] = Path(options[name])
        checked = EngineOptions(**options)
        drafted_by = draft_model_for(model, draft_model, method)
        if isinstance(model, str | os.PathLike):
            merged = None if merge_adapter is None else Path(merge_adapter)
            model = locate(model, revision, load_format=load_format, merged=merged)
        source = model.source if isinstance(model, Model) else model
        draft = locate_draft(drafted_by, source) if drafted_by else None
        return cls(LoadPlan(model, checked, method, draft), progress)

    def close(self) -> None:
        """Stops the tensor-parallel workers now, rather than when the engine is garbage-collected."""
        self.loop.backend.close()

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        is_strict: Callable[[Sequence[int], int], bool] | None = None,
        policy: StepPolicy = FULL_WIDTH,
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
                for output in self.loop.step(policy):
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
