"""The optional peers, nnsight and TransformerLens, each around its own copy of the model."""

from pathlib import Path
from typing import Any

import hooks
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast


def load_nnsight(folder: Path) -> Any:
    from nnsight import NNsight

    return NNsight(hooks.load(folder))


def load_lens(folder: Path) -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    # It wants a tokenizer, though it is only ever given ids.
    words = Tokenizer(models.WordLevel({"<s>": 0, "?": 1}, unk_token="?"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="<s>")
    model = TransformerBridge.boot_transformers(
        str(folder), device="cpu", dtype=torch.float32, tokenizer=tokenizer
    )
    return model.eval()
