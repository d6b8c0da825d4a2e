"""Finds a model's LoRA adapters by name. Gateways use this too, so it must not import torch."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

ADAPTER_CONFIG = "adapter_config.json"
_NAME = re.compile(r"\w[\w.@+-]{0,127}")


@dataclass(frozen=True)
class AdapterPaths:
    """The configured adapters: those listed by name, and those in a folder."""

    named: Mapping[str, Path] = field(default_factory=dict)
    folder: Path | None = None
    """Each subfolder is served as an adapter of that name, as soon as it holds an adapter config."""

    def __bool__(self) -> bool:
        return bool(self.named or self.folder)

    def find(self, name: str) -> Path | None:
        """Returns the adapter's folder. `name` may come from a client, so it is never treated as a path."""
        if name in self.named:
            return self.named[name].expanduser()
        if self.folder is None or not _NAME.fullmatch(name):
            return None
        path = self.folder.expanduser() / name
        return path if os.path.isfile(path / ADAPTER_CONFIG) else None

    def names(self) -> list[str]:
        configs = self.folder.expanduser().glob(f"*/{ADAPTER_CONFIG}") if self.folder else ()
        found = sorted(filter(self.find, (config.parent.name for config in configs)))
        return list(dict.fromkeys([*self.named, *found]))
