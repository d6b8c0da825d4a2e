"""Registers our plugin through NVIDIA's own `tensorrt.plugin`, and prints the launch that it would record.

That package's Python runs without a GPU. Its registry and its expression builder are in the C++ libraries,
so small classes stand in for those two. This is its own process, because Triton must compile in it.
"""

import json
import operator
import sys
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import tensorrt_bindings as trt

from mercury_engines.backends.tensorrt import plugin
from mercury_engines.backends.tensorrt.library import DATA_CENTRE, Library

OPERATIONS = {"SUM": operator.add, "PROD": operator.mul, "FLOOR_DIV": operator.floordiv}
OPERATIONS |= {"MIN": min, "MAX": max}


class Dimension(SimpleNamespace):
    """An expression whose value is known."""


class Builder:
    def constant(self, value):
        return Dimension(value=value)

    def operation(self, kind, first, second):
        return Dimension(value=OPERATIONS[kind.name](first.value, second.value))


def main(tokens, attributes):
    creators = []
    trt.IDimensionExpr = Dimension
    trt.get_plugin_registry = lambda: SimpleNamespace(
        register_creator=lambda creator, namespace: creators.append(creator),
        get_creator=lambda *name: creators[0],
    )
    sys.modules["tensorrt"] = trt
    sys.modules["tensorrt.plugin"] = api = import_module("tensorrt_bindings.plugin")
    plugin.register(Library(DATA_CENTRE, "sm90", "H100"))

    # The ONNX parser passes the creator's fields in their declared order, as 32-bit values.
    (creator,) = creators
    kinds = {
        int: (np.int32, trt.PluginFieldType.INT32),
        float: (np.float32, trt.PluginFieldType.FLOAT32),
    }
    values = {field.name: attributes[field.name] for field in creator.field_names}
    arrays = {name: np.array([value], kinds[type(value)][0]) for name, value in values.items()}
    fields = [trt.PluginField(name, arrays[name], kinds[type(values[name])][1]) for name in values]
    made = creator.create_plugin(
        plugin.OPERATOR, plugin.NAMESPACE, fields, trt.TensorRTPhase.BUILD,
        trt.QuickPluginCreationRequest.STRICT_AOT,
    )  # fmt: skip
    types = [*[trt.bfloat16] * 5, trt.float32, trt.float32, trt.int32, *[trt.int64] * 4]
    (output_type,) = made.get_output_data_types(types, [2, 2, 2, 3, 3, 3, 2, 1, 1, 1, 1, 1])

    api.SymInt32.__base__._exprBuilder = Builder()
    inputs = [api.from_shape_expr((tokens, 4096), each) for each in types]
    name, code, grid, integers = made.aot_impl_function(*inputs, *made.attrs.values(), [], 0)
    launch = {field: value._expr.value for field, value in vars(grid).items()}
    facts = {"output": output_type.name, "has_kernel": f".entry {name}(" in code}
    facts["integers"] = [each._expr.value for each in integers if isinstance(each, api.SymInt32)]
    print(json.dumps(launch | facts))


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
