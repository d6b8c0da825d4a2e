"""Builds and verifies folders of plans. The manifest is written last, and only plans that match it are run."""

import hashlib
import json
import logging
import platform
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from mercury_engines.backends.builds import cache_root
from mercury_engines.backends.onnx.format import GRAPH_VERSION
from mercury_engines.backends.parallel.shard import Shard
from mercury_engines.backends.tensorrt.library import DATA_CENTRE, Library
from mercury_engines.backends.tensorrt.ranges import PluginRanges, Ranges
from mercury_engines.errors import MercuryError
from mercury_engines.files import (
    read_json,
    replacing,
    require_version,
    require_writable,
    scratch_folder,
    write_json,
)
from mercury_engines.machine import usable_memory
from mercury_engines.models.model import Model
from mercury_engines.models.weights.packed import GROUP
from mercury_engines.options import DEFAULT_VARIANT, Variant
from mercury_engines.progress import Progress, silent

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_KIND = "mercury-serve TensorRT plans"
_COMPILER_VERSION = 1  # Raise this when the builder's flags change.
_BUILD_COPIES = 3  # The compiler's peak memory, in copies of the weights.
_LOCK, _SCRATCH = ".lock", ".partial"
_ADVICE = "choose another output folder or cache_dir"


@dataclass(frozen=True)
class PlanSpec:
    """Everything that a model's plans depend on, and so the key of their cache."""

    model: Model
    library: Library
    precision: str
    ranges: Ranges
    variant: Variant = DEFAULT_VARIANT

    @property
    def graphs(self) -> list[str]:
        return ["decoder", "head", *(["denoiser", "readout"] if self.model.denoiser else [])]

    @property
    def has_plugin(self) -> bool:
        return isinstance(self.ranges, PluginRanges)

    def key(self) -> dict[str, Any]:
        model = self.model
        optional = {
            "attention": "plugin" if self.has_plugin else None,
            "shard": [model.rank, model.size] if isinstance(model, Shard) else None,
        }
        return {name: value for name, value in optional.items() if value} | {
            "library": self.library.name,
            "library_version": self.library.version,
            "platform": f"{platform.system()}-{platform.machine()}",
            "target": self.library.target,
            "gpu": self.library.gpu_name,
            "model": self.model.fingerprint,
            "weights": self.model.digest,
            "precision": self.precision
            + (" with an int8 cache" if self.variant.int8_cache else ""),
            "graph_version": f"{GRAPH_VERSION}.{_COMPILER_VERSION}",
            "ranges": asdict(self.ranges),
            "profiles": {g: [list(p) for p in self.ranges.profiles(g)] for g in self.graphs},
        }

    def cache_folder(self, cache_dir: Path | None) -> Path:
        digest = hashlib.sha256(json.dumps(self.key(), sort_keys=True).encode()).hexdigest()
        name = f"{self.library.target}-{self.precision}-{digest[:32]}"
        return cache_root(cache_dir) / "tensorrt" / name


def verify(folder: Path, spec: PlanSpec) -> None:
    """Raises if the plans were built for another spec, or have changed since they were built."""
    manifest = _read_manifest(folder)
    for name, wanted in ({"attention": None, "shard": None} | spec.key()).items():
        if (found := manifest["key"].get(name)) != wanted:
            raise MercuryError(
                f"the plans in {folder} were built for {name.replace('_', ' ')} {found}, "
                f"and this needs {wanted}"
            )
    for graph in spec.graphs:
        path = folder / f"{graph}.plan"
        if not path.is_file() or _sha256(path) != manifest["plans"].get(graph, {}).get("sha256"):
            raise MercuryError(f"{path} is missing, cut off or changed")


def is_built(folder: Path, spec: PlanSpec) -> bool:
    try:
        verify(folder, spec)
    except MercuryError:
        return False
    return True


def adopt(folder: Path, spec: PlanSpec) -> PlanSpec:
    """Verifies the user's plans and returns their spec, which may allow longer inputs than `spec` does."""
    try:
        key = _read_manifest(folder)["key"]
        built = (PluginRanges if key.get("attention") else Ranges)(**key["ranges"])
        if built.context < spec.ranges.context or built.widest < spec.ranges.widest:
            raise MercuryError(
                f"the plans in {folder} take a context of {built.context} and {built.widest} positions "
                f"in a pass, and this needs {spec.ranges.context} and {spec.ranges.widest}"
            )
        spec = replace(spec, ranges=built)
        verify(folder, spec)
    except (KeyError, TypeError) as error:
        raise MercuryError(f"{folder / MANIFEST} is damaged; run `mercury build` again") from error
    except MercuryError as error:
        raise MercuryError(f"{error}; run `mercury build` again") from error
    return spec


