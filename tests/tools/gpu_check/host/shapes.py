"""The shapes that are timed, what a step of each must read and compute, and their checkpoints."""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from models import REHEARSAL, random_model

# Shared by the stages of one run, since a checkpoint takes a while to write.
CHECKPOINTS = Path(os.environ["LAYERTAP_GPU_CHECK_CHECKPOINTS"])


@dataclass(frozen=True)
class Shape:
    """Of a model in bfloat16. With experts, `intermediate` is each one's."""

    name: str
    family: str
    blocks: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    experts: int = 0
    chosen: int = 0

    def config(self):
        config = {
            "num_hidden_layers": self.blocks,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocab,
            "max_position_embeddings": 256 if REHEARSAL else 40960,
            "tie_word_embeddings": False,
        }
        if self.experts:
            config["num_experts"], config["num_experts_per_tok"] = self.experts, self.chosen
            config["moe_intermediate_size"] = self.intermediate
        return config

    def block_weights(self, mlps):
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden * (attention + self.experts + 3 * mlps * self.intermediate)

    def checkpoint_bytes(self):
        blocks = self.blocks * self.block_weights(self.experts or 1)
        return 2 * (blocks + 2 * self.vocab * self.hidden)

    def decoding_bytes(self, contexts, experts_read=1):
        """That one step reads: the blocks, the head, and each run's keys and values."""
        weights = self.blocks * self.block_weights(experts_read) + self.vocab * self.hidden
        return 2 * (weights + sum(contexts) * self.blocks * 2 * self.kv_heads * self.head_dim)

    def prefill_operations(self, length):
        """Every block for every row, but the last block's keys and values alone.

        That is all that the last row's logits need. A row attends to half the keys on average.
        """
        weights = self.block_weights(self.chosen or 1) + length * self.heads * self.head_dim
        last = 2 * self.kv_heads * self.head_dim * self.hidden
        return 2 * length * ((self.blocks - 1) * weights + last)

    def fitted(self):
        """With as many of its blocks as this host's disk and card have room for."""
        if REHEARSAL:
            return self
        written = sum(file.stat().st_size for file in CHECKPOINTS.rglob("*.safetensors"))
        disk = shutil.disk_usage(CHECKPOINTS).free + written
        room = min(0.9 * disk, 0.8 * torch.cuda.get_device_properties(0).total_memory)
        shape = self
        while shape.blocks > 2 and shape.checkpoint_bytes() > room:
            shape = replace(shape, blocks=shape.blocks - 1)
        if shape != self:
            print(f"{self.name} has {shape.blocks} of its {self.blocks} blocks, to fit this host")
        return shape

    def model(self):
        return random_model(self.family, self.config(), torch.bfloat16)

    def checkpoint(self, model=None):
        """Its folder. Other shapes' are deleted if this one needs their room."""
        folder = CHECKPOINTS / f"{self.name}-{self.blocks}"
        if folder.exists():
            return folder
        if shutil.disk_usage(CHECKPOINTS).free < 1.05 * self.checkpoint_bytes():
            for other in CHECKPOINTS.iterdir():
                shutil.rmtree(other)
        unfinished = folder.with_name("unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        (model or self.model()).save_pretrained(unfinished, max_shard_size="4GB")
        return unfinished.rename(folder)


if REHEARSAL:
    DENSE = Shape("toy", "llama", 2, 64, 96, 4, 2, 16, 331)
    SMALL = DENSE
    BIASED = replace(DENSE, name="toy-biased", family="qwen2")
    MIXTURE = Shape("toy-mixture", "qwen3_moe", 2, 64, 32, 4, 2, 16, 331, 8, 2)
else:
    DENSE = Shape("Llama-3.1-8B", "llama", 32, 4096, 14336, 32, 8, 128, 128256)
    SMALL = Shape("Llama-300M", "llama", 16, 1024, 3072, 16, 4, 64, 49152)
    BIASED = Shape("Qwen2.5-7B", "qwen2", 28, 3584, 18944, 28, 4, 128, 152064)
    MIXTURE = Shape("Qwen3-30B-A3B", "qwen3_moe", 48, 2048, 768, 32, 4, 128, 151936, 128, 8)
