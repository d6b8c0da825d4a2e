"""Loads LoRA adapters on first use, and keeps the most recently used ones in memory."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

from mercury_engines.errors import MercuryError, RequestError
from mercury_engines.models.model import Model
from mercury_engines.models.sources.adapter_paths import ADAPTER_CONFIG, AdapterPaths
from mercury_engines.models.weights.adapters import ADAPTER_WEIGHTS, Adapter, AdapterFiles

_STABLE_SECONDS = 1.0  # Files are read only once they have been unchanged for this long.
_MAX_WAIT_SECONDS = 5.0

_Version = tuple[Path, tuple[tuple[int, ...] | None, ...]]


class AdapterCache:
    """A thread-safe LRU cache of adapters. An adapter whose files have changed is read again."""

    def __init__(self, model: Model, paths: AdapterPaths, capacity: int) -> None:
        self._model, self._paths, self._capacity = model, paths, capacity
        self._recent: OrderedDict[Adapter, None] = OrderedDict()
        # Requests keep their adapters alive, so one that was evicted while in use is not read twice.
        self._alive: WeakValueDictionary[object, Adapter] = WeakValueDictionary()
        self._lock = threading.Lock()
        if paths.folder and not paths.folder.expanduser().is_dir():
            raise MercuryError(f"adapter_dir {paths.folder} is not a folder")
        for name, folder in paths.named.items():
            with _as_request_error(name):
                self._open(folder.expanduser())

    def get(self, name: str) -> Adapter:
        folder = self._paths.find(name)
        if folder is None:
            raise RequestError(f"there is no adapter {name[:200]!r}", "model", "model_not_found")
        version = _version(folder)
        if (adapter := self._alive.get(version)) is None:
            with _as_request_error(name, folder):
                version, adapter = self._read_when_stable(folder)
        with self._lock:
            adapter = self._alive.setdefault(version, adapter)
            self._recent[adapter] = None
            self._recent.move_to_end(adapter)
            if len(self._recent) > self._capacity:
                self._recent.popitem(last=False)
        return adapter

    def _read_when_stable(self, folder: Path) -> tuple[_Version, Adapter]:
        """Waits until the files are stable, since recently changed ones may be only partly copied."""
        give_up = time.monotonic() + _MAX_WAIT_SECONDS
        while time.monotonic() < give_up:
            version = _, stamps = _version(folder)
            age = time.time() - max((stamp[-1] for stamp in stamps if stamp), default=0) / 1e9
            time.sleep(min(max(0.0, _STABLE_SECONDS - age), _STABLE_SECONDS))
            if _version(folder) == version:
                adapter = self._open(folder).read()
                if _version(folder) == version:
                    return version, adapter
        raise MercuryError("its files are still being written")

    def _open(self, folder: Path) -> AdapterFiles:
        return AdapterFiles(folder, self._model.config, self._model.original)


def _version(folder: Path) -> _Version:
    return folder, tuple(_stamp(folder / file) for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS))


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    # This uses ctime because a copy may preserve mtime.
    return status.st_ino, status.st_size, status.st_ctime_ns


@contextmanager
def _as_request_error(name: str, hidden: Path | None = None) -> Iterator[None]:
    """Turns a load error into a `RequestError`, without the folder `hidden`, which clients must not see."""
    try:
        yield
    except MercuryError as error:
        cause = str(error).replace(f"{hidden}/", "") if hidden else error
        message = f"the adapter {name} cannot be used: {cause}"
        raise RequestError(message, "model", "invalid_adapter") from error
