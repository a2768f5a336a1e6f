"""llama.cpp as a peer: the benchmark's model as a GGUF file, run through llama-cpp-python."""

from pathlib import Path
from typing import Any

import gguf
import llama_cpp as api
import numpy as np
import torch
from harness import Bench, Disagreement, Unsuited
from torch import Tensor

# It rounds activations to 8 or 16 bits and its cache to 16, and looks its GELU up in a table.
TOLERANCE = 0.05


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


def is_matrix(native: str, weight: Tensor) -> bool:
    """Whether a weight is stored in the file's type, and not in float32."""
    return weight.dim() == 2 and ".wpe." not in native


def by_output(native: str, weight: Tensor) -> Tensor:
    """GPT-2's blocks keep their matrices the other way round. This is its own inverse."""
    return weight.T.contiguous() if ".h." in native else weight


def rounded_weights(bench: Bench, stored: Any) -> dict[str, Tensor]:
    def rounded(weight: Tensor) -> Tensor:
        return torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), stored), stored))

    return {
        native: by_output(native, rounded(by_output(native, weight)))
        for native, weight in bench.hooked.model.named_parameters()
        if is_matrix(native, weight)
    }


def write(bench: Bench, stored: Any, path: Path) -> None:
    model = bench.hooked.model
    family = model.config.model_type
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], bench.blocks)
    writer = gguf.GGUFWriter(path.with_suffix(".incomplete"), family)
    describe(writer, bench)
    for native, weight in model.named_parameters():
        name = names.get_name(native, try_suffixes=(".weight", ".bias"))
        if family == "llama" and (".attn_q." in name or ".attn_k." in name):
            weight = interleave(weight, len(weight) * bench.heads // bench.hidden)
        if is_matrix(native, weight):
            codes = gguf.quantize(by_output(native, weight).numpy(), stored)
            writer.add_tensor(name, codes, raw_dtype=stored)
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


def load(bench: Bench, form: str, runs: int, length: int) -> LlamaCpp:
    """Its greedy tokens may part from ours, so its logits are checked here.

    `form` is one of its types, and transformers gets the weights as that type rounds them.
    """
    path, stored = bench.store / f"{bench.folder.name}-{form}.gguf", gguf.GGMLQuantizationType[form]
    if not path.exists():
        write(bench, stored, path)
    peer, ids = LlamaCpp(bench, path, runs, length), bench.prompts(runs, 8)
    peer.step(ids[:, :-1].tolist(), 0)
    theirs = torch.tensor(peer.step(ids[:, -1:].tolist(), 7))
    weights = rounded_weights(bench, stored)
    expected = torch.func.functional_call(bench.hooked.model, weights, ids).logits[:, -1]
    if not (theirs - expected).abs().max() <= TOLERANCE * expected.abs().max():
        raise Disagreement("llama.cpp and transformers give other logits")
    return peer
