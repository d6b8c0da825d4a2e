"""Recognises the quantised formats of other tools from `quantization_config`. It must not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mercury_engines.files import read_json
from mercury_engines.models.config import naming_faults

_ADVICE = (
    "use the unquantised model, or its AWQ, GPTQ or compressed-tensors version in int4, int8 or fp8"
)
_TENSOR_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


@dataclass(frozen=True)
class ImportedFormat:
    """How another tool stored a checkpoint's quantised weights."""

    method: str
    """`awq`, `gptq`, `compressed-tensors` or `fp8`."""
    precision: str
    """`int4`, `int8` or `fp8`. If layers differ, it is that of the first group in the config."""
    zero_offset: int = 0
    """What must be added to the stored zero points. GPTQ's first format stores each less 1."""
    block_rows: int | None = None
    """How many outputs share a scale, if the weights are scaled in blocks."""


def read_imported_format(folder: Path) -> ImportedFormat | None:
    path = folder / "config.json"
    declared = read_json(path).get("quantization_config") if path.exists() else None
    if not declared:
        return None
    with naming_faults(path):
        method = str(declared["quant_method"]).lower()
        if method == "awq":
            _require("AWQ version", str(declared.get("version", "gemm")).lower(), ("gemm",))
            _require("AWQ bits", declared.get("bits", 4), (4,))
            return ImportedFormat(method, "int4")
        if method == "gptq":
            layout = declared.get("checkpoint_format") or declared.get("format") or "gptq"
            _require("GPTQ format", layout, ("gptq", "gptq_v2"))
            _require("GPTQ bits", declared["bits"], (4, 8))
            _require("GPTQ pack_dtype", declared.get("pack_dtype", "int32"), ("int32",))
            _require("GPTQ rotation", declared.get("rotation"), (None,))
            return ImportedFormat(method, f"int{declared['bits']}", int(layout == "gptq"))
        if method == "fp8":
            block = declared.get("weight_block_size")
            return ImportedFormat(method, "fp8", block_rows=block and block[0])
        _require("quant_method", method, ("compressed-tensors",))
        return _compressed_tensors(declared)


def _compressed_tensors(declared: Mapping[str, Any]) -> ImportedFormat | None:
    _require("transform_config", declared.get("transform_config") or None, (None,))
    sparsity = (declared.get("sparsity_config") or {}).get("format", "dense")
    _require("the sparsity format", sparsity, ("dense",))
    found = []
    for group in (declared.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            _require("the format", group.get("format") or declared["format"], _TENSOR_FORMATS)
            precision = f"{'fp' if weights['type'] == 'float' else 'int'}{weights['num_bits']}"
            _require("the type of weights", precision, ("int4", "int8", "fp8"))
            block = weights.get("block_structure")
            found.append(ImportedFormat("compressed-tensors", precision, 0, block and block[0]))
    return found[0] if found else None


def _require(name: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        raise ValueError(f"{name} {value!r:.60} is not supported; {_ADVICE}")
