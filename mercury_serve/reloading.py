"""Hot reloading of the "live" settings, which a running gateway can change without reloading a model."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mercury_engines import MercuryError
from mercury_serve.config import WHOLE_SERVICE, Settings, check_keys, validated

logger = logging.getLogger(__name__)

LIVE = frozenset(
    {"api_key", "keys", "max_body_bytes", "max_file_bytes", "content_filter"}
    | {"deadline_ms", "ttft_ms", "tpot_ms", "min_quality"}
)
REPLICA_BOUNDS = frozenset({"min_replicas", "max_replicas"})
"""Ray Serve applies these itself when its config changes. The gateways are only informed."""
_POLL_SECONDS = 1.0

Apply = Callable[[Sequence[Settings]], Awaitable[object]]
Follow = Callable[[Sequence[Settings], Apply], Awaitable[None]]
"""Takes the settings in use, and calls `Apply` with each change to them until it is cancelled."""


def live_values(models: Sequence[Settings]) -> dict[str, Any]:
    """Returns the live settings as the JSON that `with_live_values` takes, with `api_key` as a hash."""
    keys = [key.model_dump(mode="json", exclude_none=True) for key in models[0].listed_keys()]
    return models[0].model_dump(mode="json", include=set(LIVE & WHOLE_SERVICE)) | {
        "api_key": None,
        "keys": keys or None,
        "models": [m.model_dump(mode="json", include=set(LIVE - WHOLE_SERVICE)) for m in models],
    }


def with_live_values(models: Sequence[Settings], values: Mapping[str, Any]) -> list[Settings]:
    """Applies `values` to every model's settings, and then each entry of `values["models"]` to its model's."""
    shared = {name: value for name, value in values.items() if name != "models"}
    entries = values.get("models") or [{}] * len(models)
    if len(entries) != len(models):
        raise MercuryError(f"models has {len(entries)} entries, and {len(models)} are served")
    updated = []
    for settings, entry in zip(models, entries, strict=True):
        if wrong := sorted(
            (shared.keys() - LIVE | entry.keys() - (LIVE - WHOLE_SERVICE)) - REPLICA_BOUNDS
        ):
            raise MercuryError(f"{wrong[0]} is not a setting that can change there while serving")
        updated.append(validated(settings.model_dump(exclude_unset=True) | shared | entry))
    check_keys(updated)
    return updated


def require_keys_stay(before: Settings, after: Settings) -> None:
    """Refuses a change that removes every key, so that a truncated file cannot open the service to all."""
    if before.listed_keys() and not (after.listed_keys() or after.keys_file):
        raise MercuryError("no key would be left; serving without keys takes a restart")


def needing_restart(before: Sequence[Settings], after: Sequence[Settings]) -> list[str]:
    """Returns the names of the settings that have changed but are not live."""
    if [settings.name for settings in before] != [settings.name for settings in after]:
        return ["models"]
    pairs = zip(before, after, strict=True)
    differing = {name for old, new in pairs for name, was in old if was != getattr(new, name)}
    return sorted(differing - LIVE)


@contextmanager
def log_if_refused(
    source: str, report: Callable[[str, bool], None] | None = None
) -> Iterator[None]:
    """Logs a refusal of new settings instead of raising it. `report` is told whether there was one."""
    is_refused = False
    try:
        yield
    except MercuryError as error:
        is_refused = True
        message = "The change to %s is refused, and what was there still applies: %s"
        logger.error(message, source, error)
    if report:
        report(source, is_refused)


async def watch(path: Path | None, on_change: Callable[[], Awaitable[None]]) -> None:
    """Calls `on_change` once at first, since the file was read a while ago, and then after each change.

    It compares contents, because Kubernetes swaps a link two levels up and keeps no useful modification times.
    They must be equal in two polls in a row, so that a half-written file is not applied.
    """
    if path is None:
        return
    applied: object = object()
    seen = None
    while True:
        before, seen = seen, await asyncio.to_thread(_contents, path)
        if before == seen != applied:
            applied = seen
            await on_change()
        await asyncio.sleep(_POLL_SECONDS)


def _contents(path: Path) -> bytes | str:
    try:
        return path.expanduser().read_bytes()
    except OSError as error:
        return str(error)
