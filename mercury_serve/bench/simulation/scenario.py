"""What is simulated: the hardware, the traffic and the service's settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mercury_engines.hooks import HIGH
from mercury_serve.bench.traces import Arrival
from mercury_serve.control.cost import CostModel
from mercury_serve.control.forecast import Forecast, ReplicaProfile
from mercury_serve.control.ladder import Ladder, Pace
from mercury_serve.protocol.objectives import Objectives

SPREAD_SECONDS = 10
"""When a trace is scaled, each request's copies arrive within a window this long."""

ASSUMED_SOURCE = (
    "assumed, not measured: an 8B block-diffusion model in bf16 on an H100-class GPU "
    "(16.4 GB of weights read at 2.7 TB/s; 16.4 GFLOP a position at 500 TFLOP/s; 147 kB a cached token)"
)
_ASSUMED_TOKENS = {HIGH: 2.0, "medium": 2.7, "low": 4.0, "instant": 6.4}
ASSUMED_PROFILE = ReplicaProfile(
    # Memory-bound up to 185 positions, then compute-bound. Python adds 0.5 ms, plus 30 us a sequence.
    CostModel((1, 185, 2048), (0.0066, 0.0066, 0.0677), 147e3 / 2.7e12, 0.0, 30e-6),
    Ladder({rung: Pace(tokens, 32, 32) for rung, tokens in _ASSUMED_TOKENS.items()}),
    max_sequences=64,
    chunk_size=2048,
)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """The inputs that all policies share in one comparison."""

    trace: Sequence[Arrival]
    profile: ReplicaProfile
    mean_gpus: float | None
    """The mean demand, in GPUs, that the trace is scaled to. None replays the trace as it is."""
    objectives: Objectives
    min_quality: str
    known_lengths: bool
    min_replicas: int
    max_replicas: int
    max_queue: int
    startup_seconds: float
    scale_down_seconds: float
    target_utilization: float
    sample_replicas: int
    seed: int
    quality_budget: float | None = None
    cached_tokens: int = 0
    """The length of a prefix that all prompts share, and that every replica has cached."""

    def cached(self, prompt: int) -> int:
        return min(self.cached_tokens, prompt - 1)

    @cached_property
    def patience(self) -> float:
        """About the seconds that a request may take, by its tightest objective."""
        deadline, ttft, tpot = self.objectives
        return min(deadline, 2 * ttft, 100 * tpot)

    @cached_property
    def seconds(self) -> float:
        return self.trace[-1].seconds + (SPREAD_SECONDS if self.mean_gpus else 0)

    @cached_property
    def work(self) -> list[float]:
        """Each request's GPU-seconds at full quality, in a full batch."""
        price = Forecast(self.profile).work
        return [
            price(prompt - self.cached(prompt), prompt, answer) for _, prompt, answer in self.trace
        ]

    @cached_property
    def copies(self) -> float:
        """How many requests each request of the trace stands for."""
        return self.mean_gpus * self.seconds / sum(self.work) if self.mean_gpus else 1.0

    @cached_property
    def max_overload(self) -> float:
        """Traffic beyond this multiple of capacity could not be on time, so it is counted and not simulated."""
        return max(4.0, 2 * (1 + self.patience / SPREAD_SECONDS))

    @cached_property
    def tick(self) -> float:
        """The seconds between two deliveries of arrivals, and between two decisions of the controller."""
        return min(0.25, max(0.01, self.patience / 16))
