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
from mercury_engines.sampling import RUNGS
from mercury_serve.control.cost import CostModel
from mercury_serve.control.forecast import ReplicaProfile
from mercury_serve.control.ladder import Ladder, Pace

FORMAT_VERSION = 1
MIN_SPEED_UP = 1.05
"""A rung is kept if it yields this many times the tokens per step of the last rung that was kept."""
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

    @property
    def ladder(self) -> Ladder:
        records = ((rung, self.rungs[rung]) for rung in RUNGS if rung in self.rungs)
        paces = {
            rung: Pace(record.tokens_per_step, record.positions_per_step, record.rows_per_step)
            for rung, record in records
            if record.kept or rung == HIGH
        }
        harmless = takewhile(lambda rung: self.rungs[rung].quality >= MIN_DEFAULT_QUALITY, paces)
        return Ladder(paces, calibrated=True, floor=[HIGH, *harmless][-1])

    @property
    def profile(self) -> ReplicaProfile:
        return ReplicaProfile(self.cost, self.ladder, self.max_sequences, self.chunk_size)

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
        cost, records = self.cost, self.rungs.values()
        if HIGH not in self.rungs:
            return "it has no rung high"
        is_rising = list(cost.positions) == sorted(set(cost.positions))
        if not (is_rising and 2 <= len(cost.seconds) == len(cost.positions)):
            return "cost needs a time for each of two or more rising widths"
        positive = [self.max_sequences, self.chunk_size, *cost.seconds]
        positive += [n for r in records for n in (r.tokens_per_step, r.positions_per_step)]
        others = [cost.seconds_per_key, cost.seconds_per_row]
        others += [cost.seconds_per_sequence, cost.seconds_per_position]
        others += [n for r in records for n in (r.rows_per_step, r.quality)]
        if not (all(0 < n < math.inf for n in positive) and all(0 <= n < math.inf for n in others)):
            return "a size or a time is out of range"
        return None


def rungs_worth_keeping(tokens_per_step: Mapping[str, float]) -> list[str]:
    """Compares the rungs by steps and not by seconds, so that the ladder holds on other hardware."""
    kept = [HIGH]
    for rung in RUNGS[1:]:
        if tokens_per_step.get(rung, 0) >= MIN_SPEED_UP * tokens_per_step[kept[-1]]:
            kept.append(rung)
    return kept
