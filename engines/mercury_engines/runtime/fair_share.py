"""Lets a tenant with nothing running go ahead of one that fills the batch or the KV cache."""

from collections import Counter
from collections.abc import Sequence

from mercury_engines.state.sequence import SequenceState


def left_out(
    waiting: Sequence[SequenceState], running: Sequence[SequenceState]
) -> SequenceState | None:
    """Returns the first waiting request that has not yet been given way to, of a tenant with none running."""
    served = {each.request.tenant for each in running if not each.request.background}
    others = (each for each in waiting if each.request.tenant not in served)
    return next((s for s in others if not (s.request.background or s.has_had_way)), None)


def giving_way(
    newcomer: SequenceState, pages: int, running: Sequence[SequenceState], is_full: bool
) -> SequenceState | None:
    """Returns the last sequence of a tenant that has more than its share, beside a request of `pages` pages.

    `is_full` says whether the batch has no slot left. A more urgent sequence never gives way, and neither does
    a tenant's only one once it has begun its answer.
    """
    slots, held = Counter[str](), Counter[str]()
    for each in running:
        slots[each.request.tenant] += 1
        held[each.request.tenant] += len(each.pages)
    for each in reversed(running):
        has_several = slots[each.request.tenant] > 1
        has_more_pages = held[each.request.tenant] > 2 * pages
        is_prefilling = each.num_cached < each.prompt_length
        is_over = (is_full and has_several) or (has_more_pages and (has_several or is_prefilling))
        if is_over and each.rank[0] >= newcomer.rank[0]:
            return each
    return None
