"""How a sequence is divided into blocks, which decides the keys that each finished token attends to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Grid:
    """A sequence's block boundaries and attention pattern, and what else its prefix cache entries depend on."""

    size: int = 1
    origin: int = 0
    """A block starts here, and at every multiple of `size` before and after."""
    causal: bool = True
    """If true, a finished token attends to nothing after it. If false, it also attends to its whole block."""
    whole_blocks: bool = False
    """If true, a forward pass must hold all of a block or none of it."""
    adapter: str = ""
    """The digest of the LoRA adapter that the keys and values are computed with."""
    cache_salt: str = ""

    def block_start(self, index: int) -> int:
        """Returns the start of the block that holds `index`. It is negative in a short first block."""
        return index - (index - self.origin) % self.size

    def visible_until(self, index: int) -> int:
        return index + 1 if self.causal else self.block_start(index) + self.size

    @property
    def salt(self) -> bytes:
        """Seeds the prefix cache's hash. It is equal for two grids only if they may share cached pages."""
        blocks = "" if self.causal else f"{self.size} {self.origin % self.size}"
        return f"{blocks};{self.adapter};{self.cache_salt}".encode()


CAUSAL = Grid()
