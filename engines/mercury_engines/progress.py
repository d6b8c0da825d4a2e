"""How long jobs report progress, without knowing how it is shown."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a task's name, the units done and the units in all."""


def silent(task: str, done: int, total: int) -> None:
    """Show nothing."""
