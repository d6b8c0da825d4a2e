"""The gateway's threads, by the kind of work that they do."""

from mercury_serve.lanes import Lane, LongWorkLane

LARGE_BYTES = 32_768

SMALL_BODIES = Lane("small-bodies", threads=16, share=4)
LARGE_BODIES = LongWorkLane("large-bodies", threads=4, share=1)
GRAMMARS = Lane("grammars", threads=4, share=2)
"""A grammar may take seconds to compile, or an answer to check against its schema, however small it is."""
FILTERS = Lane("filter", threads=32, share=16)
"""The content filter runs the operator's own code, which may be slow."""


def lane_for(size: int, has_grammar: bool = False) -> Lane:
    if size > LARGE_BYTES:
        return LARGE_BODIES
    return GRAMMARS if has_grammar else SMALL_BODIES
