"""A job's output: one file, or a folder of parts with a marker that says when it is complete."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from mercury_engines import MercuryError
from mercury_serve.batch.command.files import StoragePath
from mercury_serve.batch.command.sinks import SUFFIXES

_MARKER = "_SUCCESS"
_OWN_FILE = re.compile(rf".*/(part-[0-9]{{5,}}\.[a-z]+|{_MARKER})")


@dataclass(frozen=True)
class Output:
    path: StoragePath
    part_suffix: str | None = None
    """Set if the output is a folder."""

    @classmethod
    def of(cls, name: str, part_format: str | None = None) -> "Output":
        """A name that ends in a slash means a folder, and so does giving the parts' format."""
        path, is_folder = StoragePath.of(name), part_format or name.endswith("/")
        if not is_folder and (path.suffix not in SUFFIXES or path.is_folder):
            raise MercuryError(
                "the output must be a file that ends in .jsonl, .csv, .xlsx or .parquet, or a folder that "
                f"ends in a slash, unlike {path}"
            )
        return cls(path, f".{part_format or 'parquet'}" if is_folder else None)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def suffix(self) -> str:
        return self.part_suffix or self.path.suffix

    @property
    def exists(self) -> bool:
        return self.path.size is not None or (self.path.is_folder and bool(self.path.children()))

    @property
    def size(self) -> int | None:
        """The size in bytes, or None unless the output is complete."""
        if not self.part_suffix:
            return self.path.size
        is_complete = (self.path / _MARKER).size is not None
        return sum(file.size or 0 for file in self._own_files()) if is_complete else None

    def write(
        self, writers: Iterator[Callable[[Any], None]], near: str, check: Callable[[], None]
    ) -> None:
        """`check` raises if this run may no longer write. On a disk, unfinished files start with `near`."""
        if self.part_suffix:
            self.path.make_folder()
            check()
            for file in self._own_files():  # The marker sorts first.
                file.remove()
        for number, write in enumerate(writers):
            place = self.path / f"part-{number:05}{self.suffix}" if self.part_suffix else self.path
            with place.writing(near) as file:
                write(file)
                check()
        if self.part_suffix:
            (self.path / _MARKER).write(b"")

    def _own_files(self) -> list[StoragePath]:
        return [child for child in self.path.children() if _OWN_FILE.fullmatch(child.path)]
