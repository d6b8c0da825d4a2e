"""How long jobs report progress, without knowing how it is shown."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a task's name, the units done and the units in all."""


def silent(task: str, done: int, total: int) -> None:
    """Show nothing."""


def by_name(progress: Progress, task: str, total: int) -> Callable[[str], None]:
    """For a task that names each unit as it comes to it, perhaps more than once."""
    done: set[str] = set()

    def note(name: str) -> None:
        done.add(name)
        progress(task, len(done), total)

    return note
