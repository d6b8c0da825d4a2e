"""Where a sequence's blocks lie, and so which keys each finished token sees."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Grid:
    size: int = 1
    origin: int = 0
    """A block starts here, and at every multiple of `size` before and after."""
    causal: bool = True
    """A finished token sees nothing after it. Otherwise it sees the rest of its block."""
    adapter: str = ""
    """The digest of the adapter under which keys are made."""
    cache_salt: str = ""

    def block_start(self, index: int) -> int:
        """Negative within a short first block."""
        return index - (index - self.origin) % self.size

    def visible_until(self, index: int) -> int:
        return index + 1 if self.causal else self.block_start(index) + self.size

    @property
    def salt(self) -> bytes:
        """Equal for two grids only if equal tokens get equal keys under both, and may share them."""
        blocks = "" if self.causal else f"{self.size} {self.origin % self.size}"
        return f"{blocks};{self.adapter};{self.cache_salt}".encode()


CAUSAL = Grid()
