"""A decoder's sizes and switches, read from a checkpoint's `config.json`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json
from mercury_engines.models.families import FAMILIES
from mercury_engines.models.rope import Rope, read_rope


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    rope: Rope
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_head: bool = False

    @property
    def query_width(self) -> int:
        return self.num_heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.num_kv_heads * self.head_size

    @property
    def layer_heads(self) -> list[tuple[int, int]]:
        """Each layer's number of key-value heads and their size."""
        return [(self.num_kv_heads, self.head_size)] * self.num_layers


def read_config(folder: Path) -> DecoderConfig:
    path = folder / "config.json"
    raw = read_json(path)
    try:
        return _parse(raw)
    except KeyError as error:
        raise MercuryError(f"{path} lacks the key {error}") from error
    except (TypeError, ValueError) as error:
        raise MercuryError(f"{path}: {error}") from error


def read_stop_token_ids(folder: Path) -> frozenset[int]:
    """Every end-of-text id that either config file names: chat models often split them."""
    found: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        ids = read_json(folder / name).get("eos_token_id") if (folder / name).exists() else None
        found.update([ids] if isinstance(ids, int) else ids or [])
    return frozenset(found)


def context_length(
    max_positions: int, max_model_len: int | None, kv_cache_tokens: int | None
) -> int:
    """The longest sequence to accept. One sequence must always fit the cache on its own."""
    for limit, holder in (
        (max_positions, "the model was trained for"),
        (kv_cache_tokens, "kv_cache_tokens is"),
    ):
        if max_model_len and limit and max_model_len > limit:
            raise MercuryError(f"max_model_len is {max_model_len}, but {holder} {limit}")
    return max_model_len or min(max_positions, kv_cache_tokens or max_positions)


def _parse(raw: dict[str, Any]) -> DecoderConfig:
    architecture = (raw.get("architectures") or [None])[0]
    if architecture not in FAMILIES:
        raise ValueError(
            f"architecture {architecture!r} is not supported; use one of {', '.join(FAMILIES)}"
        )
    if raw.get("hidden_act", "silu") != "silu":
        raise ValueError(f"hidden_act {raw['hidden_act']!r} is not supported, only 'silu'")
    for key in ("quantization_config", "use_sliding_window", "rope_interleaved"):
        if raw.get(key):
            raise ValueError(f"checkpoints that set {key} are not supported")

    def size(key: str, default: int | None = None) -> int:
        value = raw[key] if default is None else raw.get(key) or default
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{key} must be a positive integer, not {value!r}")
        return value

    family = FAMILIES[architecture]
    hidden_size, num_heads = size("hidden_size"), size("num_attention_heads")
    head_size = size("head_dim", hidden_size // num_heads)
    return DecoderConfig(
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=size("intermediate_size"),
        num_layers=size("num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=size("num_key_value_heads", num_heads),
        head_size=head_size,
        max_positions=size("max_position_embeddings"),
        norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        rope=read_rope(raw, head_size),
        qkv_bias=family.qkv_bias or bool(raw.get("attention_bias")),
        out_bias=bool(raw.get("attention_bias")),
        mlp_bias=bool(raw.get("mlp_bias")),
        qk_norm=family.qk_norm,
        tied_head=bool(raw.get("tie_word_embeddings")),
    )