def build(folder: Path, spec: PlanSpec, progress: Progress = silent) -> Path:
    """Brings `folder` up to date. A second process waits for the lock, and then finds the work done."""
    if is_built(folder, spec):
        return folder
    _require_ours(folder)
    _require_buildable(spec)
    require_writable(folder, _ADVICE)
    with FileLock(folder / _LOCK):
        if not is_built(folder, spec):
            if (folder / MANIFEST).exists():
                logger.warning(
                    "The plans in %s are damaged or out of date, so they are made again", folder
                )
            with scratch_folder(folder / _SCRATCH, _ADVICE) as scratch:
                entries = _compile_all(scratch, spec, progress)
                for stale in (folder / MANIFEST, *folder.glob("*.plan")):
                    stale.unlink(missing_ok=True)
                for plan in scratch.glob("*.plan"):
                    plan.rename(folder / plan.name)
                header = {"kind": _KIND, "format_version": FORMAT_VERSION}
                write_json(folder / MANIFEST, header | {"key": spec.key(), "plans": entries})
    return folder


def _compile_all(scratch: Path, spec: PlanSpec, progress: Progress) -> dict[str, Any]:
    # These are imported here because only building a plan needs `onnx`.
    from mercury_engines.backends.onnx.export import export
    from mercury_engines.backends.tensorrt.compiler import compile_graph
    from mercury_engines.backends.tensorrt.plugin_attention import PluginAttention

    plugin = partial(PluginAttention, capability=int(spec.library.target[2:]))
    export(
        spec.model,
        spec.precision,
        scratch,
        progress,
        fused_attention=True,
        variant=spec.variant,
        attention=plugin if spec.has_plugin else None,
    )
    task, entries = f"Compiling for {spec.library.target}", {}
    for done, graph in enumerate(spec.graphs):
        progress(task, done, len(spec.graphs))
        source, path = scratch / f"{graph}.onnx", scratch / f"{graph}.plan"
        plan, scratch_bytes = compile_graph(spec.library, source, spec.ranges, spec.precision)
        with replacing(path) as unfinished:
            size = unfinished.write_bytes(plan)
        entries[graph] = {"bytes": size, "sha256": _sha256(path), "scratch_bytes": scratch_bytes}
    progress(task, len(entries), len(entries))
    return entries


def _require_buildable(spec: PlanSpec) -> None:
    """Refuses in advance a build that would be killed, or rejected only at its end."""
    model = spec.model
    needed = _BUILD_COPIES * model.nbytes(spec.precision, 4 if spec.precision == "fp32" else 2)
    if needed > (memory := usable_memory()):
        raise MercuryError(
            f"building TensorRT plans needs about {needed / 1e9:.0f} GB of host memory, and there are "
            f"{memory / 1e9:.0f} GB; give it more, or use back end torch"
        )
    if spec.library.name == DATA_CENTRE and model.source.quantised:
        weights = (model.packed(name, spec.precision) for name in model.canonical_names)
        if any(w and w.precision == "int4" and w.group_size == GROUP for w in weights):
            raise MercuryError(
                "TensorRT takes int4 only in groups of 64 or 128; run `mercury optimize --group-size 64`, "
                "or use back end torch"
            )


def _require_ours(folder: Path) -> None:
    """A build replaces every plan and the manifest in its folder, so refuse any that no build wrote."""
    existing = [*folder.glob("*.plan"), *folder.glob(MANIFEST)]
    if not existing or (folder / _LOCK).exists():
        return
    try:
        is_ours = read_json(folder / MANIFEST).get("kind") == _KIND
    except MercuryError:
        is_ours = False
    if not is_ours:
        raise MercuryError(f"{existing[0]} is not known to come from `mercury build`; {_ADVICE}")


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    manifest = read_json(path)
    require_version(manifest, FORMAT_VERSION, path)
    plans = manifest.get("plans")
    tables = [manifest.get("key"), *(plans.values() if isinstance(plans, dict) else [plans])]
    if not all(isinstance(table, dict) for table in tables):
        raise MercuryError(f"{path} is damaged")
    return manifest


def _sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise MercuryError(f"cannot read {path}: {error.strerror}") from error
