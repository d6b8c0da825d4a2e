"""Opens the back ends of a `LoadPlan`, and builds the drafter, the method and the step loop on them."""

import math
from dataclasses import replace

from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.memory import MAX_STEP_TOKENS, materialises_scores
from mercury_engines.backends.opening import open_backend
from mercury_engines.drafters.base import Drafter, LoadedModel
from mercury_engines.drafters.composite import CompositeDrafter
from mercury_engines.drafters.draft_model import PREFILL_TOKENS
from mercury_engines.drafters.registry import drafters_for
from mercury_engines.errors import MercuryError
from mercury_engines.load_plan import LoadPlan
from mercury_engines.methods.factory import make_method
from mercury_engines.progress import Progress
from mercury_engines.runner.warm_up import warm_up
from mercury_engines.runtime.base import Loop
from mercury_engines.runtime.cascade import Cascade
from mercury_engines.runtime.loop import StepLoop
from mercury_engines.runtime.overlapped_loop import OverlappedLoop
from mercury_engines.runtime.scheduler import SchedulerConfig
from mercury_engines.sampling import INSTANT
from mercury_engines.state.limits import read_limits
from mercury_engines.state.pages import PageAllocator


def assemble(plan: LoadPlan, progress: Progress) -> tuple[Loop, Drafter, BackendChoice]:
    model, options = plan.model, plan.options
    limits = read_limits(
        model.source,
        max_model_len=options.max_model_len,
        kv_cache_tokens=options.kv_cache_tokens,
        mask_token_id=options.mask_token_id,
        stop_token_ids=options.stop_token_ids,
    )
    adapters = plan.open_adapters()
    # The draft model comes first, because on a GPU the target's KV cache takes all that is left.
    small = _open_draft_model(plan.draft, progress) if plan.draft else None
    if small:
        cache = small.backend.kv_cache
        options = replace(options, reserved_bytes=cache.num_pages * cache.page_bytes)
    opened = open_backend(model, options, progress)
    backend, choice, cache = opened.backend, opened.choice, opened.backend.kv_cache
    # On a CPU, the prefix cache may keep only half of the default KV cache in memory.
    resident = None if choice.gpus or options.kv_cache_tokens else cache.num_pages // 2
    allocator = PageAllocator(cache.num_pages, cache.page_size, resident)
    loaded = LoadedModel(model, backend, allocator, limits, small)
    most_drafts = (opened.max_span or limits.max_model_len) - 1
    drafter = _drafter(options.method, loaded, most_drafts if plan.may_draft else 0)
    method = make_method(options.method, loaded, drafter, plan.edits)
    config = SchedulerConfig(
        options.max_sequences,
        options.prefill_tokens(choice.kernels),
        MAX_STEP_TOKENS if choice.gpus else math.inf,
        opened.max_span,
        materialises_scores(choice),
        options.max_adapters,
    )
    # Tensor-parallel ranks commit from their latest pass, so they cannot have two in flight.
    kind = OverlappedLoop if choice.gpus and options.tensor_parallel_size == 1 else StepLoop
    loop = kind(
        backend, method, limits, allocator, config, model.resume_fingerprint, adapters, choice.gpus
    )
    warm_up(backend, choice, options.max_sequences * limits.max_model_len, progress)
    if not (plan.draft and small):
        return loop, drafter, choice
    draft_loop = _draft_loop(plan.draft.options.method, small, loop)
    return Cascade(loop, draft_loop, drafter, small.limits.vocab_size), drafter, choice


def _drafter(method: str, loaded: LoadedModel, most_drafts: int) -> Drafter:
    if method == "verify":
        return drafters_for(method, loaded)[0]
    has_drafts = method == "autoregressive" and most_drafts > 0
    return CompositeDrafter(drafters_for(method, loaded) if has_drafts else [], most_drafts)


def _open_draft_model(plan: LoadPlan, progress: Progress) -> LoadedModel:
    source = plan.model.source
    try:
        opened = open_backend(plan.model, plan.options, progress)
    except MercuryError as error:
        raise MercuryError(f"the draft model {source.name}: {error}") from error
    warm_up(opened.backend, opened.choice, PREFILL_TOKENS, progress)
    cache = opened.backend.kv_cache
    allocator = PageAllocator(cache.num_pages, cache.page_size, cache.num_pages // 4)
    limits = read_limits(source, max_model_len=plan.options.context)
    return LoadedModel(plan.model, opened.backend, allocator, limits)


def _draft_loop(method: str, small: LoadedModel, target: StepLoop) -> StepLoop:
    """Runs the draft model by itself. Its answers end as the target's do."""
    return StepLoop(
        small.backend,
        make_method(method, small, _drafter(method, small, 0)),
        replace(target.limits, max_model_len=small.limits.max_model_len),
        small.allocator,
        SchedulerConfig(target.config.max_sequences, target.config.chunk_size),
        target.fingerprint,
        gpus=target.gpus,
        counted_as=INSTANT,
    )
