"""The sampler's distributions and keyed noise, on a CPU and on a simulated GPU."""

import math
from collections import Counter

import pytest
import torch

from mercury_engines import Sampling
from mercury_engines.sample.batched_draw import BatchedDraw, pack_rules
from mercury_engines.sample.draw import RowDraw, RowSampling, draw
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.table import TOKEN, reduce
from mercury_engines.tensors import uploaded
from tests.support.pretend_gpu import OnDevice

LOGITS = torch.tensor([0.1, 0.5, 0.25, 0.15]).log()


def shares(logits, count=3000, allowed=None, **settings):
    rules = [
        RowSampling.at(Sampling(**settings), seed=1, position=position) for position in range(count)
    ]
    drawn = Counter(
        reduce(logits.expand(count, -1), SamplerInput(rules), allowed)[:, TOKEN].tolist()
    )
    return [drawn[column] / count for column in range(len(logits))]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.1, 0.5, 0.25, 0.15]),
        ({"temperature": 0.5}, [0.1**2, 0.5**2, 0.25**2, 0.15**2]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 0.5, 0.25, 0]),
        ({"top_k": 10**30}, [0.1, 0.5, 0.25, 0.15]),
        ({"top_p": 0.8}, [0, 0.5, 0.25, 0.15]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_p": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 0.5, 0.25, 0]),  # Top-p applies after top-k.
        ({"allowed": torch.tensor([True, False, False, True])}, [0.1, 0, 0, 0.15]),
    ],
)
@pytest.mark.parametrize("logits", [LOGITS, LOGITS.as_subclass(OnDevice)], ids=["cpu", "device"])
def test_draws_follow_the_distribution(logits, settings, weights):
    found = shares(logits, **settings)
    assert found == pytest.approx([weight / sum(weights) for weight in weights], abs=0.03)
    assert [share > 0 for share in found] == [weight > 0 for weight in weights]


def test_a_wide_nucleus_is_not_cut_short():
    found = shares(torch.linspace(0, -1e-3, 1000), count=500, top_p=0.5)
    assert sum(found[300:500]) == pytest.approx(0.4, abs=0.07)
    assert not any(found[501:])


def test_a_draw_follows_token_ids_and_not_columns():
    order = torch.tensor([2, 0, 3, 1])
    rules = [RowSampling.at(Sampling(), 5, position) for position in range(50)]
    shuffled = draw(LOGITS[order].expand(50, -1), rules, token_ids=order.expand(50, -1))
    assert order[shuffled.columns].tolist() == draw(LOGITS.expand(50, -1), rules).columns.tolist()


def test_noise_is_keyed_by_seed_position_and_step():
    keys = [(1, 2, 0), (2, 1, 0), (1, 2, 1), (12, 0, 0), (1, 20, 0)]
    assert len({RowSampling.at(Sampling(), *key).key for key in keys}) == len(keys)


def test_the_statistics_are_of_the_untempered_softmax():
    drawn = draw(LOGITS[None] + 3, [RowSampling.at(Sampling(temperature=0), 0, 0)])
    assert drawn.confidence.item() == pytest.approx(0.5)
    assert drawn.entropy.item() == pytest.approx(
        -sum(p * math.log(p) for p in (0.1, 0.5, 0.25, 0.15))
    )


@pytest.mark.parametrize("tempered", [False, True])
def test_a_device_draws_a_mixed_batch_as_the_cpu_draws_each_row(tempered):
    generator = torch.Generator().manual_seed(0)
    settings = [
        Sampling(temperature=temperature, top_k=top_k, top_p=top_p)
        for temperature in (0, 0.4, 1.5)
        for top_k in (0, 1, 7)
        for top_p in (1, 0.3, 0.95)
    ] * 4
    logits = 2 * torch.randn(len(settings), 600, generator=generator)
    logits[::3, 9] = 20  # The banned token is often the best.
    inputs = SamplerInput(
        [RowSampling.at(sampling, 3, row) for row, sampling in enumerate(settings)],
        9,
        tempered,
        ("confidence", "entropy", "margin"),
        logits.topk(5).indices[:, -1].tolist(),
    )
    on_device = reduce(logits.as_subclass(OnDevice), inputs).as_subclass(torch.Tensor)
    torch.testing.assert_close(on_device, reduce(logits, inputs), atol=1e-4, rtol=0)


def test_a_device_searches_a_greedy_row_for_its_cut_only_to_score_a_draft():
    inputs, cpu = SamplerInput([RowSampling(0, 0.9, 5, 0)]), torch.device("cpu")
    assert BatchedDraw.of(inputs, cpu).widest == 0
    assert BatchedDraw.of(inputs._replace(drafts=[3]), cpu).widest == 8


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 1}, {1}),
        ({"top_k": 2}, {1, 3, 4}),
        ({"top_k": 4}, {0, 1, 3, 4, 5, 6}),
        ({"top_p": 0.1}, {1, 3, 4}),
        ({"top_p": 0.8}, {0, 1, 3, 4, 5, 6}),
        # The best three are 73% of the six that top-k keeps, but 89% of exactly four.
        ({"top_k": 4, "top_p": 0.8}, {0, 1, 3, 4, 5, 6}),
        ({"top_k": 4, "top_p": 0.7}, {1, 3, 4}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter subtracts infinities.
@pytest.mark.parametrize("path", ["cpu", "torch", "triton"])
def test_every_draw_keeps_the_tokens_that_tie_at_the_cut(path, settings, kept):
    logits = torch.tensor([1.0, 2, 0, 2, 2, 1, 1, -torch.inf]).expand(40, -1).contiguous()
    rules = [RowSampling.at(Sampling(**settings), 2, position) for position in range(len(logits))]
    how, arrays = RowDraw(tuple(rules), frozenset()), {}
    if path != "cpu":
        how = BatchedDraw(path == "triton", True, frozenset(), settings.get("top_k", 8))
        arrays = uploaded(logits, pack_rules(rules))
    tokens = how.draw(logits, arrays, None, False)["token"].tolist()
    assert set(tokens) == kept
    assert tokens == draw(logits, rules).columns.tolist()
    is_kept = how.are_candidates(logits, arrays, torch.arange(40) % 7)
    assert set(is_kept[:7].nonzero()[:, 0].tolist()) == kept | {1, 3, 4}


@pytest.mark.parametrize("kind", [torch.Tensor, OnDevice])
def test_a_tie_wider_than_the_likely_nucleus_is_kept_whole(kind):
    found = shares(torch.zeros(1000).as_subclass(kind), count=500, top_p=0.01)
    assert sum(found[500:]) == pytest.approx(0.5, abs=0.08)
