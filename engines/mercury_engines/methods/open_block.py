"""The state of a block whose masks are being filled in, for `masked` and `block`. It holds no tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from mercury_engines.methods.orders import Proposal, by_factor, choose
from mercury_engines.sample.credit import Credits

# Refinement does not mask a token again if it was written with at least this confidence.
_KEEP_CONFIDENCE = 0.9


@dataclass(frozen=True, kw_only=True)
class BlockPlan:
    """How one block is filled in: the schedule, the order, and any refinement or editing."""

    rung: str
    quotas: tuple[int, ...]
    """The minimum number of masks that each step fills in."""
    order: str
    threshold: float | None = None
    threshold_inclusive: bool = False
    factor: float | None = None
    sub_block_size: int | None = None
    refine_steps: int = 0
    refines_from_savings: bool = False
    """If true, the block is refined only if it then still takes fewer steps than at `high`."""
    editing_threshold: float | None = None
    max_post_steps: int = 0
    max_steps: int | None = None
    """A hard cap on the block's steps, which editing must also respect."""

    def is_sure(self, confidence: float) -> bool:
        if self.threshold is None:
            return False
        is_at_threshold = self.threshold_inclusive and confidence == self.threshold
        return confidence > self.threshold or is_at_threshold


@dataclass
class OpenBlock:
    """The block being denoised. Masks are tracked by offset, so that no token is ever mistaken for one."""

    start: int
    tokens: list[int]
    num_fixed: int
    """How many leading tokens were given: the end of the prompt, or a seed token."""
    mask_id: int
    plan: BlockPlan
    step: int = 0
    width: int | None = None
    """The next step predicts this many positions from the first mask, or more if its quota needs them."""
    masked: set[int] = field(init=False)
    num_checked: int = field(init=False)
    """How many leading tokens are final and have passed the sequence's constraint."""
    credits: dict[int, Credits] = field(default_factory=dict)
    """By offset, for credit decoding."""
    _confidence: dict[int, float] = field(default_factory=dict)
    _refined: int = 0
    _saved: int = 0
    """Steps saved by writing tokens below the threshold in parallel. `high` takes a step for each."""
    _post_steps: int = 0
    _edited: bool = True

    def __post_init__(self) -> None:
        self.masked = set(range(self.num_fixed, len(self.tokens)))
        self.num_checked = self.num_fixed

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def num_pending(self) -> float:
        return len(self.tokens) - len(self.masked) - self.num_checked

    @property
    def may_revise(self) -> bool:
        return self.plan.refine_steps > 0 or self.plan.editing_threshold is not None

    @property
    def may_close_early(self) -> bool:
        """Whether a block that was opened after the final tokens would go on just as this one does."""
        return False

    @property
    def num_final(self) -> int:
        """How many leading tokens can no longer change. A stop token further right ends nothing yet."""
        if self.may_revise and (self.masked or self._wants_post_step()):
            return self.num_checked
        return min(self.masked, default=len(self.tokens))

    @property
    def filled_until(self) -> int:
        """The offset after the last token that is not a mask."""
        end = len(self.tokens)
        while end - 1 in self.masked:
            end -= 1
        return end

    @property
    def written(self) -> list[int]:
        offsets = range(self.num_fixed, len(self.tokens))
        return [self.tokens[at] for at in offsets if at not in self.masked]

    def guesses(self, proposals: Mapping[int, Proposal]) -> dict[int, int]:
        """By offset, the tokens with each mask replaced by its proposal, up to the first mask that has none."""
        end = min(self.masked - proposals.keys(), default=len(self.tokens))
        tokens = enumerate(self.tokens[:end])
        return {at: proposals[at].token if at in self.masked else token for at, token in tokens}

    def to_predict(self) -> list[int]:
        """Returns the offsets for which the next step needs proposals."""
        if self.plan.editing_threshold is not None:
            return list(range(self.num_checked, len(self.tokens)))
        return self._candidates()

    def to_replay(self, num_sent: int) -> range:
        """Returns the offsets whose proposals must be the tokens that were output before a restart."""
        return range(num_sent)

    def advance(
        self,
        proposals: Mapping[int, Proposal],
        always: int | None = None,
        must_wait: Callable[[int], bool] = lambda offset: False,
    ) -> None:
        """Takes one denoising step. `always` is an offset to fill in whatever its rank.

        An offset for which `must_wait` is true is filled in only if it is the step's first choice.
        """
        edit_above = self.plan.editing_threshold
        edits = [
            offset
            for offset, proposal in proposals.items()
            if offset not in self.masked
            and edit_above is not None
            and proposal.token != self.tokens[offset]
            and proposal.confidence > edit_above
        ]
        self._post_steps += not self.masked
        self._edited = bool(edits or self.masked)
        fills = self._choose({offset: proposals[offset] for offset in self._candidates()})
        fills[1:] = [offset for offset in fills[1:] if not must_wait(offset)]
        self._saved += sum(not self.plan.is_sure(proposals[at].confidence) for at in fills[1:])
        is_last = self.masked <= {*fills} and not self._refined
        may_skip = self.plan.refine_steps and self.plan.refines_from_savings
        if is_last and may_skip and self._saved <= self.plan.refine_steps:
            self.plan = replace(self.plan, refine_steps=0)
        for offset in fills + edits + ([] if always is None else [always]):
            self.tokens[offset], self._confidence[offset], *_ = proposals[offset]
            self.masked.discard(offset)
        self.step += 1
        while not self.masked and self._refined < self.plan.refine_steps:
            self._reopen_next_segment()

    def reopen(self, offset: int) -> None:
        self.tokens[offset] = self.mask_id
        self.masked.add(offset)

    def _choose(self, eligible: Mapping[int, Proposal]) -> list[int]:
        """Returns the masks to fill in, the first choice first."""
        fills = choose(self.plan.order, eligible, self.masked, self._quota(), self._is_sure)
        if self.plan.factor:
            return list(dict.fromkeys(fills + by_factor(eligible, self.plan.factor)))
        return fills

    def _is_sure(self, confidence: float) -> bool:
        return self.plan.is_sure(confidence)

    def _quota(self) -> int:
        """Returns how many masks to fill in, which is all of them after the schedule or while refining."""
        quotas = self.plan.quotas
        if self.step >= len(quotas) or self._refined:
            return len(self.masked)
        return quotas[self.step]

    def _candidates(self) -> list[int]:
        """Returns the masks within the width and in the first sub-block, or in as many as meet the quota."""
        masked, size = sorted(self.masked), self.plan.sub_block_size
        if not masked or (size is None and self.width is None):
            return masked
        last = masked[min(self._quota(), len(masked)) - 1]
        end = (last // size + 1) * size if size else len(self.tokens)
        if self.width:
            end = min(end, max(masked[0] + self.width, last + 1))
        return [offset for offset in masked if offset < end]

    def _reopen_next_segment(self) -> None:
        """Refinement sweeps from left to right, masking the less confident half of each segment again."""
        count, parts = len(self.tokens) - self.num_fixed, self.plan.refine_steps
        segment = range(*(self.num_fixed + count * (self._refined + i) // parts for i in (0, 1)))
        self._refined += 1
        for offset in sorted(segment, key=self._confidence.__getitem__)[: -(-len(segment) // 2)]:
            if self._confidence[offset] < _KEEP_CONFIDENCE:
                self.reopen(offset)

    def _wants_post_step(self) -> bool:
        plan = self.plan
        if plan.editing_threshold is None or not self._edited:
            return False
        within_cap = plan.max_steps is None or self.step < plan.max_steps
        return within_cap and self._post_steps < plan.max_post_steps
