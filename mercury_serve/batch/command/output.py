"""A job's output: one file, or a folder of parts with a marker that says when it is complete.

A receipt is a file's SHA-256 and its name, as a line of `sha256sum`. It proves that the command wrote the file.
"""

import hashlib
import io
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate, count, takewhile
from typing import Any, NamedTuple

from mercury_engines import MercuryError
from mercury_serve.batch.command.files import StoragePath
from mercury_serve.batch.command.sinks import SUFFIXES

_MARKER = "_SUCCESS"
_HEADING = "# Written by mercury batch"
_PART = re.compile(r"part-[0-9]{5,}\.[a-z]+")


class Staged(NamedTuple):
    """A whole file that waits under a temporary name."""

    temporary: StoragePath
    place: StoragePath
    receipt: str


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
        if is_folder and path.size is not None:
            raise MercuryError(f"{path} is a file, so it cannot be a folder of parts")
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
        if self._marker.size is None:
            return None
        return sum(part.size or 0 for part in self._parts(self.part_suffix))

    def receipts(self, size: int | None = None) -> list[str]:
        """Returns receipts for the output as it is now, or for those of its files that add up to `size`."""
        if not self.part_suffix:
            is_found = self.path.size is not None and size in (None, self.path.size)
            return [_receipt(self.path)] if is_found else []
        for suffix in (self.part_suffix,) if size is None else SUFFIXES:
            parts = self._parts(suffix)
            sums = list(accumulate(part.size or 0 for part in parts))
            if size is None or size in sums:
                marker = [self._marker] if self._marker.size == 0 else []
                own = parts if size is None else parts[: sums.index(size) + 1]
                return [_receipt(file) for file in (*marker, *own)]
        return []

    def listed_receipts(self) -> list[str]:
        """Returns the receipts in the folder's marker, which outlast the job's state, and the marker's own."""
        listed = self._marker.read() if self.part_suffix and self._marker.size else None
        heading, *receipts = (listed or b"").decode(errors="replace").split("\n")
        return [_receipt(self._marker), *filter(None, receipts)] if heading == _HEADING else []

    def own_files(self, receipts: Collection[str]) -> list[StoragePath]:
        """Returns the files that these receipts, or those in the folder's marker, vouch for."""
        known = {*receipts, *self.listed_receipts()}
        names = {receipt.partition("  ")[2] for receipt in known}
        return [file for file in self._files() if file.name in names and _receipt(file) in known]

    def replaceable(self, receipts: Collection[str]) -> list[StoragePath]:
        """Returns `own_files`. Raises if another file would be overwritten, or be taken for a part."""
        own = self.own_files(receipts)
        paths = {file.path for file in own}
        for file in self._files():
            if file.path not in paths and (file.suffix == self.suffix or file.name == _MARKER):
                advice = "move it" if self.part_suffix else "move it, add --overwrite"
                raise MercuryError(
                    f"{file} is not a file as mercury batch wrote it; {advice}, or name another output"
                )
        return own

    @contextmanager
    def staging(
        self, writers: Iterator[Callable[[Any], None]], folder: StoragePath
    ) -> Iterator[list[Staged]]:
        """Writes all the files into `folder`, so that an error leaves an earlier output as it was."""
        staged = []
        with ExitStack() as temporaries:
            for number, write in enumerate(writers):
                temporary = temporaries.enter_context((folder / "output").unfinished())
                with temporary.creating() as file, _Hashing(file) as hashing:
                    write(hashing)
                place = self._part(number, self.suffix) if self.part_suffix else self.path
                staged.append(Staged(temporary, place, f"{hashing.sum.hexdigest()}  {place.name}"))
            yield staged

    def publish(
        self, staged: list[Staged], replaced: list[StoragePath], confirm: Callable[[], None]
    ) -> None:
        """`confirm` raises if this run may no longer write."""
        if self.part_suffix:
            self.path.make_folder()
            for file in replaced:  # The marker sorts first.
                confirm()
                file.remove()
        for each in staged:
            confirm()
            each.temporary.move_to(each.place)
        if self.part_suffix:
            lines = (_HEADING, *(each.receipt for each in staged))
            self._marker.write("".join(f"{line}\n" for line in lines).encode())

    @property
    def _marker(self) -> StoragePath:
        return self.path / _MARKER

    def _part(self, number: int, suffix: str) -> StoragePath:
        return self.path / f"part-{number:05}{suffix}"

    def _parts(self, suffix: str) -> list[StoragePath]:
        """Returns the parts that are numbered from 0 without a gap."""
        numbered = (self._part(number, suffix) for number in count())
        return list(takewhile(lambda part: part.size is not None, numbered))

    def _files(self) -> list[StoragePath]:
        """Returns whatever has one of the names that the command gives to an output's files."""
        if not self.part_suffix:
            return [] if self.path.size is None else [self.path]
        found = self.path.children()
        return [each for each in found if each.name == _MARKER or _PART.fullmatch(each.name)]


def _receipt(file: StoragePath) -> str:
    with file.open() as stream:
        return f"{hashlib.file_digest(stream, 'sha256').hexdigest()}  {file.name}"


class _Hashing(io.RawIOBase):
    """Passes bytes on to a file, and hashes them."""

    def __init__(self, file: Any) -> None:
        self._file, self.sum = file, hashlib.sha256()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._file.tell())

    def write(self, data: Any) -> int:
        self.sum.update(data)
        self._file.write(data)
        return len(data)
