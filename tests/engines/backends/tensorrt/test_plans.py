"""Plans are found, built once, and never run unless they match the model and the options exactly."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from mercury_engines import Engine, MercuryError, devices
from mercury_engines.backends.tensorrt import plans
from mercury_engines.backends.tensorrt.specs import plan_spec_for
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_engines.options import EngineOptions
from tests.support.checkpoints import edit_json
from tests.support.pretend_tensorrt import pretend_tensorrt

OPTIONS = EngineOptions(precision="fp32", method="autoregressive", context=512)


@pytest.fixture(autouse=True)
def trt(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("MERCURY_CACHE_DIR", str(tmp_path / "cache"))
    return pretend_tensorrt(monkeypatch)


def spec_of(folder, options=OPTIONS):
    return plan_spec_for(options, Model(locate(folder)), devices.visible_gpus()[0])


def load(folder, **options):
    return Engine.load(folder, backend="tensorrt", precision="fp32", max_sequences=1, **options)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "cut off": lambda folder: (folder / "decoder.plan").write_bytes(b"ftrt"),
    "changed": lambda folder: flip_a_byte(folder / "decoder.plan"),
    "swapped": lambda folder: shutil.copy(folder / "head.plan", folder / "decoder.plan"),
    "missing": lambda folder: (folder / "head.plan").unlink(),
    "no manifest": lambda folder: (folder / plans.MANIFEST).unlink(),
    "half a manifest": lambda folder: (folder / plans.MANIFEST).write_text('{"kind'),
    "an odd manifest": lambda folder: edit_json(folder / plans.MANIFEST, plans={"decoder": 3}),
    "a later format": lambda folder: edit_json(folder / plans.MANIFEST, format_version=2),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_plans_are_rebuilt_in_the_cache_and_refused_elsewhere(llama, trt, damage):
    load(llama)
    folder = spec_of(llama).cache_folder(None)
    load(llama, plans=folder)
    assert len(trt.builds) == 2

    DAMAGE[damage](folder)
    with pytest.raises(MercuryError, match="run `mercury build` again"):
        load(llama, plans=folder)
    load(llama)
    assert len(trt.builds) == 4


def test_the_cache_is_keyed_on_all_that_plans_depend_on(llama_copy, gpu, trt):
    def folder(**changes):
        return spec_of(llama_copy, replace(OPTIONS, **changes)).cache_folder(None)

    folders = [folder(), folder(precision="bf16"), folder(context=256), folder(chunk_size=1024)]
    assert folder(max_sequences=3) == folders[0]
    trt.__version__ = "11.1"
    folders.append(folder())
    gpu.capability = 90
    folders.append(folder())
    edit_json(llama_copy / "config.json", rms_norm_eps=1e-3)
    folders.append(folder())

    sampled = Model(locate(llama_copy)).fingerprint
    tensors = load_file(llama_copy / "model.safetensors")
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["model.embed_tokens.weight"][50, 0] += 1
    save_file(tensors, llama_copy / "edited")
    (llama_copy / "edited").replace(llama_copy / "model.safetensors")
    assert Model(locate(llama_copy)).fingerprint == sampled
    assert len({*folders, folder()}) == len(folders) + 1


def test_supplied_plans_may_be_longer_than_needed_but_not_shorter_or_foreign(
    llama, converted, gpu, tmp_path
):
    folder = plans.build(tmp_path / "out", spec_of(llama, replace(OPTIONS, context=256)))
    assert load(llama, plans=folder, max_model_len=100).backend == "tensorrt"
    with pytest.raises(MercuryError, match=r"take a context of 256 .* needs 512"):
        load(llama, plans=folder)
    with pytest.raises(MercuryError, match="were built for model"):
        load(converted, plans=folder, max_model_len=100)
    gpu.capability = 90
    with pytest.raises(MercuryError, match="built for target sm89, and this needs sm90"):
        load(llama, plans=folder, max_model_len=100)


def test_replicas_that_start_together_build_once(llama, trt, tmp_path):
    spec = spec_of(llama)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: plans.build(tmp_path / "out", spec), range(4)))
    assert trt.builds == [["hidden", "kv"], ["logits"]]


def test_a_failed_build_leaves_the_earlier_one_whole(llama, converted, trt, tmp_path):
    folder = plans.build(tmp_path / "out", spec_of(converted))
    trt.failing.add("build_serialized_network")
    with pytest.raises(MercuryError, match="could not compile the decoder"):
        plans.build(folder, spec_of(llama))
    assert plans.is_built(folder, spec_of(converted))
    trt.failing.clear()
    plans.build(folder, spec_of(llama))
    assert {path.name for path in folder.glob("[!.]*")} == {
        "decoder.plan",
        "head.plan",
        plans.MANIFEST,
    }


@pytest.mark.parametrize("name", ["theirs.plan", plans.MANIFEST])
def test_a_build_does_not_replace_files_that_are_not_its_own(llama, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(MercuryError, match="not known to come from `mercury build`"):
        plans.build(tmp_path, spec_of(llama))
    assert (tmp_path / name).read_text() == "{}"
