"""Gives data-centre TensorRT our paged attention, so that a plan reads the KV cache's pages in place.

The kernel's PTX is compiled into the plan, so running one needs no Python callback and can be captured.
"""

from functools import cache
from importlib import import_module
from typing import Any

import torch

from mercury_engines.backends.memory import PAGE_SIZE
from mercury_engines.backends.tensorrt.library import Library
from mercury_engines.models.config import AttentionConfig
from mercury_engines.tensors import power_of_two

NAMESPACE, OPERATOR = "mercury", "paged_attention"
MAX_SPANS = 256
_PROGRAMS = 512  # Keys are split until the launch has about this many programs, four for each SM.
_TILE_ROWS = 16


def workspace(config: AttentionConfig) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """Returns the inputs in which a row's splits are merged. The kernel leaves `counters` at zero."""
    slots = config.num_kv_heads * programs_for(config)
    tile_size = max(16, power_of_two(config.head_size))
    return {
        "parts": (torch.float32, (slots, _TILE_ROWS, tile_size)),
        "lse": (torch.float32, (slots, _TILE_ROWS)),
        "counters": (torch.int32, (slots,)),
    }


def programs_for(config: AttentionConfig) -> int:
    return -(-_PROGRAMS // config.num_kv_heads)


def register(library: Library) -> None:
    _register(library.api, import_module(f"{library.name}.plugin"))


@cache
def _register(api: Any, plugin: Any) -> None:
    """TensorRT requires the functions' annotations, and allows an id to be registered only once."""
    from mercury_engines.kernels import attention_plugin as kernel

    desc: Any = plugin.TensorDesc
    launched: Any = tuple[str, str, plugin.KernelLaunchParams, plugin.SymIntExprs]
    compiled: dict[str, kernel.Ptx] = {}

    def describe(
        q: desc, k: desc, v: desc, keys: desc, values: desc, parts: desc, lse: desc, counters: desc,
        length: desc, cached: desc, page_table: desc, until: desc,
        scale: float, kv_heads: int, group: int, head_size: int, programs: int, capability: int,
    ) -> desc:  # fmt: skip
        return q.like()

    def launch(  # type: ignore[no-untyped-def]
        q, k, v, keys, values, parts, lse, counters, length, cached, page_table, until,
        scale, kv_heads, group, head_size, programs, capability, outputs, tactic,
    ) -> launched:  # fmt: skip
        floats, size = ("fp32", 4) if q.dtype == api.float32 else ("bf16", 2)
        fixed = kernel.constants(
            scale, kv_heads, group, head_size, PAGE_SIZE, MAX_SPANS, _TILE_ROWS, size
        )
        if (key := repr((floats, capability, fixed))) not in compiled:
            compiled[key] = kernel.compile_ptx(floats, capability, fixed)
        tokens = q.shape_expr[0]
        tiles = tokens * group // _TILE_ROWS + plugin.min(tokens, MAX_SPANS)
        grid = plugin.KernelLaunchParams()
        grid.grid_x, grid.grid_y = kv_heads, plugin.max(tiles, programs)
        grid.block_x, grid.shared_mem = 32 * kernel.NUM_WARPS, compiled[key].shared_bytes
        integers = plugin.SymIntExprs(1)
        integers[0] = plugin.SymInt32(programs)
        return compiled[key].name, compiled[key].code, grid, integers

    plugin.register(f"{NAMESPACE}::{OPERATOR}")(describe)
    plugin.aot_impl(f"{NAMESPACE}::{OPERATOR}")(launch)
