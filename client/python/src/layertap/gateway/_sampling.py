"""Settles how a request samples: by its own parameters, and then by the checkpoint's."""

from collections.abc import Mapping
from typing import Any

from .._runs import Generation
from ._bodies import Body
from ._refusals import Refusal
from ._unsupported import UNSUPPORTED, first_unsupported

#: The keys of a generation config that are honoured, with the types of their values.
HONOURED: dict[str, type | tuple[type, ...]] = {
    "do_sample": bool,
    "temperature": (int, float),
    "top_p": (int, float),
    "top_k": int,
    "min_p": (int, float),
    "repetition_penalty": (int, float),
    "max_new_tokens": int,
    "max_length": int,
    "stop_strings": (str, list),
}


def _first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def generation_for(body: Body, aside: Mapping[str, Any], config: Mapping[str, Any]) -> Generation:
    """`aside` is as `read_body` gives it. The length is left unset if neither side states one."""
    usual = 0 if config.get("do_sample") is False else _first_given(config.get("temperature"), 1)
    temperature = _first_given(body.temperature, usual)
    is_greedy = temperature == 0 or body.top_p == 0
    length = _first_given(body.max_tokens, config.get("max_new_tokens"))

    if name := first_unsupported(aside, is_greedy=is_greedy):
        raise _refusal(name, f"the gateway cannot honour {name}; leave it out")
    inherited = {name: value for name, value in config.items() if name not in aside}
    if length != 0 and (name := first_unsupported(inherited, is_greedy=is_greedy)):
        neutral = UNSUPPORTED[name].neutral
        in_request = f"give {name} as {neutral[0]!r} in the request, or " if neutral else ""
        raise _refusal(
            name,
            f"the checkpoint's generation config sets {name} to {config[name]!r:.60}, which the "
            f"gateway cannot honour; to do without it, {in_request}start the gateway with "
            f"--generation {name}=null",
        )

    top_k = _first_given(body.top_k, config.get("top_k"), 0)
    stop = _first_given(body.stop, config.get("stop_strings"), [])
    return Generation(
        length,
        temperature=0 if is_greedy else temperature,
        top_k=None if is_greedy else max(top_k, 0),
        top_p=None if is_greedy else _first_given(body.top_p, config.get("top_p")),
        min_p=None if is_greedy else _first_given(body.min_p, config.get("min_p")),
        repetition_penalty=_first_given(body.repetition_penalty, config.get("repetition_penalty")),
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        logit_bias={int(id_): bias for id_, bias in body.logit_bias.items()},
        stop_tokens=body.stop_token_ids,
        stop_when=body.layertap.stop_when,
        stop=[stop] if isinstance(stop, str) else stop,
        ignore_eos=body.ignore_eos,
    )


def _refusal(name: str, message: str) -> Refusal:
    return Refusal(message, name, code="unsupported_parameter")
