"""llama.cpp as a peer: the benchmark's model as a GGUF file, run through llama-cpp-python."""

import functools
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as api
import numpy as np
import torch
from harness import Bench, Disagreement, Unsuited
from torch import Tensor

# It rounds activations and its cache to 16 bits, and looks its GELU up in a table.
TOLERANCE = 0.05
TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def interleave(weight: Tensor, heads: int) -> Tensor:
    """Its rotary turns neighbouring elements, where transformers' turns a head's two halves."""
    return weight.view(heads, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def describe(writer: Any, bench: Bench) -> None:
    config = bench.hooked.model.config
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(bench.vocabulary)
    writer.add_block_count(bench.blocks)
    writer.add_context_length(bench.context)
    writer.add_embedding_length(bench.hidden)
    writer.add_head_count(bench.heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * bench.hidden)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def write(bench: Bench, dtype: str, path: Path) -> None:
    model, stored = bench.hooked.model, gguf.GGMLQuantizationType[TYPES[dtype]]
    family = model.config.model_type
    if family not in ("gpt2", "llama"):
        raise Unsuited("only GPT-2 and Llama are written for llama.cpp")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], bench.blocks)
    writer = gguf.GGUFWriter(path.with_suffix(".incomplete"), family)
    describe(writer, bench)
    for native, weight in model.named_parameters():
        name = names.get_name(native, try_suffixes=(".weight", ".bias"))
        if family == "gpt2" and name.startswith("blk.") and weight.dim() == 2:
            weight = weight.T.contiguous()
        if family == "llama" and (".attn_q." in name or ".attn_k." in name):
            weight = interleave(weight, len(weight) * bench.heads // bench.hidden)
        if weight.dim() == 2 and not name.startswith("position"):
            writer.add_tensor(name, gguf.quantize(weight.numpy(), stored), raw_dtype=stored)
        else:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.with_suffix(".incomplete").rename(path)


@api.llama_log_callback  # type: ignore[misc]
def discard_log(*_: Any) -> None:
    pass


class LlamaCpp:
    """A context for `runs` sequences of `length` tokens, with llama.cpp's defaults otherwise."""

    def __init__(self, bench: Bench, path: Path, runs: int, length: int) -> None:
        api.llama_log_set(discard_log, None)
        api.llama_backend_init()
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = runs * length
        settings.n_seq_max = runs
        settings.n_threads = settings.n_threads_batch = bench.threads
        self.context = model and api.llama_init_from_model(model, settings)
        if not self.context:
            raise Unsuited(f"llama.cpp could not load {path}")
        self.batch = api.llama_batch_init(runs * length, 0, 1)
        self.vocabulary = bench.vocabulary

    def step(self, ids: list[list[int]], first: int) -> Any:
        """Feeds each sequence its tokens from position `first`, and gives its last logits."""
        batch, row = self.batch, 0
        for sequence, tokens in enumerate(ids):
            for at, token in enumerate(tokens):
                batch.token[row], batch.pos[row] = token, first + at
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                batch.logits[row] = at == len(tokens) - 1
                row += 1
        batch.n_tokens = row
        if first == 0:
            api.llama_memory_clear(api.llama_get_memory(self.context), False)
        if api.llama_decode(self.context, batch):
            raise Disagreement("llama.cpp failed to decode")
        logits = api.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (len(ids), self.vocabulary))

    def generate(self, prompts: Tensor, steps: int) -> Any:
        """Generates greedily, and gives the logits of the last step."""
        ids, position = prompts.tolist(), 0
        for _ in range(steps):
            logits = self.step(ids, position)
            position += len(ids[0])
            ids = logits.argmax(-1)[:, None].tolist()
        return logits


@functools.cache
def load(bench: Bench, dtype: str, runs: int, length: int) -> LlamaCpp:
    """Its greedy tokens may part from ours at a near tie, so its logits are checked here."""
    path = bench.store / f"{bench.folder.name}-as-{dtype}.gguf"
    if not path.exists():
        write(bench, dtype, path)
    peer, ids = LlamaCpp(bench, path, runs, length), bench.prompts(runs, 8)
    peer.step(ids[:, :-1].tolist(), 0)
    theirs = torch.tensor(peer.step(ids[:, -1:].tolist(), 7))
    expected = bench.hooked.model(ids).logits[:, -1]
    if not (theirs - expected).abs().max() <= TOLERANCE * expected.abs().max():
        raise Disagreement("llama.cpp and transformers give other logits")
    return peer
