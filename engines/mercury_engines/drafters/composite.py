"""Chooses among the sources of draft tokens for a model that has no denoiser of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mercury_engines.backends.opening import open_backend
from mercury_engines.drafters.acceptance import AcceptanceRates, Proposal
from mercury_engines.drafters.denoiser import DenoiserDrafter
from mercury_engines.drafters.dflash import DFlashDrafter
from mercury_engines.drafters.draft_model import PREFILL_TOKENS, DraftModel, DraftWork
from mercury_engines.drafters.lookup import LEAD_TOKENS, SEPARATOR, SuffixStore, as_text, look_up
from mercury_engines.errors import MercuryError
from mercury_engines.hooks import Decision
from mercury_engines.methods.speculative import Drafter
from mercury_engines.models.model import Model
from mercury_engines.models.sources.drafts import require_compatible
from mercury_engines.models.sources.source import ModelSource
from mercury_engines.options import EngineOptions
from mercury_engines.progress import Progress
from mercury_engines.runner.warm_up import warm_up
from mercury_engines.state.limits import read_limits
from mercury_engines.state.request import Limits
from mercury_engines.state.sequence import SequenceState

MAX_DRAFTS = 16
# Where positions are nearly free, a less likely draft still costs the host's time.
_MIN_PRICE = 0.05
_SURER_THAN_A_MODEL = 0.75
_DRAFT_CACHE_TOKENS = 16384


@dataclass
class _Seen:
    """What the drafter remembers of one sequence."""

    prediction: str
    text: str = ""
    proposals: list[Proposal] = field(default_factory=list)
    """Those of the last step, verified or not. They all start at the end of `text`."""
    num_looked_up: int = 0
    """How many of the last step's drafts came before the first of the draft model's."""


class CompositeDrafter(Drafter):
    """Drafts from a grammar, a prediction, the request's own text, past answers and a draft model.

    Only the draft model's tokens may be accepted as near misses. A looked-up one would copy the words of
    another answer, or repeat this one's.
    """

    full_passes = 0
    settings: Sequence[str] = ("block_size",)
    is_repeatable = False

    def __init__(self, model: DraftModel | DFlashDrafter | None, block_size: int) -> None:
        self.model, self.block_size = model, block_size
        self.has_ladder = model is not None
        self.store = SuffixStore()
        self._rates = AcceptanceRates()
        self._seen: dict[SequenceState, _Seen] = {}

    def draft(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[list[int]]:
        works = []
        for sequence, decision in zip(sequences, decisions, strict=True):
            # A policy that knows no costs gets a price that rises with the batch, as it does on a CPU.
            guess = max(decision.min_confidence, min(0.9, 0.1 + 0.1 * len(sequences)))
            prices = [max(price, _MIN_PRICE) for price in decision.prices or [guess]]
            priced = replace(decision, prices=prices)
            proposal = self._free_drafts(sequence, priced) if decision.width else Proposal()
            works.append(DraftWork(sequence, priced, proposal))
        if self.model:
            self._improve(self.model, [work for work in works if work.decision.width])
        return [work.proposal.tokens for work in works]

    def num_exact(self, sequence: SequenceState) -> int:
        seen = self._seen.get(sequence)
        return seen.num_looked_up if seen else 0

    def release(self, sequence: SequenceState) -> None:
        """Called whenever a sequence leaves the batch, whether it ended, was cancelled or was preempted."""
        self._seen.pop(sequence, None)
        if self.model:
            self.model.release(sequence)
        resumed = sequence.request.resume
        start = sequence.prompt_length + (len(resumed.tokens) if resumed else 0)
        if len(sequence.tokens) > start:
            self.store.add(sequence.grid.salt, sequence.tokens[max(0, start - LEAD_TOKENS) :])

    def _free_drafts(self, sequence: SequenceState, decision: Decision) -> Proposal:
        if (seen := self._seen.get(sequence)) is None:
            lead, predicted = sequence.request.prompt[-LEAD_TOKENS:], sequence.sampling.prediction
            text = as_text([*lead, *predicted]) + SEPARATOR if predicted else ""
            seen = self._seen[sequence] = _Seen(text)
        written, seen.num_looked_up = sequence.tokens[len(seen.text) :], decision.width
        for proposal in seen.proposals:
            self._rates.observe(proposal, written)
        seen.text += as_text(written)
        sources = {
            "prediction": seen.prediction,
            "request": seen.text,
            "store": self.store.get(sequence.grid.salt),
        }
        is_greedy, price = not sequence.sampling.temperature, decision.price
        # Each source's first token is scored even if it is not used, so that a low rate can recover.
        seen.proposals = [
            look_up(text, seen.text, (name, is_greedy), self._rates, decision.width, _MIN_PRICE)
            for name, text in sources.items()
        ]
        forced = Proposal()
        for token in sequence.constraint.forced()[: decision.width] if sequence.constraint else ():
            forced.add(token, "grammar", 1.0)
        offers = (offer.cut(price) for offer in (forced, *seen.proposals))
        return max(offers, key=lambda offer: offer.gain(price))

    def _improve(self, model: DraftModel | DFlashDrafter, works: Sequence[DraftWork]) -> None:
        """Lets the model go on from where the free drafts become less sure than its own, or else rival them."""
        trials = [
            replace(w, proposal=w.proposal.cut(each=_SURER_THAN_A_MODEL))
            if model.continues_drafts
            else replace(w, proposal=Proposal(), rival_gain=w.proposal.gain(w.decision.price))
            for w in works
        ]
        starts = [len(trial.proposal.tokens) for trial in trials]
        model.extend(trials, self._rates)
        for work, trial, start in zip(works, trials, starts, strict=True):
            price, proposal = work.decision.price, trial.proposal
            if len(proposal.tokens) > start:
                seen = self._seen[work.sequence]
                seen.proposals.append(replace(proposal, first_scored=start))
                if proposal.gain(price) > work.proposal.gain(price):
                    work.proposal, seen.num_looked_up = proposal, start


def plan_draft_model(
    source: ModelSource, target: Model, options: EngineOptions
) -> tuple[Model, Limits, EngineOptions]:
    """Returns the draft model, its limits and its options, which follow the target's where they can."""
    require_compatible(target.source, source)
    limits = read_limits(source)
    context = min(limits.max_model_len, options.context)
    keeps_precision = options.precision in ("fp32", "bf16", "int8") and not source.is_quantised
    own = EngineOptions(
        backend="auto" if options.backend == "tensorrt" else options.backend,
        device=options.device,
        precision=options.precision if keeps_precision else "auto",
        kernels=options.kernels,
        cuda_graphs=options.cuda_graphs,
        kv_cache_tokens=max(context, min(context * options.max_sequences, _DRAFT_CACHE_TOKENS)),
        threads=options.threads,
        cache_dir=options.cache_dir,
        method="verify" if source.conversion else "autoregressive",
        context=context,
    )
    return Model(source), replace(limits, max_model_len=context), own


def open_draft_model(
    source: ModelSource,
    target: Model,
    limits: Limits,
    options: EngineOptions,
    self_check: bool | None,
    progress: Progress,
) -> DraftModel:
    """It is checked as the target is, because at `instant` it writes the answer."""
    model, own_limits, own_options = plan_draft_model(source, target, options)
    try:
        opened = open_backend(model, own_options, self_check, progress)
    except MercuryError as error:
        raise MercuryError(f"the draft model {source.name}: {error}") from error
    backend = opened.backend
    warm_up(backend, opened.choice, PREFILL_TOKENS, progress)
    denoiser = DenoiserDrafter(backend, model) if model.denoiser else None
    return DraftModel(backend, own_limits, denoiser, limits)
