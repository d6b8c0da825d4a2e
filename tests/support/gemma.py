"""A tiny random DiffusionGemma, made by transformers, which is its oracle."""

import torch

from tests.support.checkpoints import VOCAB_SIZE, write_tokenizer

CANVAS = 12


def write_gemma(folder):
    from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

    text = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "sliding_window": 8,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
    }
    vision = {
        "model_type": "gemma4_vision",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "position_embedding_size": 16,
    }
    images = {"boi_token_id": 261, "eoi_token_id": 262, "image_token_id": 263}
    torch.manual_seed(0)
    config = DiffusionGemmaConfig(
        text_config=text, vision_config=vision, canvas_length=CANVAS, **images
    )
    model = DiffusionGemmaForBlockDiffusion(config).eval().requires_grad_(False)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.dim() == 1 and "inv_freq" not in name:  # Norms and scales all start at 1.
            tensor += 0.2 * torch.randn_like(tensor)
    model.model.decoder.norm.weight *= 4  # Sharp enough for some positions to be accepted.
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model
