"""The parts of the GPU path that need no GPU to test: layer placement, and which device each tensor is on."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.backends.base import Span
from mercury_engines.backends.torch.backend import TorchBackend
from mercury_engines.backends.torch.placement import place_layers
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate


def test_layers_spill_to_the_next_gpu_only_when_they_must(llama):
    def indices(*free):
        return [
            device.index for device in place_layers(Model(locate(llama)), torch.float32, 64, free)
        ]

    assert indices(10**9, 10**9) == [0, 0, 0]
    assert indices(350_000, 350_000) == [0, 1, 1]
    with pytest.raises(MercuryError, match="add a GPU"):
        indices(350_000)


def test_bf16_runs_end_to_end(converted):
    greedy = Sampling(max_new_tokens=12, temperature=0)
    bf16, fp32 = (Engine.load(converted, backend="torch", precision=p) for p in ("bf16", "fp32"))
    (result,), (exact,) = bf16.generate([[1, 2, 3]], greedy), fp32.generate([[1, 2, 3]], greedy)
    assert len(result.token_ids) == 12
    assert result.token_ids[0] == exact.token_ids[0]


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_layers_on_different_devices_never_mix_their_tensors(llama):
    """Fake tensors hold no data, but refuse an operation across two devices just as real ones do."""
    model = Model(locate(llama))
    model.read = lambda name: torch.empty(model.shapes[name])
    first, second = torch.device("cpu"), torch.device("meta")
    with FakeTensorMode(allow_non_fake_inputs=True):
        backend = TorchBackend(model, 4, 16, torch.bfloat16, [first, second, second])
        hidden, kv = backend.forward([Span.causal([1, 2, 3], [1], 5)])
        backend.kv_cache.commit(kv, [21, 22, 23])
        assert backend.head(hidden).device == first
    assert [keys.device for keys, _ in backend.kv_cache.layers] == [first, second, second]
