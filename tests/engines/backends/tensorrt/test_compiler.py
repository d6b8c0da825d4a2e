"""Builds plans with NVIDIA's real compiler, which needs no GPU to do so. No plan is run here."""

import json

import onnx
import pytest
import torch
from typer.testing import CliRunner

from mercury_engines import MercuryError
from mercury_engines.backends.onnx.export import export
from mercury_engines.backends.onnx.writer import GraphWriter, TensorStore
from mercury_engines.backends.parallel.shard import Shard
from mercury_engines.backends.tensorrt.compiler import compile_graph
from mercury_engines.backends.tensorrt.library import find_library
from mercury_engines.backends.tensorrt.ranges import Ranges
from mercury_engines.backends.tensorrt.specs import plan_spec_for
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_engines.options import EngineOptions
from mercury_serve.cli.main import app
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.goldens import DENSE, GOLDENS, METHODS

tensorrt_rtx = pytest.importorskip("tensorrt_rtx", reason="NVIDIA has no wheel for this platform")


def build(model, output, *flags):
    arguments = ["build", str(model), "--backend", "tensorrt", "--output", str(output), "--json"]
    result = CliRunner().invoke(app, [*arguments, *flags], catch_exceptions=False)
    assert json.loads(result.stdout)["folder"] == str(output)
    return json.loads((output / "manifest.json").read_text())


def scratch_bound(folder, manifest, graph):
    """Allows four copies of one layer's gathered keys and values, and a few of the mask and the activations.

    Unfused attention would also need scores for every head, which are far above this bound.
    """
    config = Model(locate(folder)).config
    width = config.attention[0].kv_width
    return 2**24 + max(
        spans * (pages * 16 + queries) * (16 * width + 3 * queries)
        + 8 * tokens * config.cache_width
        for tokens, spans, queries, pages in manifest["key"]["profiles"][graph]
    )


@pytest.mark.parametrize("name", [*DENSE, "llama", "converted"])
def test_every_dense_family_compiles_within_its_scratch_bound(name, request, tmp_path):
    folder = GOLDENS / name if name in DENSE else request.getfixturevalue(name)
    method = METHODS.get(name, "auto")
    manifest = build(
        folder, tmp_path, "--target", "sm89", "--precision", "bf16", "--method", method
    )
    graphs = {"decoder", "head"} | ({"denoiser", "readout"} if name == "converted" else set())
    assert {path.stem for path in tmp_path.glob("*.plan")} == set(manifest["plans"]) == graphs
    assert manifest["format_version"] == 1
    for graph, plan in manifest["plans"].items():
        assert 0 <= plan["scratch_bytes"] < scratch_bound(folder, manifest, graph)


def test_a_ranks_share_compiles_with_its_all_reduces(tmp_path):
    shard = Shard(Model(locate(GOLDENS / "sdar")), 0, 2)
    export(shard, "bf16", tmp_path, fused_attention=True)
    path, ranges = tmp_path / "decoder.onnx", Ranges.of(shard.config, "block", 256, 64)
    nodes = [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]
    assert nodes.count("DistCollective") == 1 + 2 * shard.config.num_layers
    assert compile_graph(find_library("sm89", None), path, ranges, "bf16").plan.nbytes > 0


def test_fp32_compiles_without_a_fused_kernel_and_the_bound_notices(tmp_path):
    manifest = build(GOLDENS / "llada", tmp_path, "--target", "SM_86", "--precision", "fp32")
    assert (manifest["key"]["target"], manifest["key"]["precision"]) == ("sm86", "fp32")
    assert manifest["plans"]["decoder"]["scratch_bytes"] > 2 * scratch_bound(
        GOLDENS / "llada", manifest, "decoder"
    )


@pytest.mark.parametrize(("precision", "max_bytes"), [("fp8", 1.7), ("int4", 1.3)])
def test_packed_weights_and_an_int8_cache_compile_and_stay_packed(llama_copy, precision, max_bytes):
    """The embedding and head are int8 in both. A plan's kernels add about half a byte per weight here."""
    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 2048,
        "head_dim": 256,
        "num_hidden_layers": 2,
    }
    edit_json(llama_copy / "config.json", **sizes)
    flags = ["--target", "sm89", "--load-format", "dummy", "--precision", precision]
    flags += ["--kv-cache-dtype", "int8", "--max-model-len", "64"]
    plan = build(llama_copy, llama_copy / "plans", *flags)["plans"]["decoder"]
    assert plan["bytes"] / Model(locate(llama_copy, load_format="dummy")).count() < max_bytes


