"""The file in which `mercury eval --calibrate` stores what each rung saves and loses."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mercury_engines import MercuryError
from mercury_engines.files import read_json, require_version, require_writable, write_json
from mercury_engines.hooks import HIGH
from mercury_engines.sampling import INSTANT, RUNGS
from mercury_serve.control.cost import CostModel
from mercury_serve.control.forecast import ReplicaProfile
from mercury_serve.control.ladder import Ladder, Pace, own_rungs

FORMAT_VERSION = 1
MIN_SPEED_UP = 1.05
"""A rung is kept if it finishes answers this many times as fast as the last rung that was kept."""
MIN_DEFAULT_QUALITY = 0.97
"""The default `min_quality` is the lowest rung that keeps this share of the score."""


@dataclass(frozen=True, kw_only=True)
class RungRecord:
    """What was measured at one rung. The counts are averages for one sequence."""

    tokens_per_step: float
    positions_per_step: float
    rows_per_step: float
    quality: float
    """The rung's score relative to that of `high`, which is 1."""
    kept: bool
    length: float = 1.0
    """The length of the rung's answers, relative to `high`'s."""
    in_batch: Pace | None = None
    """The pace in a batch of the calibration's `batch_size`."""

    @property
    def pace(self) -> Pace:
        return Pace(self.tokens_per_step, self.positions_per_step, self.rows_per_step)


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The measured ladder of one model and decoding method."""

    model: str
    fingerprint: str
    method: str
    measure: str
    """Describes what `quality` measures, and on which data."""
    rungs: dict[str, RungRecord]
    backend: str
    cost: CostModel
    """Step times of the machine that measured. Only the simulator reads them: a replica times its own."""
    max_sequences: int
    chunk_size: int
    batch_size: int = 1
    drafter: str | None = None
    """The draft model's fingerprint. With `draft_cost`, its step times, `instant` is that model's rung."""
    draft_cost: CostModel | None = None

    @property
    def ladder(self) -> Ladder:
        records = {rung: self.rungs[rung] for rung in own_rungs(self.method) if rung in self.rungs}
        kept = {rung: record for rung, record in records.items() if record.kept or rung == HIGH}
        # `instant` is never a default, whatever it scored.
        harmless = takewhile(
            lambda r: r != INSTANT and kept[r].quality >= MIN_DEFAULT_QUALITY, kept
        )
        return self._ladder_of(kept, [HIGH, *harmless][-1])

    @property
    def draft_ladder(self) -> Ladder | None:
        record = self.rungs.get(INSTANT)
        return self._ladder_of({HIGH: record}, HIGH) if record and self.draft_cost else None

    @property
    def profile(self) -> ReplicaProfile:
        sizes, ladder = (self.max_sequences, self.chunk_size), self.draft_ladder
        draft = (
            ReplicaProfile(self.draft_cost, ladder, *sizes) if self.draft_cost and ladder else None
        )
        return ReplicaProfile(self.cost, self.ladder, *sizes, draft)

    def _ladder_of(self, records: Mapping[str, RungRecord], floor: str) -> Ladder:
        in_batch = {rung: record.in_batch for rung, record in records.items() if record.in_batch}
        return Ladder(
            {rung: record.pace for rung, record in records.items()},
            calibrated=True,
            floor=floor,
            batch_paces=in_batch if len(in_batch) == len(records) else None,
            batch_size=self.batch_size,
            lengths={rung: record.length for rung, record in records.items()},
            quality={rung: record.quality for rung, record in records.items()},
        )

    def save(self, path: Path) -> None:
        require_writable(path.parent, "choose another calibration or cache_dir")
        write_json(path, {"format_version": FORMAT_VERSION} | asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Calibration":
        raw: dict[str, Any] = read_json(path)
        require_version(raw, FORMAT_VERSION, path)
        try:
            calibration = TypeAdapter(cls).validate_python(raw)
            fault = calibration._fault()
        except ValidationError as error:
            first = error.errors()[0]
            fault = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        if fault:
            raise MercuryError(f"{path} is damaged ({fault}); run `mercury eval --calibrate` again")
        return calibration

    def _fault(self) -> str | None:
        costs, records = [self.cost, *filter(None, [self.draft_cost])], self.rungs.values()
        if HIGH not in self.rungs:
            return "it has no rung high"
        positive: list[float] = [self.max_sequences, self.chunk_size, self.batch_size]
        others = [record.quality for record in records]
        for cost in costs:
            is_rising = list(cost.positions) == sorted(set(cost.positions))
            if not (is_rising and 2 <= len(cost.seconds) == len(cost.positions)):
                return "cost needs a time for each of two or more rising widths"
            positive += cost.seconds
            others += [cost.seconds_per_key, cost.seconds_per_row]
            others += [cost.seconds_per_sequence, cost.seconds_per_position]
        for record in records:
            for pace in filter(None, (record.pace, record.in_batch)):
                positive += [pace.tokens, pace.positions, record.length]
                others.append(pace.rows)
        if not (all(0 < n < math.inf for n in positive) and all(0 <= n < math.inf for n in others)):
            return "a size or a time is out of range"
        return None


def rungs_worth_keeping(speed_ups: Mapping[str, float]) -> list[str]:
    """Takes how many times as fast as `high` each rung finishes an answer."""
    kept = [HIGH]
    for rung in RUNGS[1:]:
        if speed_ups.get(rung, 0) >= MIN_SPEED_UP * speed_ups[kept[-1]]:
            kept.append(rung)
    return kept
