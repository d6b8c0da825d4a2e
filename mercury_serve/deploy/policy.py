"""Ray Serve's autoscaling policy, as a thin adapter over `control.scaling`. It runs in Serve's controller."""

import math
import time
from dataclasses import fields
from typing import Any

from ray.serve.config import AutoscalingContext

from mercury_serve.config import Settings
from mercury_serve.control.scaling import Autoscaler, FleetSnapshot, Load, ScalingRules

_STALE_SECONDS = 10.0


class FullQualityPolicy:
    """Turns Serve's metrics into the autoscaler's input. Serve configs refer to this class by name."""

    def __init__(self, **rules: Any) -> None:
        """Rules that a Serve config leaves out have the settings' defaults."""
        defaults = {f.name: Settings.model_fields[f.name].default for f in fields(ScalingRules)}
        self._autoscaler = Autoscaler(ScalingRules(**defaults | rules))
        self._arrivals: dict[object, tuple[float, float]] = {}
        """For each replica, the timestamp of its newest report, and when that was first seen here."""

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        now, metrics = context.current_time or time.time(), context.raw_metrics or {}
        loads, earlier, self._arrivals = [], self._arrivals, {}
        for replica in context.running_replicas:
            latest = [
                point
                for name in Load._fields
                for point in metrics.get(name, {}).get(replica, [])[-1:]
            ]
            if len(latest) < len(Load._fields):
                continue
            # A report's age is taken from its arrival, because the replica's clock may be wrong.
            stamp, seen = earlier.get(replica, (None, now))
            seen = seen if stamp == latest[0].timestamp else now
            self._arrivals[replica] = latest[0].timestamp, seen
            if now - seen < _STALE_SECONDS and all(math.isfinite(p.value) for p in latest):
                loads.append(Load(*(point.value for point in latest)))
        current, target = context.current_num_replicas, context.target_num_replicas
        observed = FleetSnapshot(now, current, target, loads, context.total_num_requests)
        return self._autoscaler.decide(observed), {}
