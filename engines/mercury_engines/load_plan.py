"""Settles what a load will run, without opening a back end. Serving, building and checking all start here."""

from dataclasses import replace
from pathlib import Path

from mercury_engines.models.config import context_length
from mercury_engines.models.methods import choose_editing, choose_method
from mercury_engines.models.model import Model
from mercury_engines.models.sources.adapter_paths import AdapterPaths
from mercury_engines.models.sources.drafts import require_compatible, with_drafter
from mercury_engines.models.sources.source import ModelSource
from mercury_engines.options import EngineOptions
from mercury_engines.runtime.adapter_cache import AdapterCache
from mercury_engines.state.limits import read_limits

_DRAFT_CACHE_TOKENS = 16384


class LoadPlan:
    """The weights, the method and the options of a model, and the same for its draft model."""

    def __init__(
        self,
        model: Model | ModelSource,
        options: EngineOptions,
        method: str | None = None,
        draft: ModelSource | None = None,
    ) -> None:
        given = model.source if isinstance(model, Model) else model
        source = with_drafter(given, draft)
        self.model = model if isinstance(model, Model) and source == given else Model(source)
        self.asked_method, self._draft_source = method, draft
        self.may_draft = method in (None, "auto")
        self.options = replace(
            options,
            method=choose_method(method, source),
            context=context_length(
                self.model.config, options.max_model_len, options.kv_cache_tokens
            ),
        )
        self.edits = choose_editing(options.token_editing, source)
        # A DFlash drafter runs as a part of the model.
        self.draft = self._plan_draft(draft) if draft and not source.dflash_folder else None

    def with_weights(self, source: ModelSource) -> "LoadPlan":
        return LoadPlan(source, self.options, self.asked_method, self._draft_source)

    def open_adapters(self) -> AdapterCache | None:
        """Raises if a named adapter does not fit the model."""
        options = self.options
        named = {name: Path(folder) for name, folder in (options.adapters or {}).items()}
        paths = AdapterPaths(named, options.adapter_dir)
        return AdapterCache(self.model, paths, options.max_adapters) if paths else None

    def _plan_draft(self, source: ModelSource) -> "LoadPlan":
        """Its options follow the target's where they can. It is checked too, as at `instant` it writes."""
        require_compatible(self.model.source, source)
        options = self.options
        context = min(read_limits(source).max_model_len, options.context)
        keeps_precision = options.precision in ("fp32", "bf16", "int8") and not source.is_quantised
        own = EngineOptions(
            backend="auto" if options.backend == "tensorrt" else options.backend,
            device=options.device,
            precision=options.precision if keeps_precision else "auto",
            kernels=options.kernels,
            cuda_graphs=options.cuda_graphs,
            max_model_len=context,
            kv_cache_tokens=max(context, min(context * options.max_sequences, _DRAFT_CACHE_TOKENS)),
            threads=options.threads,
            cache_dir=options.cache_dir,
            self_check=options.self_check,
        )
        return LoadPlan(source, own, "verify" if source.block_conversion else None)
