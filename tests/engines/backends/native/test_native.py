"""Tests the native kernels in every instruction set that this processor has."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.backends import builds, opening
from mercury_engines.backends.base import Span
from mercury_engines.backends.native import library, loader
from mercury_engines.backends.native.backend import NativeBackend
from mercury_engines.models.denoiser import Block, Slot
from mercury_engines.models.weights.adapters import AdapterFiles
from mercury_engines.models.weights.packed import hadamard_rotate
from mercury_engines.options import EngineOptions
from mercury_engines.progress import silent
from tests.support.checkpoints import edit_json, random_prompts, write_checkpoint
from tests.support.goldens import FAMILIES, GOLDENS, MASK, load_golden, median_error
from tests.support.native import backend_of, prefill, relative_error
from tests.support.servers import eventually

pytestmark = pytest.mark.skipif(
    not (library.usable_sets() and library.find_compiler()), reason="needs AVX2 and a C compiler"
)
VARIANTS = [{}, {"kv_cache_dtype": "int8"}, {"precision": "int4", "load_format": "dummy"}]


@pytest.fixture(params=library.usable_sets())
def each_instruction_set(request, monkeypatch):
    monkeypatch.setattr(
        loader, "load_kernels", lambda cache: library.load_set(request.param, cache)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_stays_close_to_its_reference(family, each_instruction_set):
    assert 0 < median_error(load_golden(family, "native", precision="int8"), family) < 0.1


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("qwen2", {"hidden_size": 96, "num_attention_heads": 2, "intermediate_size": 200}),
        (
            "qwen3",
            {"hidden_size": 40, "head_dim": 80, "num_attention_heads": 7, "num_key_value_heads": 1},
        ),
        (
            "llama",
            {"hidden_size": 192, "head_dim": 256, "intermediate_size": 77, "vocab_size": 277},
        ),
    ],
)
@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_sizes_that_are_not_multiples_of_the_vector_width_agree_with_torch(
    tmp_path, kind, sizes, options, each_instruction_set
):
    folder = write_checkpoint(tmp_path, kind, initializer_range=0.05, **sizes)
    (tokens,), pages = random_prompts([150]), [9, 2, 7, 1, 3, 4, 12, 5, 6, 8]
    ours, eager = backend_of(folder, **options), backend_of(folder, "torch", **options)
    found, expected = (b.head(prefill(b, tokens, [37, 1, 112], pages)) for b in (ours, eager))
    allowed = 0.12 if "load_format" in options else 0.05  # Dummy weights amplify rounding.
    assert 0 < relative_error(found, expected) < allowed
    for planes in zip(
        ours.kv_cache.gather(2, torch.tensor(pages)),
        eager.kv_cache.gather(2, torch.tensor(pages)),
        strict=True,
    ):
        assert relative_error(planes[0][:150].float(), planes[1][:150]) < allowed


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_no_bit_depends_on_the_chunks_the_batch_or_the_threads(
    llama, options, each_instruction_set
):
    tokens, other = random_prompts([100, 45])
    alone, backend = (backend_of(llama, threads=count, **options) for count in (1, 5))
    expected = alone.forward([Span.causal(tokens, [], 0)]).hidden
    assert torch.equal(
        prefill(backend, tokens, [1, 15, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 19], range(1, 8)),
        expected,
    )
    spans = [Span.causal(other, [], 0), Span.causal(tokens[70:], range(1, 8), 70)]
    assert torch.equal(backend.forward(spans).hidden[45:], expected[70:])


@pytest.mark.parametrize(
    "routing",
    [
        {},
        {"n_group": 1, "topk_group": 1, "norm_topk_prob": False},
        {"score_function": "softmax", "num_shared_experts": 0},
    ],
    ids=str,
)
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_experts_agree_with_torch_whatever_the_batch(
    tmp_path, routing, precision, each_instruction_set
):
    one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "moe_intermediate_size": 96}
    folder = shutil.copytree(GOLDENS / "llada2_moe", tmp_path / "model")
    edit_json(folder / "config.json", **one_layer | routing)
    options = {"precision": precision, "load_format": "dummy", "mask_token_id": MASK}
    ours, eager = (backend_of(folder, name, **options) for name in ("native", "torch"))
    tokens = list(range(60))
    found, expected = (prefill(b, tokens, [60], range(1, 5)) for b in (ours, eager))
    assert 0 < relative_error(found, expected, torch.median) < 0.03
    assert torch.equal(prefill(ours, tokens, [1, 2, 57], range(1, 5)), found)


def test_each_row_of_a_batch_gets_its_own_adapter(llama, adapters, each_instruction_set):
    engine = Engine.load(llama, adapter_dir=adapters[0])
    (tokens,), backend = random_prompts([20]), engine.loop.backend
    model = engine.model
    loaded = {
        n: AdapterFiles(adapters[0] / n, model.config, model.original).read() for n in adapters[1]
    }
    spans = [Span.causal(tokens, [], 0, loaded.get(name)) for name in ("qv", None, "all")]
    qv, plain, every = backend.head(backend.forward(spans).hidden).split(20)
    assert engine.backend == "native"
    assert torch.equal(plain, (base := backend_of(llama)).head(base.forward(spans[1:2]).hidden))
    for name, found in (("qv", qv), ("all", every)):
        expected = adapters[1][name](torch.tensor([tokens])).logits[0].detach()
        error, without = (relative_error(each, expected, torch.median) for each in (found, plain))
        assert error < 0.1 < 0.3 < without


def test_replicas_map_the_same_weights(llama):
    backends = [backend_of(llama), backend_of(llama, kv_cache_dtype="int8")]
    mappings = {
        int(fields[0].split("-")[0], 16): (fields[1], fields[-1])
        for fields in map(str.split, Path("/proc/self/maps").read_text().splitlines())
    }
    ((permissions, path),) = {mappings[each._weights.ctypes.data] for each in backends}
    assert (permissions, Path(path).name) == ("r--s", "weights.bin")


def test_speculative_decoding_changes_no_token_even_in_int8(converted):
    prompts = random_prompts([5, 40, 18])
    sampling = Sampling(max_new_tokens=40, temperature=0.3, seed=1)
    drafted, plain = (
        Engine.load(converted, backend="native", method=method).generate(prompts, sampling)
        for method in ("verify", "autoregressive")
    )
    assert [r.token_ids for r in drafted] == [r.token_ids for r in plain]
    assert sum(r.steps for r in drafted) < sum(r.steps for r in plain)


def test_the_denoiser_agrees_with_torch(converted, each_instruction_set):
    (tokens,), results = random_prompts([21]), []
    ids, slots = torch.tensor([4, 9, 200]), torch.arange(3)
    for backend in (backend_of(converted), backend_of(converted, "torch")):
        hidden = prefill(backend, tokens, [21], [3, 1])[-1].repeat(3, 1)
        span = Span([4, 9, 200], range(21, 24), [24] * 3, [3, 1], 21)
        states = backend.denoise([span], Block(hidden, ids, ids.flip(0), slots, slots))
        results.append(
            (states, torch.cat(backend.read_out(Slot(states, ids, ids.flip(0), slots)), dim=1))
        )
    assert max(map(relative_error, *results)) < 0.05


def test_the_largest_weights_and_inputs_do_not_saturate(tmp_path, each_instruction_set):
    # After the Hadamard rotation, every weight of the head is the largest that a byte holds.
    def flatten(name, weight):
        return hadamard_rotate(torch.ones_like(weight)) if name == "lm_head.weight" else weight

    file = write_checkpoint(tmp_path, "llama") / "model.safetensors"
    save_file(
        {name: flatten(name, weight.clone()) for name, weight in load_file(file).items()}, file
    )
    logits = backend_of(tmp_path).head(
        hadamard_rotate(torch.tensor([[1.0], [-1.0], [0.0]]).repeat(1, 64))
    )
    assert logits[:, 5].tolist() == pytest.approx([64, -64, 0], rel=0.01)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_a_non_finite_row_stays_non_finite_and_affects_no_other(
    llama, bad, options, each_instruction_set
):
    hidden = torch.ones(3, 64)
    hidden[1, 7] = bad
    backend = backend_of(llama, **options)
    assert backend.head(hidden).isfinite().all(dim=1).tolist() == [True, False, True]
    spans = [Span.causal([1], [], 0), Span.causal([10**9], [], 0)]
    assert backend.forward(spans).hidden.isfinite().all(dim=1).tolist() == [True, False]


def test_no_out_of_range_index_reaches_the_kernels(llama):
    backend = backend_of(llama)
    kv = backend.forward([Span.causal([1], [], 0)]).kv
    for call in (
        lambda: backend.forward([Span.causal([1], [10**6], 3)]),
        lambda: backend.forward([Span.causal([1], [1], 17)]),
        lambda: backend.kv_cache.commit(kv, [10**8]),
        lambda: backend.kv_cache.commit(kv, [16], [1]),
        lambda: backend.head(torch.ones(2, 63)),
    ):
        with pytest.raises((IndexError, ValueError)):
            call()


def test_the_thread_pool_ends_with_the_back_end(llama):
    def threads():
        return set(os.listdir("/proc/self/task")) - {
            str(t.native_id) for t in threading.enumerate()
        }

    backend_of(llama, threads=1)
    before, backend = threads(), backend_of(llama, threads=4)
    workers = threads() - before
    del backend
    assert len(workers) == 3
    eventually(lambda: not workers & threads())


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-compiler", "no C compiler"), ("false", "could not compile")]
)
def test_without_a_compiler_onnx_runtime_serves_and_says_why(
    llama, tmp_path, monkeypatch, compiler, cause
):
    monkeypatch.setenv("CC", compiler)
    engine = Engine.load(llama, cache_dir=tmp_path)
    assert (engine.backend, cause in engine.reason) == ("onnxruntime", True)
    with pytest.raises(MercuryError, match=cause):
        Engine.load(llama, backend="native", cache_dir=tmp_path)


@pytest.mark.slow
def test_a_filled_cache_needs_no_compiler_on_any_processor(llama, monkeypatch):
    library.compile_all(None)
    monkeypatch.setenv("CC", "no-such-compiler")
    for name in ("avx2", "avx512-vnni"):
        assert library.load_set(name, None).instruction_set == name
    assert library._compiled("amx", None).exists()
    assert Engine.load(llama).backend == "native"


def test_a_read_only_cache_without_its_weights_serves_the_graphs_that_it_has(
    llama_copy, monkeypatch
):
    def refuse(folder):
        raise MercuryError("the cache is read-only")

    config = llama_copy / "config.json"  # So that no other test has built this model.
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 3e-6}))
    library.load_kernels(None)
    Engine.load(llama_copy, backend="onnxruntime")
    monkeypatch.setattr(builds, "require_writable_cache", refuse)
    engine = Engine.load(llama_copy)
    for choice in (engine.choice, opening.prepare_backend(engine.model, EngineOptions(), silent)):
        assert (choice.backend, "read-only" in choice.reason) == ("onnxruntime", True)


def test_an_unsupported_model_falls_back_to_onnx_runtime(gemma):
    engine = Engine.load(gemma[0])
    assert (engine.backend, "Gemma" in engine.reason) == ("onnxruntime", True)


def test_kernels_that_fail_the_self_check_fall_back_to_onnx_runtime(llama, monkeypatch):
    monkeypatch.setattr(NativeBackend, "head", lambda self, hidden: torch.ones(len(hidden), 264))
    engine = Engine.load(llama, self_check=True)
    assert (engine.backend, "failed its self-check" in engine.reason) == ("onnxruntime", True)
