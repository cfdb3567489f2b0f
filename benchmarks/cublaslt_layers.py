"""Layers that the shipped models of cuBLASLt are never trained on, as (N, K)."""

# Linear layers of published models, on which `cublaslt_speed` scores the picks.
UNSEEN = {
    "Llama 3 8B qkv": (6144, 4096),
    "Llama 3 8B gate and up": (28672, 4096),
    "Llama 3 8B down": (4096, 14336),
    "Llama 3 70B qkv, a quarter": (2560, 8192),
    "Llama 3.2 1B down": (2048, 8192),
    "Qwen2.5 7B qkv": (4608, 3584),
    "Qwen2.5 7B down": (3584, 18944),
    "Qwen2.5 1.5B gate and up": (17920, 1536),
    "Qwen2.5 0.5B down": (896, 4864),
    "Gemma 2 2B down": (2304, 9216),
    "Gemma 2 9B out": (3584, 4096),
    "Phi-3 mini qkv": (9216, 3072),
    "Mistral NeMo qkv out": (5120, 4096),
    "BERT large down": (1024, 4096),
    "ViT-H up": (5120, 1280),
    "GPT-2 qkv": (2304, 768),
}
# Those of data/cublaslt_layers_h100.csv.gz.
RECORDED = [
    (6144, 5120), (5120, 17408), (2880, 4096), (5120, 2880), (3456, 1152), (1152, 6912),
    (10240, 2560), (2112, 7168), (7168, 2048),
]  # fmt: skip
# A second set on which `torch_layers` scores bf16 products.
MORE_UNSEEN = [*RECORDED[:7], (34816, 5120)]
