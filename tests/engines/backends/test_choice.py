"""Back end selection for each machine and model, and the self-check that the choice must pass."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from mercury_engines import Engine, MercuryError
from mercury_engines.backends.onnx.backend import OnnxRuntimeBackend
from mercury_engines.backends.selection import candidates
from mercury_engines.backends.tensorrt import library
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_engines.options import EngineOptions
from tests.support.goldens import BACKENDS, FAMILIES, GOLDENS, load_golden

TRITON, PLAIN = "torch with triton kernels", "torch with plain kernels"


def choices(family="sdar", **options):
    return candidates(
        EngineOptions(**{"method": "block", "context": 512} | options),
        Model(locate(GOLDENS / family)),
    )


@pytest.mark.parametrize(
    ("machine", "options", "order", "precision", "reason"),
    [
        ({"gpus": 0}, {}, ["native", "onnxruntime"], "int8", "no CUDA device"),
        ({"gpus": 0}, {"precision": "fp32"}, ["onnxruntime"], "fp32", "no CUDA device"),
        ({"gpus": 0}, {"precision": "bf16"}, ["torch"], "bf16", "alone runs bf16"),
        ({"gpus": 0}, {"backend": "torch"}, ["torch"], "fp32", "asked for"),
        (
            {},
            {"precision": "int8"},
            [TRITON, "tensorrt", PLAIN],
            "int8",
            "a CUDA device is present",
        ),
        ({}, {"device": "cpu"}, ["native", "onnxruntime"], "int8", "the CPU was asked for"),
        ({}, {}, [TRITON, "tensorrt", PLAIN], "bf16", "a CUDA device is present"),
        ({}, {"backend": "tensorrt"}, ["tensorrt"], "bf16", "asked for"),
        ({}, {"family": "llada2_moe"}, [TRITON, PLAIN], "bf16", "cannot run a mixture of experts"),
        ({"capability": 90}, {}, [TRITON, PLAIN], "bf16", "cannot compile for sm90"),
        ({"capability": 70}, {}, [PLAIN], "fp32", "compute capability 8.0"),
        ({"gpus": 2}, {"tensor_parallel_size": 2}, [TRITON, PLAIN], "bf16", "tensor_parallel_size"),
        (
            {},
            {"family": "dream", "method": "masked", "context": 16384},
            [TRITON, PLAIN],
            "bf16",
            "canvas",
        ),
    ],
)
def test_auto_suits_the_machine_and_the_model(gpu, machine, options, order, precision, reason):
    pytest.importorskip("tensorrt_rtx", reason="NVIDIA has no wheel for this platform")
    vars(gpu).update(machine)
    found = choices(**options)
    assert (list(map(str, found)), found[0].precision) == (order, precision)
    assert reason in found[-1].reason


def test_a_gpu_that_was_asked_for_is_not_replaced_by_the_cpu():
    with pytest.raises(MercuryError, match="device is cuda, but torch sees no GPU"):
        choices(device="cuda")


def test_an_old_driver_gets_advice_and_does_not_stop_the_cpus_back_ends(monkeypatch):
    def too_old(index):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", too_old)
    assert choices(backend="onnxruntime")[0].backend == "onnxruntime"
    assert not choices(device="cpu")[0].gpus
    with pytest.raises(MercuryError, match=r"too old.* driver 580"):
        choices()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "tensorrt"}, "TensorRT is not installed"),
        ({"backend": "native", "device": "cuda"}, "native does not run on device cuda"),
        ({"backend": "native", "tensor_parallel_size": 2}, "needs back end torch, not native"),
        ({"tensor_parallel_size": 2}, "is 2, but this process sees 1 of the GPUs"),
        ({"tensor_parallel_size": 3}, "3 does not divide the model's 4 attention heads"),
        ({"kernels": "flash-attn"}, "flash-attn is not installed"),
        ({"backend": "torch", "plans": GOLDENS}, "plans needs back end tensorrt"),
        ({"backend": "vllm"}, "there is no back end 'vllm'"),
    ],
)
def test_an_explicit_choice_that_cannot_work_fails(gpu, monkeypatch, options, cause):
    monkeypatch.setattr(library, "installed", list)
    with pytest.raises(MercuryError, match=cause):
        choices(**options)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_rounding_passes_the_self_check_and_leaves_the_kv_cache_empty(family, backend):
    precision = "bf16" if backend == "torch" else "int8"
    engine = load_golden(family, backend, precision=precision, self_check=True)
    kv_cache = engine.loop.backend.kv_cache
    assert not any(plane[:4].any() for layer in kv_cache.layers for plane in layer)


@pytest.mark.parametrize(
    ("call", "spoil", "part"),
    [
        ("head", lambda logits: logits * torch.nan, "a prompt are nan%"),
        ("denoise", lambda states: states.flip(1), "the denoiser"),
        (
            "_layout",
            lambda arrays: arrays | {"page_table": 0 * arrays["page_table"]},
            "a block after cached keys",
        ),
    ],
)
def test_a_back_end_that_is_wrong_anywhere_fails_the_self_check(
    converted, monkeypatch, call, spoil, part
):
    right = getattr(OnnxRuntimeBackend, call)
    monkeypatch.setattr(OnnxRuntimeBackend, call, lambda *arguments: spoil(right(*arguments)))
    with pytest.raises(MercuryError, match=f"failed its self-check: the logits of {part}"):
        Engine.load(converted, backend="onnxruntime", precision="int8", self_check=True)


def test_weights_that_are_not_finite_fail_the_self_check(llama_copy):
    tensors = load_file(llama_copy / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * torch.inf
    save_file(tensors, llama_copy / "model.safetensors")
    with pytest.raises(MercuryError, match="its weights are damaged"):
        Engine.load(llama_copy, backend="torch", self_check=True)
