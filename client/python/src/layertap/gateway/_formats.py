"""Writes choices as OpenAI's JSON."""

from __future__ import annotations

import math
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._tensors import NDArray
from ._bodies import Body
from ._caller import Caller
from ._choices import Delta, Scored
from ._refusals import Refusal

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's log-probability in place of -inf, which JSON lacks


class Format(ABC):
    """Of one response."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, caller: Caller) -> None:
        self._body, self._pieces = body, caller.pieces
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": body.model,
            "system_fingerprint": caller.model.description.fingerprint,
        }

    def write(self, deltas: Iterable[Delta], usage: Json | None = None) -> Json:
        """The whole response, or one chunk of a stream."""
        return {**self._head, "choices": [self._choice(delta) for delta in deltas], "usage": usage}

    def _choice(self, delta: Delta) -> Json:
        has_scores = self._body.top_count is not None
        choice = {
            "index": delta.index,
            **self._text(delta),
            "logprobs": self._logprobs(delta) if has_scores else None,
            "finish_reason": delta.reason,
        }
        if delta.reason and (delta.values or "layertap" in self._body.model_fields_set):
            choice["layertap"] = {name: _numbers(value) for name, value in delta.values.items()}
        return choice

    @abstractmethod
    def _text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class CompletionFormat(Format):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: Body, caller: Caller) -> None:
        super().__init__(body, caller)
        self._characters: Counter[int] = Counter()  # in each choice's tokens so far

    def _text(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        pieces, offsets = [self._pieces[token.id] for token in delta.tokens], []
        for piece in pieces:
            offsets.append(self._characters[delta.index])
            self._characters[delta.index] += len(piece)
        return {
            "tokens": pieces,
            "token_logprobs": [_logprob(token.logprob) for token in delta.tokens],
            "top_logprobs": [self._top(token) for token in delta.tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Scored) -> Json | None:
        if token.logprob is None:
            return None
        by_text: Json = {}
        for id_, logprob in (*token.top.items(), (token.id, token.logprob)):
            # Of tokens that read alike, such as parts of characters, the likeliest stays.
            by_text.setdefault(self._pieces[id_], _logprob(logprob))
        return by_text


class ChatFormat(Format):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: Body, caller: Caller) -> None:
        super().__init__(body, caller)
        self._begun: set[int] = set()

    def _text(self, delta: Delta) -> Json:
        role = {} if delta.index in self._begun else {"role": "assistant"}
        self._begun.add(delta.index)
        return {"delta" if self._body.stream else "message": {**role, "content": delta.text}}

    def _logprobs(self, delta: Delta) -> Json:
        content = [
            self._entry(token.id, token.logprob)
            | {"top_logprobs": [self._entry(*each) for each in token.top.items()]}
            for token in delta.tokens
        ]
        return {"content": content}

    def _entry(self, id_: int, logprob: float | None) -> Json:
        piece = self._pieces[id_]
        known = None if "\N{REPLACEMENT CHARACTER}" in piece else list(piece.encode())
        return {"token": piece, "logprob": _logprob(logprob), "bytes": known}


def _logprob(value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise Refusal("a log-probability is NaN, as its logits have NaN or +inf", code="run_failed")
    return _IMPOSSIBLE if value == -math.inf else value


def _numbers(value: NDArray) -> Any:
    """What is not finite becomes the text that Python's float() and JavaScript's Number() read."""
    array = np.asarray(value)
    if np.isfinite(array).all():
        return array.tolist()
    mixed = array.astype(object)
    for text, test in (("NaN", np.isnan), ("Infinity", np.isposinf), ("-Infinity", np.isneginf)):
        mixed[test(array)] = text
    return mixed.tolist()