def test_a_graph_whose_input_the_compiler_drops_is_refused(llama, tmp_path):
    with (tmp_path / "weights.bin").open("wb") as file:
        graph = GraphWriter(TensorStore(file))
        graph.input("forgotten", torch.int64, ("tokens",))
        squashed = graph.node("Tanh", graph.input("hidden", torch.bfloat16, ("tokens", 8)))
        graph.save(tmp_path / "head.onnx", {"logits": (squashed, torch.bfloat16, ("tokens", 8))})
    spec = plan_spec_for(EngineOptions(), Model(locate(llama)), None, "sm89")
    with pytest.raises(
        MercuryError, match=r"dropped an input of the head: .*Unused Input: forgotten"
    ):
        compile_graph(spec.library, tmp_path / "head.onnx", spec.ranges, "bf16")


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("sdar", "--target sm90", "cannot compile for sm90, only for sm80, sm86, sm89"),
        ("sdar", "--target h100", "such as sm89, not 'h100'"),
        ("sdar", "", "needs a CUDA device|--target sm89"),
        ("sdar", "--target sm75", "needs sm80 or later"),
        ("sdar", "--target sm86 --precision fp8", "fp8 needs sm89 or later, not sm86"),
        ("sdar", "--target sm89 --adapter-dir .", "cannot mix adapters; use merge_adapter"),
        (
            "llada2_moe",
            "--target sm89 --no-token-editing",
            "cannot run a mixture of experts, .*; use back end torch",
        ),
        ("gemma", "--target sm89", "cannot run DiffusionGemma"),
        ("odd heads", "--target sm89", "multiple of 8 up to 256, and this model's is 20"),
    ],
)
def test_what_tensorrt_cannot_take_is_refused_before_anything_is_written(
    request, tmp_path, model, flags, cause
):
    if model == "odd heads":
        folder = write_checkpoint(tmp_path / "model", "qwen3", head_dim=20)
    else:
        folder = request.getfixturevalue(model)[0] if model == "gemma" else GOLDENS / model
    with pytest.raises(MercuryError, match=cause):
        build(folder, tmp_path / "out", *flags.split())
    assert not (tmp_path / "out").exists()


def test_the_stand_in_offers_no_call_that_the_real_library_lacks():
    from tests.support import pretend_tensorrt as pretend

    pairs = {
        pretend.Builder: tensorrt_rtx.Builder,
        pretend.Config: tensorrt_rtx.IBuilderConfig,
        pretend.Runtime: tensorrt_rtx.Runtime,
        pretend.Engine: tensorrt_rtx.ICudaEngine,
        pretend.Context: tensorrt_rtx.IExecutionContext,
    }
    for ours, theirs in pairs.items():
        assert {name for name in vars(ours) if not name.startswith("_")} <= set(dir(theirs))


def test_nvidias_parser_takes_a_ranks_all_reduces(tmp_path):
    from mercury_engines.backends.onnx.export import export
    from mercury_engines.backends.parallel.shard import Shard
    from mercury_engines.backends.tensorrt.library import find_library

    export(Shard(Model(locate(GOLDENS / "sdar")), 1, 2), "bf16", tmp_path, fused_attention=True)
    logger = find_library("sm89", None).logger
    builder = tensorrt_rtx.Builder(logger)
    network = builder.create_network(
        1 << int(tensorrt_rtx.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    )
    parser = tensorrt_rtx.OnnxParser(network, logger)
    assert parser.parse_from_file(str(tmp_path / "decoder.onnx")), list(logger.lines)[-5:]
    kinds = [network.get_layer(at).type.name for at in range(network.num_layers)]
    assert (
        kinds.count("DIST_COLLECTIVE") == 1 + 2 * Model(locate(GOLDENS / "sdar")).config.num_layers
    )
