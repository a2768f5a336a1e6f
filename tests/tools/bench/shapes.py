"""Checkpoints with random weights in the shapes of real models: speed depends on nothing else."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def llama(layers: int, hidden: int, heads: int, kv_heads: int, mlp: int, vocab: int) -> Any:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocab,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }


def mixture(name: str, dense: Any, experts: int, chosen: int) -> dict[str, Any]:
    """A dense Qwen3, and a mixture whose chosen experts are together as wide as its MLP."""
    dense = {**dense, "head_dim": dense["hidden_size"] // dense["num_attention_heads"]}
    routing = {
        "num_experts": experts,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": dense["intermediate_size"] // chosen,
        "norm_topk_prob": True,
    }
    return {
        name: {**dense, **routing, "model_type": "qwen3_moe"},
        f"{name}-as-dense": {**dense, "model_type": "qwen3"},
    }


def delta_net(dense: Any, heads: int, head_dim: int) -> Any:
    """A Qwen3.5, whose blocks are three delta nets to one that attends."""
    return {
        **dense,
        "model_type": "qwen3_5_text",
        "head_dim": 2 * head_dim,
        "linear_num_key_heads": heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": head_dim,
        "linear_value_head_dim": head_dim,
    }


def mamba2(layers: int, hidden: int, vocab: int) -> Any:
    return {
        "model_type": "mamba2",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_heads": 2 * hidden // 64,
        "n_groups": 1,
        "initializer_range": 0.02,  # As the others have. At 0.1, rounding grows through the blocks.
        "chunk_size": 16,  # At the usual 256, transformers is four times slower on a CPU.
        "vocab_size": vocab,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }


# As E2B: per-layer embeddings, and late blocks that borrow their keys and have a wider MLP.
GEMMA4 = {
    **llama(15, 1024, 8, 1, 2816, 32768),
    "model_type": "gemma4_text",
    "head_dim": 128,
    "global_head_dim": 256,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 3,
    "num_kv_shared_layers": 5,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 128,
    "vocab_size_per_layer_input": 32768,
}
GPT_OSS = {
    **llama(8, 1024, 16, 2, 640, 16384),
    "model_type": "gpt_oss",
    "max_position_embeddings": 131072,
    "num_local_experts": 16,
}
DEEPSEEK = {
    **llama(8, 1024, 8, 8, 4096, 16384),
    "model_type": "deepseek_v3",
    "q_lora_rank": 384,
    "kv_lora_rank": 256,
    "first_k_dense_replace": 1,
    "n_routed_experts": 32,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 352,
}

SHAPES: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "gpt2-long": {"model_type": "gpt2", "n_positions": 8192},
    "smollm2": llama(30, 576, 9, 3, 1536, 49152),
    "llama-300m": llama(20, 1024, 16, 4, 3072, 49152),
    "llama-1b": llama(16, 2048, 32, 8, 8192, 128256),
    **mixture("mixture", llama(8, 1024, 16, 4, 3072, 16384), experts=64, chosen=8),
    "qwen3.5": delta_net(llama(12, 1024, 8, 2, 3584, 49152), heads=16, head_dim=128),
    "gemma4": GEMMA4,
    "gpt-oss": GPT_OSS,
    "deepseek": DEEPSEEK,
    "mamba2": mamba2(38, 1024, 50288),
    # These only show that the benchmark works.
    "tiny-gpt2": {
        "model_type": "gpt2",
        "n_layer": 4,
        "n_embd": 64,
        "n_head": 4,
        "vocab_size": 2048,
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
    "tiny-llama": llama(4, 64, 4, 2, 128, 2048),
    **mixture("tiny-mixture", llama(4, 64, 4, 2, 128, 2048), experts=8, chosen=2),
}


def checkpoint(shape: str, dtype: str, store: Path) -> Path:
    """The folder of a shape's checkpoint, which is written on first use."""
    folder = store / f"{shape}-{dtype}"
    if not folder.exists():
        print(f"Writing random weights to {folder}", flush=True)
        torch.manual_seed(0)
        config = AutoConfig.for_model(**SHAPES[shape])
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
        if config.model_type == "gemma4_text":
            # Its scores have no scale but this norm's. At 1 they are so sharp that rounding grows
            # a thousandfold through the blocks, in transformers as here.
            for block in model.model.layers:
                block.self_attn.q_norm.weight.data.fill_(block.self_attn.head_dim**-0.5)
        draft = folder.with_suffix(".incomplete")
        shutil.rmtree(draft, ignore_errors=True)
        model.save_pretrained(draft)
        draft.rename(folder)
    return folder
