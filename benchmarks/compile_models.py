"""Hugging Face architectures, cut to a few layers and with random weights, as steps to compile.

The decoder has the layers of Qwen3 4B, and the encoder those of ViT-H. Neither has its head. Of
their weights' shapes, only the decoder's queries, keys and values are in the GEMM models' training.
"""

import torch
import transformers


class FixedCache:
    """A key and value cache that takes each step's token at one place, so steps can repeat."""

    def __init__(self, config, batch, length, like):
        shape = (config.num_hidden_layers, 2, batch, config.num_key_value_heads, length)
        noise = torch.randn(*shape, config.head_dim, device=like.device).bfloat16().to(like)
        self.layers = [[each.clone() for each in pair] for pair in noise]
        self.place = torch.tensor([length - 1], device=like.device)
        for each in (self.place, *(each for pair in self.layers for each in pair)):
            torch._dynamo.mark_static_address(each)

    def update(self, keys, values, layer, *_, **__):
        pairs = zip(self.layers[layer], (keys, values), strict=True)
        return tuple(held.index_copy_(2, self.place, new) for held, new in pairs)


def build(workload, device, dtype, is_tiny):
    """Returns the model, and the keywords of its call. Any dtype gets the same values."""
    torch.manual_seed(0)
    with torch.device(device):
        model = _encoder(is_tiny) if workload == "encoder" else _decoder(workload, is_tiny)
    model = model.bfloat16().to(dtype).train(workload == "train")
    like, config = next(model.parameters()), model.config

    def noise(*shape):
        return torch.randn(shape, device=device).bfloat16().to(like)

    if workload == "encoder":
        side = config.image_size
        return model, {"pixel_values": noise(2 if is_tiny else 16, 3, side, side)}
    batch, tokens = {"decode": (16, 1), "prefill": (1, 2048), "train": (4, 512)}[workload]
    tokens = min(tokens, 8) if is_tiny else tokens
    call = {"inputs_embeds": noise(batch, tokens, config.hidden_size), "use_cache": False}
    # With no mask, attention is causal over a prompt, and one new token sees the whole cache.
    call["attention_mask"] = {"full_attention": None}
    if workload == "decode":
        call["past_key_values"] = cache = FixedCache(config, batch, 256, like)
        call["position_ids"] = cache.place.expand(batch, 1).clone()
    return model, call


def _decoder(workload, is_tiny):
    sizes = (64, 96, 4, 2, 16) if is_tiny else (2560, 9728, 32, 8, 128)
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    config = transformers.Qwen3Config(
        **dict(zip((*names, "head_dim"), sizes, strict=True)),
        num_hidden_layers=1 if is_tiny else 2 if workload == "train" else 4,
        vocab_size=8,
    )
    return transformers.Qwen3Model(config)


def _encoder(is_tiny):
    sizes = (64, 96, 4, 1, 28) if is_tiny else (1280, 5120, 16, 4, 224)
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
    # When compiled, transformers 5.17 makes a mask that hides nothing, and attention then runs
    # unfused and in fp32. Under its own name it gets none, as in eager code and later releases.
    transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])
    config = transformers.ViTConfig(
        **dict(zip((*names, "image_size"), sizes, strict=True)),
        patch_size=14,
        attn_implementation="unmasked",
    )
    return transformers.ViTModel(config, add_pooling_layer=False)
