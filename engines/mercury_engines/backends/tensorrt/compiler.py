"""Compiles one ONNX graph into a plan."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from mercury_engines.backends.tensorrt import plugin
from mercury_engines.backends.tensorrt.library import RTX, Library
from mercury_engines.backends.tensorrt.ranges import PluginRanges, Ranges
from mercury_engines.errors import MercuryError

_SCRATCH = re.compile(r"Total Activation Memory: (\d+)")


class Compiled(NamedTuple):
    """A serialised plan, and the memory that it needs."""

    plan: Any  # Supports the buffer protocol.
    scratch_bytes: int | None
    """The most activation memory that any profile needs, if the compiler logged it."""


def compile_graph(library: Library, path: Path, ranges: Ranges, precision: str) -> Compiled:
    api, log = library.api, library.logger
    log.lines.clear()
    if isinstance(ranges, PluginRanges):
        plugin.register(library)
    builder = library.check(api.Builder(log), "start")
    strongly_typed = 1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = library.check(builder.create_network(strongly_typed), "make a network")
    parser = api.OnnxParser(network, log)
    # Parsing from the file lets TensorRT find weights.bin beside it.
    library.check(parser.parse_from_file(str(path)), f"parse the {path.stem}")

    config = library.check(builder.create_builder_config(), "make a configuration")
    if precision == "fp32":
        config.clear_flag(api.BuilderFlag.TF32)
        _allow_plain_attention(api, network)
    if library.name == RTX:
        config.set_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)  # CUDA graph capture needs this.
        config.num_compute_capabilities = 1
        capability = getattr(api.ComputeCapability, library.target.upper())
        library.check(config.set_compute_capability(capability, 0), f"target {library.target}")
    inputs = onnx.load(path, load_external_data=False).graph.input
    for largest in ranges.profiles(path.stem):
        profile, sizes = builder.create_optimization_profile(), ranges.dimensions(largest)
        for value in inputs:
            dims = value.type.tensor_type.shape.dim
            corners = (sizes[d.dim_param] if d.dim_param else (d.dim_value,) * 3 for d in dims)
            profile.set_shape(value.name, *zip(*corners, strict=True))
        library.check(config.add_optimization_profile(profile) >= 0, f"take the profile {largest}")

    plan = builder.build_serialized_network(network, config)
    library.check(plan, f"compile the {path.stem}")
    messages = [message for _, message in log.lines]
    if unused := [message for message in messages if "Unused Input" in message]:
        # TensorRT only warns of this, but the plan would then compute something other than the graph.
        raise MercuryError(f"TensorRT dropped an input of the {path.stem}: {unused[0]}")
    scratch = (int(found[1]) for message in messages if (found := _SCRATCH.search(message)))
    return Compiled(plan, max(scratch, default=None))


def _allow_plain_attention(api: Any, network: Any) -> None:
    """Lets TensorRT decompose attention into plain operations, as it has no fused kernel for fp32."""
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type == api.LayerType.ATTENTION_INPUT:
            layer.__class__ = api.IAttentionInputLayer  # This is how the bindings downcast.
            layer.attention.decomposable = True
