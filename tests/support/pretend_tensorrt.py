"""A `tensorrt` whose plans are the very ONNX graphs, run in ONNX Runtime under TensorRT's calling rules.

As in TensorRT, a call that breaks a rule logs an error and returns False or None. What TensorRT
leaves undefined is an assertion here.
"""

import ctypes
import pickle
from enum import Enum
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime

from mercury_engines.backends.tensorrt import library
from tests.support.pretend_gpu import enqueue, install, machine
from tests.support.pretend_operators import CUSTOM_OPERATORS, Session, pretend_plugins

Severity = Enum("Severity", "ERROR WARNING INFO")
Mode = Enum("Mode", "INPUT OUTPUT")
SCRATCH_BYTES = 4096
TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(bool)": np.bool_}
TYPES |= {"tensor(int8)": np.int8, "tensor(float16)": np.float16, "tensor(int32)": np.int32}


def pretend_tensorrt(patch, plugins=False):
    """The module. `builds` lists what was compiled, `failing` names calls to fail, `skew` spoils results.

    Without `plugins`, ours is not offered: it runs in Triton's interpreter, which is slow.
    """
    if not plugins:
        for user in ("mercury_engines.backends.tensorrt.loader", "mercury_engines.prepare.builds"):
            patch.setattr(f"{user}.takes_plugin", lambda *_: False)
    module = install(
        patch,
        "tensorrt",
        __version__="11.0.pretend",
        ILogger=object,
        float32="float32",
        Builder=lambda logger: Builder(module, logger),
        Runtime=lambda logger: Runtime(module, logger),
        OnnxParser=Parser,
        TensorIOMode=Mode,
        BuilderFlag=SimpleNamespace(TF32="TF32"),
        NetworkDefinitionCreationFlag=SimpleNamespace(STRONGLY_TYPED=0),
        ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED="USER_MANAGED"),
        builds=[],
        failing=set(),
        skew=0.0,
        enqueues=0,
    )
    library._logger.cache_clear()
    pretend_plugins(patch)
    return module


class Checked:
    def __init__(self, module, logger):
        self.module, self.logger = module, logger

    def holds(self, call, condition=True, fault=None):
        if condition and call not in self.module.failing:
            return True
        self.logger.log(Severity.ERROR, f"{call}: {'it was told to fail' if condition else fault}")
        return False


class Parser:
    def __init__(self, network, logger):
        self.network = network

    def parse_from_file(self, path):
        self.network.model = onnx.load(path)
        return True


class Profile(dict):
    def set_shape(self, name, least, usual, most):
        assert all(a <= b <= c for a, b, c in zip(least, usual, most, strict=True))
        self[name] = (least, most)


class Config(list):
    def clear_flag(self, flag):
        assert flag == "TF32"

    def add_optimization_profile(self, profile):
        self.append(dict(profile))
        return len(self) - 1


class Builder(Checked):
    create_builder_config = staticmethod(Config)
    create_optimization_profile = staticmethod(Profile)

    def create_network(self, flags):
        return SimpleNamespace(num_layers=0, get_layer=None)

    def build_serialized_network(self, network, config):
        self.module.builds.append([output.name for output in network.model.graph.output])
        if self.holds("build_serialized_network"):
            return pickle.dumps((network.model.SerializeToString(), list(config)))
        return None


class Runtime(Checked):
    def deserialize_cuda_engine(self, plan):
        return Engine(self, *pickle.loads(plan)) if self.holds("deserialize_cuda_engine") else None


class Engine(Checked):
    device_memory_size_v2 = SCRATCH_BYTES

    def __init__(self, runtime, graph, profiles):
        super().__init__(runtime.module, runtime.logger)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        model = onnx.load_from_string(graph)
        is_standard = not {node.op_type for node in model.graph.node} & CUSTOM_OPERATORS
        self.session = (
            onnxruntime.InferenceSession(graph, options) if is_standard else Session(model)
        )
        self.profiles = profiles
        self.inputs = {value.name: value for value in self.session.get_inputs()}
        self.outputs = {value.name: value for value in self.session.get_outputs()}
        self.get_tensor_name = [*self.outputs, *self.inputs].__getitem__
        self.num_io_tensors = len(self.inputs) + len(self.outputs)

    def get_tensor_mode(self, name):
        return Mode.INPUT if name in self.inputs else Mode.OUTPUT

    def create_execution_context(self, strategy):
        assert strategy == "USER_MANAGED"
        return Context(self) if self.holds("create_execution_context") else None


class Context(Checked):
    def __init__(self, engine):
        super().__init__(engine.module, engine.logger)
        self.engine, self.profile, self.scratch = engine, None, 0
        self.shapes, self.addresses = {}, {}
        self.has_run = self.is_captured = False

    def set_optimization_profile_async(self, index, stream):
        self.profile = self.engine.profiles[index]
        return self.holds("set_optimization_profile_async")

    def set_communicator(self, communicator):
        self.engine.session.all_reduce = communicator
        return True

    def set_device_memory(self, address, size):
        assert address % 256 == 0
        self.scratch = size

    def set_input_shape(self, name, shape):
        assert not self.is_captured, "a captured context must not change"
        least, most = self.profile[name]
        self.shapes[name], self.has_run = shape, False
        inside = all(a <= size <= b for a, size, b in zip(least, shape, most, strict=True))
        return self.holds("set_input_shape", inside, f"{name} {shape} is outside the profile")

    def get_tensor_shape(self, name):
        """Dimensions of one name must agree."""
        sizes = {}
        for input_name, value in self.engine.inputs.items():
            for dimension, size in zip(value.shape, self.shapes[input_name], strict=True):
                assert sizes.setdefault(dimension, size) == size
        return [sizes.get(dimension, dimension) for dimension in self.engine.outputs[name].shape]

    def set_tensor_address(self, name, address):
        assert not self.is_captured, "a captured context must not change"
        self.addresses[name] = address
        return self.holds("set_tensor_address", address and address % 256 == 0, "not aligned")

    def execute_async_v3(self, stream):
        assert machine.stream is not None, "the default stream makes TensorRT wait for the device"
        assert stream == machine.stream.cuda_stream, "its inputs were written on another stream"
        assert self.has_run or not machine.recording, "new shapes must run once before a capture"
        ready = len(self.addresses) == self.engine.num_io_tensors and self.scratch >= SCRATCH_BYTES
        if not self.holds("execute_async_v3", ready, "an address or the scratch memory is not set"):
            return False
        self.has_run, self.is_captured = True, bool(machine.recording)
        self.module.enqueues += 1
        engine = self.engine
        inputs = {
            name: self._memory(value, self.shapes[name]) for name, value in engine.inputs.items()
        }
        outputs = [
            self._memory(v, self.get_tensor_shape(name)) for name, v in engine.outputs.items()
        ]

        def run():
            for output, result in zip(outputs, engine.session.run(None, inputs), strict=True):
                output[:] = result + self.module.skew * np.roll(result, 1, axis=1)

        enqueue(run)
        return True

    def _memory(self, value, shape):
        """Nothing but the address is known, so the caller must keep the memory alive."""
        dtype = np.dtype(TYPES[value.type])
        raw = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(
            self.addresses[value.name]
        )
        return np.frombuffer(raw, dtype).reshape(shape)
