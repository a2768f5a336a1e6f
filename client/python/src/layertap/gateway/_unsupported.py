"""The settings that the gateway cannot honour, in a request or in a checkpoint's generation config.

To honour one, move it from this table to a field in _bodies.py, and read it in _sampling.py.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Unsupported(NamedTuple):
    #: The values, beside null, that ask for nothing. They are accepted.
    neutral: tuple[Any, ...] = ()
    #: It never removes the likeliest token, so it asks for nothing at a temperature of 0.
    is_filter: bool = False


UNSUPPORTED = {
    # OpenAI's
    "audio": Unsupported(),
    "best_of": Unsupported((1,)),
    "function_call": Unsupported(("none",)),
    "functions": Unsupported(([],)),
    "modalities": Unsupported((["text"],)),
    "prediction": Unsupported(),
    "reasoning_effort": Unsupported(),
    "response_format": Unsupported(({"type": "text"},)),
    "store": Unsupported((False,)),
    "suffix": Unsupported(("",)),
    "tool_choice": Unsupported(("none", "auto")),
    "tools": Unsupported(([],)),
    # vLLM's
    "min_tokens": Unsupported((0,)),
    # transformers'
    "bad_words_ids": Unsupported(([],)),
    "begin_suppress_tokens": Unsupported(([],)),
    "constraints": Unsupported(),
    "dola_layers": Unsupported(),
    "encoder_no_repeat_ngram_size": Unsupported((0,)),
    "encoder_repetition_penalty": Unsupported((1,)),
    "epsilon_cutoff": Unsupported((0,), is_filter=True),
    "eta_cutoff": Unsupported((0,), is_filter=True),
    "exponential_decay_length_penalty": Unsupported(),
    "force_words_ids": Unsupported(([],)),
    "forced_bos_token_id": Unsupported(),
    "forced_eos_token_id": Unsupported(),
    "guidance_scale": Unsupported((1,)),
    "max_time": Unsupported(),
    "min_length": Unsupported((0,)),
    "min_new_tokens": Unsupported((0,)),
    "no_repeat_ngram_size": Unsupported((0,)),
    "num_beams": Unsupported((1,)),
    "num_return_sequences": Unsupported((1,)),
    "penalty_alpha": Unsupported((0,)),
    "sequence_bias": Unsupported(([], {})),
    "suppress_tokens": Unsupported(([],)),
    "token_healing": Unsupported((False,)),
    "top_h": Unsupported(is_filter=True),
    "typical_p": Unsupported((1,), is_filter=True),
    "watermarking_config": Unsupported(),
}


def first_unsupported(settings: Mapping[str, Any], *, is_greedy: bool) -> str | None:
    """The name of a setting that asks for what the gateway cannot do."""
    for name, value in settings.items():
        entry = UNSUPPORTED.get(name)
        if entry is None or value is None or value in entry.neutral:
            continue
        if not (entry.is_filter and is_greedy):
            return name
    return None
