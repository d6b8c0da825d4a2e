"""Records mixture-of-experts routing, and a loop over the chosen experts, as ONNX nodes."""

from collections.abc import Callable

import torch

from mercury_engines.backends.onnx.writer import GraphWriter
from mercury_engines.models.config import MoeConfig


def route(
    graph: GraphWriter, logits: str, moe: MoeConfig, bias: str | None, scales: str | None
) -> tuple[str, str]:
    """Maps fp32 logits `[tokens, experts]` to each row's experts and their weights, both `[tokens, top_k]`."""
    node, axis_1 = graph.node, graph.integers(1)

    def top(x: str, count: int) -> list[str]:
        return graph.nodes("TopK", [x, graph.integers(count)], 2)

    scores = node("Sigmoid" if moe.sigmoid else "Softmax", logits)
    ranking = node("Add", scores, bias) if bias else scores
    if moe.capacity:
        ranking = _within_capacity(graph, ranking, moe)
    if moe.top_groups < moe.num_groups:
        grouped = graph.reshape(ranking, 0, moe.num_groups, -1)
        group_scores = node("ReduceSum", top(grouped, 2)[0], graph.integers(2), keepdims=0)
        best = graph.reshape(top(group_scores, moe.top_groups)[1], 0, 1, -1)
        groups = graph.reshape(graph.integers(*range(moe.num_groups)), -1, 1)
        kept = node("ReduceMax", node("Equal", best, groups), graph.integers(2))
        ranking = graph.reshape(node("Where", kept, grouped, graph.scalar(-torch.inf)), 0, -1)
    experts = top(ranking, moe.top_k)[1]
    weights = node("GatherElements", scores, experts, axis=1)
    if moe.normalise:
        weights = node("Div", weights, node("ReduceSum", weights, axis_1))
    if scales:
        weights = node("Mul", weights, node("Gather", scales, experts))
    return experts, node("Mul", weights, graph.scalar(moe.scale))


def _within_capacity(graph: GraphWriter, ranking: str, moe: MoeConfig) -> str:
    """Sets `[tokens, experts]` to minus infinity for the experts that a token's block does not keep."""
    node, size, never = graph.node, graph.integers(moe.routing_block), graph.scalar(-torch.inf)
    count = node("Shape", ranking, end=1)
    pads = node(
        "Concat",
        graph.integers(0, 0),
        node("Mod", node("Neg", count), size),
        graph.integers(0),
        axis=0,
    )
    blocks = graph.reshape(
        node("Pad", ranking, pads, never), -1, moe.routing_block, moe.num_experts
    )
    best = node("ReduceMax", blocks, graph.integers(1))
    kept = graph.nodes("TopK", [best, graph.integers(moe.capacity)], 2)[0]
    is_kept = node("GreaterOrEqual", best, node("ReduceMin", kept, graph.integers(2)))
    rows = graph.reshape(node("Where", is_kept, blocks, never), -1, moe.num_experts)
    return node("Slice", rows, graph.integers(0), count)


def mix(
    graph: GraphWriter,
    x: str,
    experts: str,
    weights: str,
    dtype: torch.dtype,
    run: Callable[[GraphWriter, str, str], str],
) -> str:
    """Records `Ops.mix` as a Loop. `run` records one expert in the loop's body, given its index and rows."""
    chosen = graph.node("Unique", graph.reshape(experts, -1))
    body = graph.subgraph()
    iteration = body.input(f"{body.prefix}turn", torch.int64, ())
    condition = body.input(f"{body.prefix}go_on", torch.bool, ())
    total = body.input(f"{body.prefix}total", dtype, None)

    expert = body.node("Gather", chosen, iteration)
    # `places` is `[n, 2]`: the row and the column of each entry of `experts` that chose this expert.
    places = body.node("Transpose", body.node("NonZero", body.node("Equal", experts, expert)))
    rows = body.node("Gather", places, body.integers(0), axis=1)
    weight = body.node("CastLike", body.reshape(body.node("GatherND", weights, places), -1, 1), x)
    weighted = body.node("Mul", run(body, expert, body.node("GatherND", x, rows)), weight)
    added = body.node("ScatterND", total, rows, weighted, reduction="add")
    more = {f"{body.prefix}more": (condition, torch.bool, ())}
    loop = body.finish({**more, f"{body.prefix}sum": (added, dtype, None)})

    always = graph.constant("true", lambda: torch.tensor(True))
    count, zeros = graph.node("Size", chosen), graph.node("Sub", x, x)
    return graph.node("Loop", count, always, zeros, body=loop)
