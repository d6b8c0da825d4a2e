"""The operators that only TensorRT has, for ONNX's reference evaluator: our plugin, and the all-reduce."""

import inspect
from types import SimpleNamespace

import numpy as np
import torch
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tests.support.pretend_gpu import install, machine

CUSTOM_OPERATORS = {"paged_attention", "DistCollective"}
REGISTERED = {}


def pretend_plugins(patch):
    """A compiled kernel is here only its constants, with which the same source is then interpreted."""
    from mercury_engines.kernels import attention_plugin

    def keeping(kind):
        return lambda name: lambda function: REGISTERED.update({(kind, name): function})

    patch.setattr(
        attention_plugin, "compile_ptx", lambda _, __, fixed: attention_plugin.Ptx("k", fixed, 0)
    )
    install(
        patch,
        "tensorrt.plugin",
        TensorDesc=object,
        KernelLaunchParams=SimpleNamespace,
        SymIntExprs=lambda count: [None] * count,
        SymInt32=int,
        min=min,
        max=max,
        register=keeping("register"),
        aot_impl=keeping("aot_impl"),
    )


class paged_attention(OpRun):
    """Launches as TensorRT does: the inputs, then the integers, then the output."""

    def _run(self, *inputs, plugin_namespace, aot, **attributes):
        from mercury_engines.kernels.attention_plugin import attend

        name = f"{plugin_namespace}::paged_attention"
        declared = list(inspect.signature(REGISTERED["register", name]).parameters)[len(inputs) :]
        assert aot
        assert set(declared) == set(attributes)
        described = [SimpleNamespace(dtype=x.dtype.name, shape_expr=x.shape) for x in inputs]
        values = [np.asarray(attributes[each]).item() for each in declared]
        _, constants, grid, integers = REGISTERED["aot_impl", name](*described, *values, [], 0)
        tensors = [torch.from_numpy(np.ascontiguousarray(x)) for x in inputs]
        output = torch.zeros_like(tensors[0])
        recording, machine.recording = (
            machine.recording,
            None,
        )  # The plan's own run is what is recorded.
        attend[grid.grid_x, grid.grid_y](*tensors, *integers, output, **constants)
        machine.recording = recording
        return (output.numpy(),)


class Session:
    """As much of ONNX Runtime's interface as the pretend engine uses."""

    def __init__(self, model):
        session, self._graph = self, model.graph

        class DistCollective(OpRun):
            def _run(self, x, collective_operation, reduce_op, **others):
                assert (collective_operation, reduce_op) == ("all_reduce", "sum")
                return (session.all_reduce(x),)

        self.run = ReferenceEvaluator(model, new_ops=[paged_attention, DistCollective]).run

    def get_inputs(self):
        return list(map(described, self._graph.input))

    def get_outputs(self):
        return list(map(described, self._graph.output))


def described(value):
    tensor = value.type.tensor_type
    shape = [each.dim_param or each.dim_value for each in tensor.shape.dim]
    kind = f"tensor({TensorProto.DataType.Name(tensor.elem_type).lower()})"
    return SimpleNamespace(name=value.name, type=kind, shape=shape)
