"""Each Triton kernel against eager torch in fp32. The interpreter and a real GPU run the same checks."""

from dataclasses import replace

import torch

from mercury_engines.backends import torch_ops
from mercury_engines.backends.base import Span
from mercury_engines.backends.cuda.packing import PassShape, pack
from mercury_engines.backends.layout import lay_out
from mercury_engines.backends.pool import gather_pages
from mercury_engines.denoise import noise
from mercury_engines.models.config import AttentionConfig
from mercury_engines.models.rope import Rope

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_USUAL = AttentionConfig(num_heads=4, num_kv_heads=2, head_size=32, rope=Rope((1.0,)), scale=0.2)
ATTENTIONS = {
    "grouped": _USUAL,
    "seven to a key head of 24": replace(_USUAL, num_heads=7, num_kv_heads=1, head_size=24),
    "ungrouped, of 128": replace(_USUAL, num_heads=2, head_size=128),
    "sliding": replace(_USUAL, window=21),
}


def random(*shape, dtype, device):
    return torch.randn(shape).to(device, dtype)


def assert_close(found, expected):
    tolerance = TOLERANCES[found.dtype]
    torch.testing.assert_close(found.float().cpu(), expected, atol=tolerance, rtol=tolerance)


def mixed_spans(page_size):
    """A block after a long prefix, a causal prompt, one token, and a finished block with an open one."""
    pages = (1 + torch.randperm(-(-150 // page_size) + 3)).tolist()
    return [
        Span([0] * 8, range(150, 158), [158] * 8, pages, 150),
        Span.causal([0] * 37, [], 0),
        Span.causal([0], pages[::-1], 16),
        Span([0] * 7, range(3, 10), [6] * 3 + [10] * 4, pages[2:], 3),
    ]


def check_attention(attend, spans, config, page_size, dtype, device):
    """`attend` takes q, k, v, the pool, the packed spans and the config."""
    torch.manual_seed(0)
    exact = PassShape.of(spans, page_size)
    shape = exact.bucketed()._replace(spans=2 * exact.spans)
    widths = [config.query_width, config.kv_width, config.kv_width]
    q, k, v = random(shape.tokens, sum(widths), dtype=dtype, device=device).split(widths, dim=1)
    size = (16, config.num_kv_heads, page_size, config.head_size)
    pool = tuple(random(*size, dtype=dtype, device=device) for _ in range(2))
    packed = {n: torch.from_numpy(a).to(device) for n, a in pack(spans, shape, page_size).items()}
    found = attend(q, k, v, pool, packed, config)

    layout = lay_out(spans, page_size, [config])
    q, k, v = (x.float().cpu()[layout.pad] for x in (q, k, v))
    keys, values = (
        torch.cat(
            [gather_pages(plane.float().cpu(), torch.from_numpy(layout.page_table)), new], dim=1
        )
        for plane, new in zip(pool, (k, v), strict=True)
    )
    expected = torch_ops.attention(q, keys, values, torch.from_numpy(layout.views[0].mask), config)
    assert_close(found[: exact.tokens], expected.flatten(0, 1)[layout.unpad])


def check_rows(dtype, device):
    from mercury_engines.kernels.rows import rms_norm, rotate

    x = random(3, 5000, dtype=dtype, device=device)[:, 8:4808]  # A slice of wider rows.
    for size in (24, 4800):
        weight = random(size, dtype=dtype, device=device)
        ops = torch_ops.TorchOps({"n.weight": weight.float().cpu()}, 1e-5, None)
        assert_close(rms_norm(x, size, weight, 1e-5), ops.norm("n", x.float().cpu()))
        assert_close(rms_norm(x, size, None, 1e-5), ops.unit_norm(x.float().cpu(), size))
    for pairs in (48, 10):
        angles = 10 * torch.rand(3, pairs)
        found = rotate(x, angles.cos().to(device), angles.sin().to(device), 96)
        assert_close(found, torch_ops.rotate(x.float().cpu(), angles.cos(), angles.sin(), 96))


def check_experts(dtype, device):
    from mercury_engines.kernels.experts import grouped_linear, tile_by_expert

    weights = random(6, 70, 80, dtype=dtype, device=device) / 9
    for choices in (
        torch.tensor([4]),
        torch.randint(1, 5, (60,)),
        torch.randint(6, (300,)) // 2 * 2,
    ):
        x = random(len(choices), 80, dtype=dtype, device=device)
        tiles = tile_by_expert(choices.to(device), 6)
        expected = (weights.float().cpu()[choices] @ x.float().cpu()[..., None])[..., 0]
        assert_close(grouped_linear(x[tiles.order], weights, tiles), expected[tiles.order.cpu()])


def check_sampling(device):
    from mercury_engines.kernels.sampling import noisy_argmax

    torch.manual_seed(0)
    scaled = torch.randn(24, 9000).where(torch.rand(24, 9000) < 0.5, -torch.inf)
    scaled[-1, :8192] = -torch.inf
    keys = torch.randint(-(2**31), 2**31, (24, 3)).int()
    keys[:, 2] = torch.arange(24) % 6 > 0
    ids = noise.spread(torch.arange(9000))
    expected = (scaled + noise.gumbel(ids, keys[:, :1], keys[:, 1:2]) * keys[:, 2:]).argmax(dim=1)
    assert noisy_argmax(*(x.to(device) for x in (scaled, ids, keys))).tolist() == expected.tolist()
