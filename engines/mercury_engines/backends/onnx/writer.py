"""Assembles ONNX graphs whose large tensors stream into one shared data file."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor

OPSET = 24
ORT_DOMAIN = "com.microsoft"
ELEMENT_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float8_e4m3fn: TensorProto.FLOAT8E4M3FN,
    torch.int8: TensorProto.INT8,
    torch.uint8: TensorProto.UINT8,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.bool: TensorProto.BOOL,
}
_ALIGNMENT = 65536  # This lets the runtime memory-map a tensor instead of copying it.

Shape = Sequence[int | str] | None
Outputs = Mapping[str, tuple[str, torch.dtype, Shape]]
"""Maps the name of each graph output to its value, type and shape."""


class TensorStore:
    """Writes each named tensor once, however many graphs use it, and holds none in memory."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._stored: dict[str, TensorProto] = {}

    def get(self, name: str, make: Callable[[], Tensor], nibbles: int | None = None) -> TensorProto:
        """Calls `make` on first use. `nibbles` is a 4-bit ONNX type, if each byte holds two elements."""
        if name not in self._stored:
            self._stored[name] = self._write(name, make(), nibbles)
        return self._stored[name]

    def _write(self, name: str, tensor: Tensor, nibbles: int | None) -> TensorProto:
        kind = nibbles or ELEMENT_TYPES[tensor.dtype]
        proto = TensorProto(name=name, data_type=kind, dims=tensor.shape)
        if nibbles:
            proto.dims[-1] *= 2
        data = tensor.contiguous().flatten().view(torch.uint8).numpy()
        if len(data) < _ALIGNMENT:
            proto.raw_data = data.tobytes()
            return proto
        offset = self._file.seek(-self._file.tell() % _ALIGNMENT, 1)
        self._file.write(data.data)
        proto.data_location = TensorProto.EXTERNAL
        place = {"location": Path(self._file.name).name, "offset": offset, "length": len(data)}
        for key, value in place.items():
            proto.external_data.add(key=key, value=str(value))
        return proto


class GraphWriter:
    """Builds one ONNX graph. Its methods take and return the names of values."""

    def __init__(self, store: TensorStore, parent: "GraphWriter | None" = None) -> None:
        self._store = store
        self._parent = parent
        self._uses_ort = False
        self.prefix: str = f"body{len(parent._nodes)}/" if parent else ""
        self._nodes: list[onnx.NodeProto] = []
        self._outputs_of: dict[str, list[str]] = {}
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._constants: dict[str, TensorProto] = {}

    def input(self, name: str, dtype: torch.dtype, shape: Shape) -> str:
        self._inputs[name] = helper.make_tensor_value_info(name, ELEMENT_TYPES[dtype], shape)
        return name

    def constant(self, name: str, make: Callable[[], Tensor], nibbles: int | None = None) -> str:
        (self._parent or self)._constants[name] = self._store.get(name, make, nibbles)
        return name

    def integers(self, *values: int) -> str:
        return self.constant(f"integers{values}", lambda: torch.tensor(values))

    def scalar(self, value: float, dtype: torch.dtype = torch.float32) -> str:
        return self.constant(f"{dtype}({value})", lambda: torch.tensor(value, dtype=dtype))

    def subgraph(self) -> "GraphWriter":
        """Starts the body of the next node, such as a Loop. The body may read this graph's values."""
        return GraphWriter(self._store, self)

    def reshape(self, x: str, *shape: int) -> str:
        return self.node("Reshape", x, self.integers(*shape))

    def cast(self, x: str, dtype: torch.dtype) -> str:
        return self.node("Cast", x, to=ELEMENT_TYPES[dtype])

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.nodes(op, inputs, 1, **attributes)[0]

    def nodes(self, op: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        """Adds a node with `count` outputs. A node that repeats an earlier one reuses its outputs."""
        (self._parent or self)._uses_ort |= attributes.get("domain") == ORT_DOMAIN
        key = repr((op, list(inputs), attributes))
        if key not in self._outputs_of:
            name = f"{self.prefix}{op}.{len(self._nodes)}"
            self._outputs_of[key] = [f"{name}:{index}" for index in range(count)]
            self._nodes.append(
                helper.make_node(op, inputs, self._outputs_of[key], name, **attributes)
            )
        return self._outputs_of[key]

    def finish(self, outputs: Outputs) -> onnx.GraphProto:
        declared = []
        for name, (value, dtype, shape) in outputs.items():
            self._nodes.append(helper.make_node("Identity", [value], [name], name))
            declared.append(helper.make_tensor_value_info(name, ELEMENT_TYPES[dtype], shape))
        inputs, constants = list(self._inputs.values()), list(self._constants.values())
        return helper.make_graph(self._nodes, self.prefix or "main", inputs, declared, constants)

    def save(self, path: Path, outputs: Outputs) -> None:
        opsets = [helper.make_opsetid("", OPSET)]
        if self._uses_ort:
            opsets.append(helper.make_opsetid(ORT_DOMAIN, 1))
        model = helper.make_model(self.finish(outputs), opset_imports=opsets, ir_version=12)
        path.write_bytes(model.SerializeToString())
