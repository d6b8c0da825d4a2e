"""Trains a tiny DFlash drafter in z-lab's layout, with a forward pass of its own."""

import json

import torch
from safetensors.torch import save_file
from torch.nn import functional

from tests.support.checkpoints import MASK, oracle

BLOCK, LAYERS = 4, [0, 1]


def write_drafter(target_folder, folder, prompts, answer_tokens=24, steps=0):
    """With `steps`, it learns the target's greedy answers to `prompts`, which must be equally long."""
    from transformers.models.qwen3.modeling_qwen3 import Qwen3Config, Qwen3Model

    target = oracle(target_folder)
    sizes = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "initializer_range": 0.05}
    config = Qwen3Config(**target.config.to_dict() | sizes)
    torch.manual_seed(0)
    model = Qwen3Model(config)
    del model.embed_tokens
    model.fc = torch.nn.Linear(len(LAYERS) * config.hidden_size, config.hidden_size, bias=False)
    model.hidden_norm = torch.nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
    if steps:
        train(model, target, torch.tensor(prompts), answer_tokens, steps)
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    own = {
        "architectures": ["DFlashDraftModel"],
        "block_size": BLOCK,
        "num_target_layers": target.config.num_hidden_layers,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": LAYERS},
    }
    (folder / "config.json").write_text(json.dumps(config.to_dict() | own))
    return folder


def train(model, target, prompts, answer_tokens, steps):
    lengths = {"min_new_tokens": answer_tokens, "max_new_tokens": answer_tokens}
    texts = target.generate(prompts, do_sample=False, **lengths)
    states = target(texts, output_hidden_states=True).hidden_states
    features = torch.cat([states[layer + 1] for layer in LAYERS], dim=-1)
    anchors = torch.arange(prompts.shape[1], texts.shape[1] - BLOCK + 1)
    positions = (anchors[:, None] + torch.arange(BLOCK)).flatten()
    owner = anchors.repeat_interleave(BLOCK)
    sees = torch.cat([torch.arange(texts.shape[1]) < owner[:, None], owner == owner[:, None]], 1)
    optimiser = torch.optim.AdamW(model.parameters(), 6e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=steps)
    for _ in range(steps):
        rows = torch.randint(len(texts), (8,))
        labels, is_mask = texts[rows][:, positions], positions != owner
        blocks = target.get_input_embeddings()(labels.masked_fill(is_mask, MASK))
        logits = target.lm_head(forward(model, blocks, features[rows], positions, sees))
        functional.cross_entropy(logits[:, is_mask].mT, labels[:, is_mask]).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


def forward(model, x, features, positions, sees):
    from transformers.models.qwen3.modeling_qwen3 import rotate_half

    (layer,) = model.layers
    attention, normed = layer.self_attn, layer.input_layernorm(x)
    both = torch.cat([model.hidden_norm(model.fc(features)), normed], dim=1)
    cos, sin = model.rotary_emb(x, torch.cat([torch.arange(features.shape[1]), positions])[None])

    def heads(rows):
        return rows.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)

    def rotated(rows):
        return rows * cos[:, -rows.shape[2] :] + rotate_half(rows) * sin[:, -rows.shape[2] :]

    q = rotated(attention.q_norm(heads(attention.q_proj(normed))))
    k = rotated(attention.k_norm(heads(attention.k_proj(both))))
    v = heads(attention.v_proj(both))
    attended = functional.scaled_dot_product_attention(q, k, v, sees, enable_gqa=True)
    x = x + attention.o_proj(attended.transpose(1, 2).flatten(-2))
    return model.norm(x + layer.mlp(layer.post_attention_layernorm(x)))
