"""Gives each peer the very weights that we serve, quantised in its own format."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

import gguf
from torch import Tensor

from mercury_engines.files import read_json, replacing, replacing_folder
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import DEFAULT_MODEL, locate

_TYPES = {8: gguf.GGMLQuantizationType.Q8_0, 4: gguf.GGMLQuantizationType.Q4_0}


def openvino_of(python: Path, model: str, bits: int, folder: Path) -> Path:
    if not (path := folder / f"{model}-openvino-{bits}").exists():
        export = [
            python.with_name("optimum-cli"),
            "export",
            "openvino",
            "--model",
            locate(model).folder,
        ]
        export += ["--task", "text-generation-with-past", "--weight-format", f"int{bits}"]
        # The default groups of 128 do not divide the smaller model's width.
        export += ["--group-size", "64"] if bits == 4 and model == DEFAULT_MODEL else []
        with replacing_folder(path, "choose another --output") as scratch:
            subprocess.run([*export, scratch], check=True, capture_output=True)
    return path


def gguf_of(model: str, bits: int, folder: Path) -> Path:
    if not (path := folder / f"{model}-q{bits}_0.gguf").exists():
        write_gguf(Model(locate(model)), bits, path)
    return path


def write_gguf(model: Model, bits: int, path: Path) -> None:
    """For SmolLM2: a Llama with a tied head and a byte-level vocabulary. As in ours, the head keeps 8 bits."""
    with replacing(path) as scratch:
        writer = gguf.GGUFWriter(scratch, "llama")
        for key, value in (_sizes(model) | _vocabulary(model.source.folder)).items():
            kind = gguf.GGUFValueType.get_type(value)
            is_count = kind == gguf.GGUFValueType.INT32
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
        for name, tensor in _tensors(model):
            array = tensor.float().contiguous().numpy()
            if array.ndim == 1:
                writer.add_tensor(f"{name}.weight", array)
            else:
                dtype = _TYPES[8 if name == "token_embd" else bits]
                writer.add_tensor(f"{name}.weight", gguf.quantize(array, dtype), raw_dtype=dtype)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _sizes(model: Model) -> dict[str, object]:
    config, attention = model.config, model.config.attention[0]
    return {
        "llama.block_count": config.num_layers,
        "llama.context_length": config.max_positions,
        "llama.embedding_length": config.hidden_size,
        "llama.feed_forward_length": config.mlp_size,
        "llama.attention.head_count": attention.num_heads,
        "llama.attention.head_count_kv": attention.num_kv_heads,
        "llama.attention.layer_norm_rms_epsilon": config.norm_eps,
        "llama.rope.dimension_count": attention.head_size,
        "llama.rope.freq_base": float(read_json(model.source.folder / "config.json")["rope_theta"]),
    }


def _vocabulary(folder: Path) -> dict[str, object]:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    settings, ids = read_json(folder / "tokenizer_config.json"), tokenizer["model"]["vocab"]
    kinds = dict.fromkeys(sorted(ids, key=ids.get), int(gguf.TokenType.NORMAL))
    kinds |= {added["content"]: int(gguf.TokenType.CONTROL) for added in tokenizer["added_tokens"]}
    merges = tokenizer["model"]["merges"]
    return {
        "tokenizer.chat_template": settings["chat_template"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": list(kinds),
        "tokenizer.ggml.token_type": list(kinds.values()),
        "tokenizer.ggml.merges": [" ".join(m) if isinstance(m, list) else m for m in merges],
        "tokenizer.ggml.bos_token_id": ids[settings["bos_token"]],
        "tokenizer.ggml.eos_token_id": ids[settings["eos_token"]],
        "tokenizer.ggml.add_bos_token": False,
    }


def _tensors(model: Model) -> Iterator[tuple[str, Tensor]]:
    shape = model.config.attention[0]

    def paired(weight: Tensor) -> Tensor:
        """We rotate dimension j with j + half a head, and llama.cpp with its neighbour."""
        return weight.unflatten(0, (-1, 2, shape.head_size // 2)).transpose(1, 2).flatten(0, 2)

    yield "token_embd", model.read("embed.weight")
    yield "output_norm", model.read("norm.weight")
    for layer in range(model.config.num_layers):
        ours = {
            name: model.read(f"layers.{layer}.{name}.weight")
            for name in ("attention_norm", "qkv", "out", "mlp_norm", "gate_up", "down")
        }
        q, k, v = ours["qkv"].split([shape.query_width, shape.kv_width, shape.kv_width])
        gate, up = ours["gate_up"].chunk(2)
        theirs = {
            "attn_norm": ours["attention_norm"],
            "attn_q": paired(q),
            "attn_k": paired(k),
            "attn_v": v,
            "attn_output": ours["out"],
            "ffn_norm": ours["mlp_norm"],
            "ffn_gate": gate,
            "ffn_up": up,
            "ffn_down": ours["down"],
        }
        yield from ((f"blk.{layer}.{name}", tensor) for name, tensor in theirs.items())
