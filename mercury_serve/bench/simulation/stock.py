"""The baseline's autoscaler: Ray Serve's default policy, which counts requests, on a simulated clock."""

import math
from collections import deque
from dataclasses import dataclass

from mercury_serve.control.scaling import FleetSnapshot


@dataclass(frozen=True)
class StockTuning:
    """The baseline's settings, named as in Ray's `AutoscalingConfig`."""

    target_ongoing_requests: float
    downscale_delay_s: float
    downscaling_factor: float = 1.0
    upscaling_factor: float = 1.0
    upscale_delay_s: float = 0.0
    look_back_period_s: float = 10.0


class StockAutoscaler:
    """Aims for `target_ongoing_requests` on each replica, with Ray's damping and delays."""

    def __init__(self, tuning: StockTuning) -> None:
        self._tuning = tuning
        self._counts: deque[tuple[float, float]] = deque()
        self._direction, self._since = 0, 0.0

    def decide(self, fleet: FleetSnapshot) -> int:
        tuning, counts = self._tuning, self._counts
        counts.append((fleet.now, fleet.requests))
        while counts[0][0] <= fleet.now - tuning.look_back_period_s:
            counts.popleft()
        desired = sum(count for _, count in counts) / len(counts) / tuning.target_ongoing_requests
        change = desired - fleet.running
        factor = tuning.upscaling_factor if change > 0 else tuning.downscaling_factor
        wanted = math.ceil(fleet.running + factor * change)
        if math.ceil(desired) < fleet.running == wanted:
            wanted -= 1
        direction = (wanted > fleet.target) - (wanted < fleet.target)
        if direction != self._direction:
            self._direction, self._since = direction, fleet.now
        delay = tuning.upscale_delay_s if direction > 0 else tuning.downscale_delay_s
        if fleet.now - self._since < delay:
            return fleet.target
        self._direction = 0
        return wanted if fleet.target == 1 else max(1, wanted)
