"""The callback by which long tasks report their progress, without knowing how it is displayed."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""It is called with the task's name, the number of units done, and the total number."""


def silent(task: str, done: int, total: int) -> None:
    """Reports nothing."""


def by_name(progress: Progress, task: str, total: int) -> Callable[[str], None]:
    """Returns a callback that takes the name of a unit of work, and counts each name only once."""
    done: set[str] = set()

    def note(name: str) -> None:
        done.add(name)
        progress(task, len(done), total)

    return note
