"""The settings that a running gateway can take up, with no model reloaded."""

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
    {"api_key", "keys", "max_body_bytes", "max_file_bytes", "deadline_ms", "content_filter"}
)
BOUNDS = frozenset({"min_replicas", "max_replicas"})
"""A Serve config changes these itself, and only tells the gateways."""
_POLL_SECONDS = 1.0

Apply = Callable[[Sequence[Settings]], Awaitable[object]]
Follow = Callable[[Sequence[Settings], Apply], Awaitable[None]]
"""Given the settings that are served, it applies their changes until it is cancelled."""


def live_values(models: Sequence[Settings]) -> dict[str, Any]:
    """As JSON, in the shape that `with_live` takes. `api_key` goes as its hash."""
    keys = [key.model_dump(mode="json", exclude_none=True) for key in models[0].listed_keys()]
    return models[0].model_dump(mode="json", include=set(LIVE & WHOLE_SERVICE)) | {
        "api_key": None,
        "keys": keys or None,
        "models": [m.model_dump(mode="json", include=set(LIVE - WHOLE_SERVICE)) for m in models],
    }


def with_live(models: Sequence[Settings], values: Mapping[str, Any]) -> list[Settings]:
    """`values` replace settings of all the models, and then each entry of its `models` those of one."""
    shared = {name: value for name, value in values.items() if name != "models"}
    entries = values.get("models") or [{}] * len(models)
    if len(entries) != len(models):
        raise MercuryError(f"models has {len(entries)} entries, and {len(models)} are served")
    changed = []
    for settings, entry in zip(models, entries, strict=True):
        if wrong := sorted((shared.keys() - LIVE | entry.keys() - (LIVE - WHOLE_SERVICE)) - BOUNDS):
            raise MercuryError(f"{wrong[0]} is not a setting that can change there while serving")
        changed.append(validated(settings.model_dump(exclude_unset=True) | shared | entry))
    check_keys(changed)
    return changed


def require_keys_stay(before: Settings, after: Settings) -> None:
    """A file that was cut short must not open the service to all."""
    if before.listed_keys() and not (after.listed_keys() or after.keys_file):
        raise MercuryError("no key would be left; serving without keys takes a restart")


def needing_restart(before: Sequence[Settings], after: Sequence[Settings]) -> list[str]:
    """The settings that differ, and are not live."""
    if [settings.name for settings in before] != [settings.name for settings in after]:
        return ["models"]
    pairs = zip(before, after, strict=True)
    return sorted(
        {name for old, new in pairs for name, was in old if was != getattr(new, name)} - LIVE
    )


@contextmanager
def keeping_the_old(source: str, tell: Callable[[str, bool], None] | None = None) -> Iterator[None]:
    """Log a refusal of new settings rather than raise it. `tell` learns whether there was one."""
    is_refused = False
    try:
        yield
    except MercuryError as error:
        is_refused = True
        logger.error(
            "The change to %s is refused, and what was there still applies: %s", source, error
        )
    if tell:
        tell(source, is_refused)


async def watch(path: Path | None, changed: Callable[[], Awaitable[None]]) -> None:
    """Calls `changed` once at first, since the file was read a while ago, and then after each change.

    Contents are compared, because Kubernetes swaps a link two levels up and keeps no useful times.
    They must stand for one poll, so that a file is not taken while it is written.
    """
    if path is None:
        return
    taken: object = object()
    seen = None
    while True:
        before, seen = seen, await asyncio.to_thread(_contents, path)
        if before == seen != taken:
            taken = seen
            await changed()
        await asyncio.sleep(_POLL_SECONDS)


def _contents(path: Path) -> bytes | str:
    try:
        return path.expanduser().read_bytes()
    except OSError as error:
        return str(error)
