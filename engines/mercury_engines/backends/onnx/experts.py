"""Routing and a loop over the chosen experts, as ONNX nodes."""

from collections.abc import Callable

import torch

from mercury_engines.backends.onnx.writer import GraphWriter
from mercury_engines.models.config import MoeConfig


def route(
    graph: GraphWriter, logits: str, moe: MoeConfig, bias: str | None, scales: str | None
) -> tuple[str, str]:
    """From fp32 router logits to each row's experts and their weights."""
    node, axis_1 = graph.node, graph.integers(1)

    def top(x: str, count: int) -> list[str]:
        return graph.nodes("TopK", [x, graph.integers(count)], 2)

    scores = node("Sigmoid" if moe.sigmoid else "Softmax", logits)
    ranking = node("Add", scores, bias) if bias else scores
    if moe.top_groups < moe.num_groups:
        grouped = graph.reshape(ranking, 0, moe.num_groups, -1)
        merit = node("ReduceSum", top(grouped, 2)[0], graph.integers(2), keepdims=0)
        best = graph.reshape(top(merit, moe.top_groups)[1], 0, 1, -1)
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


def mix(
    graph: GraphWriter,
    x: str,
    experts: str,
    weights: str,
    dtype: torch.dtype,
    run: Callable[[GraphWriter, str, str], str],
) -> str:
    """`run` records one expert in the loop's body, given its index and its rows."""
    chosen = graph.node("Unique", graph.reshape(experts, -1))
    body = graph.subgraph()
    turn = body.input(f"{body.prefix}turn", torch.int64, ())
    go_on = body.input(f"{body.prefix}go_on", torch.bool, ())
    total = body.input(f"{body.prefix}total", dtype, None)

    expert = body.node("Gather", chosen, turn)
    # Its shape is [n, 2].
    places = body.node("Transpose", body.node("NonZero", body.node("Equal", experts, expert)))
    rows = body.node("Gather", places, body.integers(0), axis=1)
    share = body.node("CastLike", body.reshape(body.node("GatherND", weights, places), -1, 1), x)
    made = body.node("Mul", run(body, expert, body.node("GatherND", x, rows)), share)
    added = body.node("ScatterND", total, rows, made, reduction="add")
    loop = body.finish(
        {f"{body.prefix}more": (go_on, torch.bool, ()), f"{body.prefix}sum": (added, dtype, None)}
    )

    always = graph.constant("true", lambda: torch.tensor(True))
    return graph.node(
        "Loop", graph.node("Size", chosen), always, graph.node("Sub", x, x), body=loop
    )
