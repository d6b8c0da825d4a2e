"""Where a model's LoRA adapters are. Free of torch, since gateways must know too."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

ADAPTER_CONFIG = "adapter_config.json"
_NAME = re.compile(r"\w[\w.@+-]{0,127}")


@dataclass(frozen=True)
class AdapterPaths:
    named: Mapping[str, Path] = field(default_factory=dict)
    folder: Path | None = None
    """Each of its subfolders is an adapter of that name, from the moment that it has a config."""

    def __bool__(self) -> bool:
        return bool(self.named or self.folder)

    def find(self, name: str) -> Path | None:
        """`name` may be a caller's text, and is never taken as a path."""
        if name in self.named:
            return self.named[name].expanduser()
        if self.folder is None or not _NAME.fullmatch(name):
            return None
        place = self.folder.expanduser() / name
        return place if os.path.isfile(place / ADAPTER_CONFIG) else None

    def names(self) -> list[str]:
        configs = self.folder.expanduser().glob(f"*/{ADAPTER_CONFIG}") if self.folder else ()
        found = sorted(filter(self.find, (config.parent.name for config in configs)))
        return list(dict.fromkeys([*self.named, *found]))
