"""A block of masks being filled: the state that `masked` and `block` share. No tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from mercury_engines.denoise.orders import Proposal, choose

_SETTLED = 0.9  # Refinement leaves a token alone if it was written with this confidence.


@dataclass(frozen=True, kw_only=True)
class BlockPlan:
    """How one block is filled."""

    rung: str
    quotas: tuple[int, ...]
    """The fewest masks that each step fills."""
    order: str
    threshold: float | None = None
    threshold_inclusive: bool = False
    sub_block_size: int | None = None
    refine_steps: int = 0
    refines_from_savings: bool = False
    """It refines only if it is then still faster than `high`."""
    editing_threshold: float | None = None
    max_post_steps: int = 0
    max_steps: int | None = None
    """A hard cap, which editing must also respect."""

    def is_sure(self, confidence: float) -> bool:
        if self.threshold is None:
            return False
        return (
            confidence >= self.threshold
            if self.threshold_inclusive
            else confidence > self.threshold
        )


@dataclass
class OpenBlock:
    """Masks are tracked by position, so a token can never be mistaken for one."""

    start: int
    tokens: list[int]
    num_fixed: int
    """Leading tokens that were given: the end of the prompt, or a seed."""
    mask_id: int
    plan: BlockPlan
    step: int = 0
    masked: set[int] = field(init=False)
    num_checked: int = field(init=False)
    """Leading tokens that are final and have passed the sequence's constraint."""
    _confidence: dict[int, float] = field(default_factory=dict)
    _refined: int = 0
    _saved: int = 0
    """Unsure tokens that were written beside another. Each would have had a step of its own."""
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
    def num_final(self) -> int:
        """Leading tokens that no later step will change. A stop token to their right ends nothing yet."""
        if self.may_revise and (self.masked or self._wants_post_step()):
            return self.num_checked
        return min(self.masked, default=len(self.tokens))

    @property
    def written(self) -> list[int]:
        return [
            self.tokens[at]
            for at in range(self.num_fixed, len(self.tokens))
            if at not in self.masked
        ]

    def guesses(self, offers: Mapping[int, Proposal]) -> list[int]:
        """The block with each mask at its latest offer, up to the first that has none."""
        end = min(self.masked - offers.keys(), default=len(self.tokens))
        return [offers[at].token if at in self.masked else self.tokens[at] for at in range(end)]

    def to_predict(self) -> list[int]:
        """The offsets that the next step needs proposals for."""
        if self.plan.editing_threshold is not None:
            return list(range(self.num_checked, len(self.tokens)))
        return self._candidates()

    def advance(
        self,
        offers: Mapping[int, Proposal],
        always: int | None = None,
        must_wait: Callable[[int], bool] = lambda offset: False,
    ) -> None:
        """Take one step. `always` is an offset to fill whatever its rank.

        An offset that `must_wait` is filled only as a step's first choice.
        """
        edit_above = self.plan.editing_threshold
        edits = [
            offset
            for offset, offer in offers.items()
            if offset not in self.masked
            and edit_above is not None
            and offer.token != self.tokens[offset]
            and offer.confidence > edit_above
        ]
        self._post_steps += not self.masked
        self._edited = bool(edits or self.masked)
        open_offers = {offset: offers[offset] for offset in self._candidates()}
        fills = choose(self.plan.order, open_offers, self.masked, self._quota(), self.plan.is_sure)
        fills[1:] = [offset for offset in fills[1:] if not must_wait(offset)]
        self._saved += sum(not self.plan.is_sure(offers[at].confidence) for at in fills[1:])
        if not (self.masked - {*fills}) and self.plan.refines_from_savings and not self._refined:
            is_affordable = self._saved > self.plan.refine_steps
            self.plan = self.plan if is_affordable else replace(self.plan, refine_steps=0)
        for offset in fills + edits + ([] if always is None else [always]):
            self.tokens[offset], self._confidence[offset], _ = offers[offset]
            self.masked.discard(offset)
        self.step += 1
        while not self.masked and self._refined < self.plan.refine_steps:
            self._reopen_next_stretch()

    def reopen(self, offset: int) -> None:
        self.tokens[offset] = self.mask_id
        self.masked.add(offset)

    def _quota(self) -> int:
        """Past its schedule, or while refining, a step fills all that is open."""
        on_schedule = self.step < len(self.plan.quotas) and not self._refined
        return self.plan.quotas[self.step] if on_schedule else len(self.masked)

    def _candidates(self) -> list[int]:
        """The masks of as few leading sub-blocks as can meet the quota."""
        masked, size = sorted(self.masked), self.plan.sub_block_size
        if size is None or not masked:
            return masked
        last = masked[min(self._quota(), len(masked)) - 1] // size
        return [offset for offset in masked if offset // size <= last]

    def _reopen_next_stretch(self) -> None:
        """Refinement sweeps left to right, masking the less confident half of each stretch again."""
        count, parts = len(self.tokens) - self.num_fixed, self.plan.refine_steps
        stretch = range(*(self.num_fixed + count * (self._refined + i) // parts for i in (0, 1)))
        self._refined += 1
        for offset in sorted(stretch, key=self._confidence.__getitem__)[: -(-len(stretch) // 2)]:
            if self._confidence[offset] < _SETTLED:
                self.reopen(offset)

    def _wants_post_step(self) -> bool:
        plan = self.plan
        within_cap = plan.max_steps is None or self.step < plan.max_steps
        return (
            plan.editing_threshold is not None
            and self._edited
            and self._post_steps < plan.max_post_steps
            and within_cap
        )
