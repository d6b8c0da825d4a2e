"""Each Triton kernel against eager torch in fp32. The interpreter and a real GPU run the same checks."""

from dataclasses import replace
from functools import partial

import torch

from mercury_engines.backends.base import Span
from mercury_engines.backends.cuda.packing import PassShape, pack, pack_ragged, padded_rows
from mercury_engines.backends.kv_cache import gather_pages
from mercury_engines.backends.layout import lay_out
from mercury_engines.backends.torch import ops
from mercury_engines.models.config import AttentionConfig, MoeConfig
from mercury_engines.models.rope import Rope
from mercury_engines.models.weights.packed import Packed, round_to_nearest
from mercury_engines.sample import draw
from mercury_engines.sample.batched_draw import BatchedDraw, pack_rules
from mercury_engines.tensors import uploaded

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_USUAL = AttentionConfig(num_heads=4, num_kv_heads=2, head_size=32, rope=Rope((1.0,)), scale=0.2)
ATTENTIONS = {
    "grouped": _USUAL,
    "seven to a key head of 24": replace(_USUAL, num_heads=7, num_kv_heads=1, head_size=24),
    "ungrouped, of 128": replace(_USUAL, num_heads=2, head_size=128),
    "sliding": replace(_USUAL, window=21),
}


_EXPERTS = MoeConfig(num_experts=12, top_k=3, expert_size=32)
ROUTERS = {
    "softmax": _EXPERTS,
    "unnormalised": replace(_EXPERTS, normalise=False, scale=2.5),
    "sigmoid in groups": replace(_EXPERTS, sigmoid=True, num_groups=4, top_groups=2),
}
PRECISIONS = ("dense", "int8", "int4", "fp8")


def target_of(device, processors=132):
    from mercury_engines.kernels.launch import Target

    major, minor = torch.cuda.get_device_capability() if device == "cuda" else (9, 0)
    return Target.of(torch.device(device), processors, 10 * major + minor)


def random(*shape, dtype, device):
    return torch.randn(shape).to(device, dtype)


def assert_close(found, expected):
    tolerance = TOLERANCES[found.dtype]
    torch.testing.assert_close(found.float().cpu(), expected, atol=tolerance, rtol=tolerance)


