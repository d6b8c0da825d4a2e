"""Loads adapters when they are first asked for, and keeps those used last."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

from mercury_engines.errors import MercuryError, RequestError
from mercury_engines.models.adapter_places import ADAPTER_CONFIG, AdapterPlaces
from mercury_engines.models.adapters import ADAPTER_WEIGHTS, Adapter, AdapterFiles
from mercury_engines.models.model import Model


class AdapterShelf:
    """Safe to use from any thread. An adapter whose files have changed is read again."""

    def __init__(self, model: Model, places: AdapterPlaces, capacity: int) -> None:
        self._model, self._places, self.capacity = model, places, capacity
        self._recent: OrderedDict[Adapter, None] = OrderedDict()
        # Requests keep theirs alive, so one that left `_recent` is not read a second time.
        self._alive: WeakValueDictionary[object, Adapter] = WeakValueDictionary()
        self._lock = threading.Lock()
        if places.folder and not places.folder.expanduser().is_dir():
            raise MercuryError(f"adapter_dir {places.folder} is not a folder")
        for name, folder in places.named.items():
            with _blaming(name):
                self._open(folder.expanduser())

    def get(self, name: str) -> Adapter:
        folder = self._places.find(name)
        if folder is None:
            raise RequestError(f"there is no adapter {name[:200]!r}", "model", "model_not_found")
        version = (folder, *(_stamp(folder / file) for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)))
        if (adapter := self._alive.get(version)) is None:
            with _blaming(name, folder):
                adapter = self._open(folder).read()
        with self._lock:
            adapter = self._alive.setdefault(version, adapter)
            self._recent[adapter] = None
            self._recent.move_to_end(adapter)
            if len(self._recent) > self.capacity:
                self._recent.popitem(last=False)
        return adapter

    def _open(self, folder: Path) -> AdapterFiles:
        return AdapterFiles(folder, self._model.config, self._model.original)


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def _blaming(name: str, hidden: Path | None = None) -> Iterator[None]:
    """A caller is not told where the files are."""
    try:
        yield
    except MercuryError as error:
        cause = str(error).replace(f"{hidden}/", "") if hidden else error
        raise RequestError(
            f"the adapter {name} cannot be used: {cause}", "model", "invalid_adapter"
        ) from error
