"""What a job keeps beside its output, in `OUT.mercury/`. docs/batch.md describes the format."""

import json
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mercury_engines import MercuryError
from mercury_engines.files import require_version
from mercury_serve.batch.command.places import Place
from mercury_serve.batch.rows import Outcome

FORMAT_VERSION = 2
_SEGMENT_BYTES = 256 * 1024


@dataclass(kw_only=True)
class Manifest:
    id: str
    identity: dict[str, Any]
    """All that the answers depend on."""
    summary: dict[str, Any] | None = None
    """Set once the output is in place, like its size."""
    output_bytes: int | None = None
    may_retry: bool = False
    """Some rows failed through no fault of theirs, so the journal is kept."""
    is_from_version_1: bool = False
    """Such a job reads its input to the end as it began to."""

    @classmethod
    def new(cls, identity: dict[str, Any]) -> "Manifest":
        return cls(id=uuid.uuid4().hex, identity=identity)

    @classmethod
    def read(cls, folder: Place) -> "Manifest | None":
        place = folder / "job.json"
        if (data := place.read()) is None:
            return None
        try:
            fields = json.loads(data)
            if fields.get("format_version") == 1:
                fields["identity"].pop("min_quality", None)  # It may now change between runs.
                fields.update(format_version=FORMAT_VERSION, is_from_version_1=True)
            require_version(fields, FORMAT_VERSION, Path(place.path))
            del fields["format_version"]
            return cls(**fields)
        except (ValueError, TypeError, AttributeError, KeyError):
            raise MercuryError(f"{place} is damaged") from None

    def write(self, folder: Place) -> None:
        fields = {"format_version": FORMAT_VERSION, **asdict(self)}
        (folder / "job.json").write(json.dumps(fields, indent=2).encode())

    def differences(self, identity: dict[str, Any]) -> list[str]:
        """A setting that an earlier release did not have counts as unset."""
        names = self.identity.keys() | identity.keys()
        return sorted(name for name in names if self.identity.get(name) != identity.get(name))


class Journal:
    """Finished rows. The newest segment is written anew each time, since a store cannot append."""

    def __init__(self, folder: Place) -> None:
        self._folder = folder
        self._run, self._segments = uuid.uuid4().hex[:8], 0
        self._newest = b""

    def add(self, outcomes: Iterable[tuple[int, str]]) -> None:
        """Each is a row's number and its encoded outcome."""
        lines = b"".join(b"[%d,%s]\n" % (number, text.encode()) for number, text in outcomes)
        (self._folder / f"{self._run}-{self._segments:06}.jsonl").write(self._newest + lines)
        self._newest += lines
        if len(self._newest) > _SEGMENT_BYTES:
            self._segments, self._newest = self._segments + 1, b""

    def read(self) -> Iterator[tuple[int, str]]:
        """A line that was damaged, or whose row may be retried, is passed over, so that row is done again."""
        for segment in self._folder.children():
            for line in (segment.read() or b"").splitlines() if segment.suffix == ".jsonl" else ():
                try:
                    number, fields = json.loads(line)
                    if not (outcome := Outcome(*fields)).may_be_retried:
                        yield number, outcome.encode()
                except (ValueError, TypeError):
                    continue