def mixed_spans(page_size, prompt=37):
    """A block after a long prefix, a causal prompt, one token, and a finished block with an open one."""
    pages = (1 + torch.randperm(-(-150 // page_size) + 3)).tolist()
    return [
        Span([0] * 8, range(150, 158), [158] * 8, pages, 150),
        Span.causal([0] * prompt, [], 0),
        Span.causal([0], pages[::-1], 16),
        Span([0] * 7, range(3, 10), [6] * 3 + [10] * 4, pages[2:], 3),
    ]


def ragged(spans, page_size):
    rows = padded_rows(sum(len(span.tokens) for span in spans))
    return pack_ragged(spans, rows, page_size, has_windows=True)


def padded(spans, page_size):
    shape = PassShape.of(spans, page_size).bucketed()._replace(spans=2 * len(spans))
    return pack(spans, shape, page_size)


def check_paged_attention(name, dtype, device, processors, prompt=37):
    from mercury_engines.kernels.attention import paged_attention

    target = target_of(device, processors)
    attend = partial(paged_attention, target=target)
    check_attention(attend, ragged, mixed_spans(16, prompt), ATTENTIONS[name], 16, dtype, device)
    assert not target.counters.any()


def check_attention(attend, packing, spans, config, page_size, dtype, device):
    """`attend` takes q, k, v, the pool, the packed spans and the config."""
    torch.manual_seed(0)
    packed = {n: torch.from_numpy(a).to(device) for n, a in packing(spans, page_size).items()}
    widths = [config.query_width, config.kv_width, config.kv_width]
    q, k, v = random(len(packed["tokens"]), sum(widths), dtype=dtype, device=device).split(
        widths, dim=1
    )
    size = (16, config.num_kv_heads, page_size, config.head_size)
    kv_cache = tuple(random(*size, dtype=dtype, device=device) for _ in range(2))
    found = attend(q, k, v, kv_cache, packed, config)

    layout = lay_out(spans, page_size, [config])
    q, k, v = (x.float().cpu()[layout.pad] for x in (q, k, v))
    keys, values = (
        torch.cat(
            [gather_pages(plane.float().cpu(), torch.from_numpy(layout.page_table)), new], dim=1
        )
        for plane, new in zip(kv_cache, (k, v), strict=True)
    )
    expected = ops.attention(q, keys, values, torch.from_numpy(layout.views[0].mask), config)
    assert_close(found[: len(layout.unpad)], expected.flatten(0, 1)[layout.unpad])


def both_ops(weights, device):
    """The fused operations, and eager torch in fp32 on the CPU."""
    from mercury_engines.backends.torch.fused_ops import FusedOps

    def moved(change):
        return {
            n: w.map(change) if isinstance(w, Packed) else change(w) for n, w in weights.items()
        }

    wide = moved(lambda w: w.cpu().float() if w.dtype in TOLERANCES else w.cpu())
    wide["norm.weight"] = torch.ones(1)
    fused = FusedOps(target_of(device), moved(lambda w: w.to(device)), 1e-5, None, None)
    return fused, ops.TorchOps(wide, 1e-5, None)


def check_rows(dtype, device):
    torch.manual_seed(0)
    x, update = random(2, 3, 5000, dtype=dtype, device=device)[..., 8:4808]  # Slices of wider rows.
    wide, wide_update = x.float().cpu(), update.float().cpu()
    for size in (24, 4800):
        fused, eager = both_ops({"n.weight": random(size, dtype=dtype, device=device)}, device)
        assert_close(fused.norm("n", x), eager.norm("n", wide))
        assert_close(fused.unit_norm(x, size), eager.unit_norm(wide, size))
        pairs = zip(
            fused.add_norm("n", x, update), eager.add_norm("n", wide, wide_update), strict=True
        )
        for found, expected in pairs:
            assert_close(found, expected)
    for gelu in (False, True):
        assert_close(fused.gate(x, 2400, gelu), eager.gate(wide, 2400, gelu))


def check_rotation(dtype, device):
    from mercury_engines.kernels.rows import HeadNorms, rotate

    torch.manual_seed(0)
    given = random(3, 960, dtype=dtype, device=device).split([576, 192, 192], dim=1)
    weights = {f"{name}.weight": random(96, dtype=dtype, device=device) for name in "qk"}
    _, eager = both_ops(weights, device)
    for pairs, norms, gain in (
        (48, HeadNorms(*weights.values(), 1e-5), None),
        (10, None, torch.rand(3, 1)),
    ):
        angles, kv = 10 * torch.rand(3, pairs), given[0].new_zeros(3, 400)
        rotation = [x if x is None else x.to(device) for x in (angles.cos(), angles.sin(), gain)]
        found = rotate(*given, kv[:, 16:], rotation, 96, norms, target_of(device))
        q, k, v = (x.float().cpu() for x in given)
        if norms:
            q, k = eager.norm("q", q), eager.norm("k", k)
        q, k = (ops.rotate(x, angles.cos(), angles.sin(), 96) for x in (q, k))
        assert_close(found, q if gain is None else q * gain)
        assert_close(kv, torch.cat([torch.zeros(3, 16), k, v], dim=1))


def weight_in(precision, shape, dtype, device):
    weight = random(*shape, dtype=dtype, device=device) / shape[-1] ** 0.5
    if precision == "dense":
        return weight
    packed = round_to_nearest(weight, precision)
    return replace(packed, input_scale=torch.tensor(0.01)) if precision == "fp8" else packed


def assert_same_product(found, expected, precision):
    """An input that lies between two fp8 levels may round either way."""
    errors = (found.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    is_rounded = precision == "fp8" and found.dtype != torch.float32
    assert errors.max() < (
        0.03 if is_rounded else max(TOLERANCES[found.dtype] / 3, 2e-3 * (precision == "fp8"))
    )


def check_matmul(precision, rows, outputs, inputs, dtype, device):
    from mercury_engines.kernels.matmul import matmul

    torch.manual_seed(0)
    weight = weight_in(precision, (outputs, inputs), dtype, device)
    x = random(rows, inputs + 16, dtype=dtype, device=device)[:, 16:]
    if precision == "int4":
        down, up = (random(*s, dtype=dtype, device=device) / 9 for s in ((4, inputs), (outputs, 4)))
        weight = replace(weight, down=down, up=up)
    fused, eager = both_ops({"w.weight": weight}, device)
    found = matmul(x, weight, target_of(device)) if precision == "dense" else fused.linear("w", x)
    assert_same_product(found, eager.linear("w", x.float().cpu()), precision)


def check_fused_operands(precision, dtype, device):
    """What a kernel stores for the next matmul must equal the transform of its ordinary result."""
    from mercury_engines.kernels import hadamard, rows
    from mercury_engines.kernels.attention import paged_attention

    torch.manual_seed(0)

    def checked(launch, count, width, num_real=None):
        weight = weight_in(precision, (8, width), dtype, device)
        operand = hadamard.Operand.of(weight, count, torch.empty(0, dtype=dtype, device=device))
        result = launch(operand=operand)
        expected = hadamard.transformed(result, weight, target_of(device))
        found = operand.out[:num_real].float().to(dtype)
        assert_same_product(found, expected[:num_real].float().cpu(), precision)
        return result

    for width in (96, 1216):
        x, target = random(3, 2 * width, dtype=dtype, device=device), target_of(device)
        norm = partial(rows.rms_norm, x[:, :width], width, x[0, width:], 1e-5, target, x[:, width:])
        checked(lambda operand, norm=norm: norm(operand=operand)[1], 3, width)
        checked(partial(rows.gate, x, width, False, target), 3, width)

    spans = mixed_spans(16)[::2]
    for head_size, processors in ((64, 1), (192, 132)):

        def attend(q, *rest, target=target_of(device, processors)):  # noqa: B008
            return checked(partial(paged_attention, q, *rest, target), *q.shape, num_real=9)

        config = replace(_USUAL, head_size=head_size)
        check_attention(attend, ragged, spans, config, 16, dtype, device)


def check_routing(name, device):
    torch.manual_seed(0)
    moe, x = ROUTERS[name], torch.randn(9, 16)
    extra = "r.bias" if moe.sigmoid else "r.scale"
    fused, eager = both_ops({"r.weight": torch.randn(12, 16) / 4, extra: torch.rand(12)}, device)
    x[-1] = torch.nan
    (experts, weights), expected = (
        fused.route("r", x.to(device), moe),
        eager.route("r", x[:-1], moe),
    )
    assert experts[:-1].tolist() == expected[0].tolist()
    assert_close(weights[:-1], expected[1])
    assert set(experts[-1].tolist()) <= set(range(12))


def check_experts(precision, dtype, device):
    torch.manual_seed(0)
    weights = {
        "r.weight": torch.randn(12, 96),
        "e.weight": weight_in(precision, (12, 96, 96), dtype, device),
    }
    fused, eager = both_ops(weights, device)
    for rows in (1, 20, 180):
        x = random(rows, 96, dtype=dtype, device=device)
        experts, shares = fused.route("r", x, _EXPERTS)
        found = fused.mix(x, experts, shares, lambda ops, own: ops.linear("e", own))
        expected = eager.mix(
            x.float().cpu(), experts.cpu(), shares.cpu(), lambda ops, own: ops.linear("e", own)
        )
        assert_same_product(found, expected, precision)


def check_sampling(tempered, device, size=9000):
    torch.manual_seed(0)
    settings = [(0, 1, 0), (0, 0.5, 3), (1, 1, 0), (0.7, 0.9, 0),
                (1.3, 1, 40), (0.8, 0.6, 50), (1e-30, 1, 0), (1, 1e-30, 0), (2, 0.99, 10**9)]  # fmt: skip
    rules = [draw.RowSampling(*row, key=hash((at, 1))) for at, row in enumerate(2 * settings)]
    logits = 3 * torch.randn(len(rules), size)
    logits[9:].masked_fill_(torch.rand(9, size) < 0.5, -torch.inf)
    logits[11, :8192] = logits[13, 20:] = -torch.inf
    logits[::2, 7] = 14
    logits[3:6] = logits[3:6].round()  # Tokens tie at each cut.

    def draw_fused(count):
        own, fused = logits[:count].to(device), BatchedDraw(True, True, frozenset(), size)
        return fused.draw(own, uploaded(own, pack_rules(rules[:count])), 7, tempered)

    found = draw_fused(len(rules))
    expected = draw.draw(logits, rules, banned=7, tempered=tempered)
    assert found["token"].tolist() == expected.columns.tolist()
    assert found["best_logit"].tolist() == logits.amax(dim=1).tolist()
    for name in ("confidence", "entropy", "margin"):
        torch.testing.assert_close(found[name].cpu(), getattr(expected, name), atol=1e-5, rtol=1e-3)

    logits[:4, 5000], logits[4], logits[5, 3] = torch.nan, -torch.inf, torch.inf
    found = draw_fused(7)
    assert found["best_logit"].isfinite().tolist() == [False] * 6 + [True]
    assert all(0 <= token < size for token in found["token"].tolist())
