"""Recognises the quantised formats of other tools from what a checkpoint declares. It must not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mercury_engines.files import read_json, read_optional_json
from mercury_engines.models.config import naming_faults

ADVICE = (
    "use the unquantised model, or its AWQ, GPTQ or compressed-tensors version in int4, int8 or fp8"
)
_TENSOR_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_MODELOPT_CONFIG = "hf_quant_config.json"


@dataclass(frozen=True)
class ImportedFormat:
    """How another tool stored a checkpoint's quantised weights."""

    method: str
    """`awq`, `gptq`, `compressed-tensors`, `fp8` or `modelopt`."""
    precision: str
    """`int4`, `int8` or `fp8`. If layers differ, it is that of the first group in the config."""
    zero_offset: int = 0
    """What must be added to the stored zero points. GPTQ's first format stores each less 1."""
    blocks: tuple[tuple[int, int], ...] = ()
    """Each declared shape, `(outputs, inputs)`, of the weights that share a scale."""


def read_imported_format(folder: Path) -> ImportedFormat | None:
    path = folder / "config.json"
    if declared := read_optional_json(path).get("quantization_config"):
        with naming_faults(path):
            return _declared_format(declared)
    if (path := folder / _MODELOPT_CONFIG).exists():
        with naming_faults(path):
            return _modelopt(read_json(path))
    return None


def _declared_format(declared: Mapping[str, Any]) -> ImportedFormat | None:
    if "quant_method" not in declared and declared.keys() & {"quant_algo", "quantization"}:
        return _modelopt(declared)
    method = str(declared["quant_method"]).lower()
    if method.startswith("modelopt"):
        return _modelopt(declared)
    if method == "awq":
        _require("AWQ version", str(declared.get("version", "gemm")).lower(), ("gemm",))
        _require("AWQ bits", declared.get("bits", 4), (4,))
        return ImportedFormat(method, "int4", blocks=_blocks(declared))
    if method == "gptq":
        layout = declared.get("checkpoint_format") or declared.get("format") or "gptq"
        _require("GPTQ format", layout, ("gptq", "gptq_v2"))
        _require("GPTQ bits", declared["bits"], (4, 8))
        _require("GPTQ pack_dtype", declared.get("pack_dtype", "int32"), ("int32",))
        _require("GPTQ rotation", declared.get("rotation"), (None,))
        precision = f"int{declared['bits']}"
        return ImportedFormat(method, precision, int(layout == "gptq"), _blocks(declared))
    if method == "fp8":
        return ImportedFormat(method, "fp8", blocks=_blocks(declared))
    _require("quant_method", method, ("compressed-tensors",))
    return _compressed_tensors(declared)


def _modelopt(declared: Mapping[str, Any]) -> ImportedFormat | None:
    """NVIDIA's Model Optimizer. Its algorithm is null if only the KV cache is quantised."""
    algorithm = declared.get("quantization", declared)["quant_algo"]
    if algorithm is None:
        return None
    _require("ModelOpt's quant_algo", str(algorithm).upper(), ("FP8",))
    return ImportedFormat("modelopt", "fp8")


def _compressed_tensors(declared: Mapping[str, Any]) -> ImportedFormat | None:
    _require("transform_config", declared.get("transform_config") or None, (None,))
    sparsity = (declared.get("sparsity_config") or {}).get("format", "dense")
    _require("the sparsity format", sparsity, ("dense",))
    precisions, blocks = [], list[tuple[int, int]]()
    for group in (declared.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            _require("the format", group.get("format") or declared["format"], _TENSOR_FORMATS)
            precision = f"{'fp' if weights['type'] == 'float' else 'int'}{weights['num_bits']}"
            _require("the type of weights", precision, ("int4", "int8", "fp8"))
            precisions.append(precision)
            blocks += _blocks(weights)
    if not precisions:
        return None
    return ImportedFormat("compressed-tensors", precisions[0], blocks=tuple(blocks))


def _blocks(declared: Mapping[str, Any]) -> tuple[tuple[int, int], ...]:
    if block := declared.get("weight_block_size") or declared.get("block_structure"):
        outputs, inputs = block
        return ((int(outputs), int(inputs)),)
    size = int(declared.get("group_size") or 0)
    return ((1, size),) if size > 0 else ()


def _require(name: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        raise ValueError(f"{name} {value!r:.60} is not supported; {ADVICE}")
