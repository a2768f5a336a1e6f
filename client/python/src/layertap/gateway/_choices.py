"""Turns a Trace's events into pieces of choices."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field

import numpy as np
from starlette.concurrency import run_in_threadpool

from .. import _wire
from .._answer import Answer
from .._results import Token
from .._tensors import Array
from ._call import events_of
from ._caller import Caller
from ._plan import FOLLOWING, OWN_PREFIX, TOP, Plan
from ._refusals import Refusal
from ._stops import StopCutter

_TOP_VALUES, _TOP_IDS = f"{TOP}.values", f"{TOP}.indices"
_ITEM_BYTES = 4


@dataclass(frozen=True)
class Scored:
    id: int
    #: None for a prompt's first token, which nothing predicts.
    logprob: float | None
    #: The likeliest tokens in its place, the best first.
    top: Mapping[int, float]


@dataclass
class Delta:
    """The next part of a choice. The last has a `reason`, and the captures."""

    index: int
    text: str = ""
    tokens: list[Scored] = field(default_factory=list)
    reason: str | None = None
    values: Mapping[str, Array] = field(default_factory=dict)


class _Choice:
    """One run's progress."""

    def __init__(self, index: int, plan: Plan) -> None:
        self.index = index
        self.prompt: list[int] = []
        self.generated = 0
        self.reason: str | None = None
        #: The tokens that no Delta has had yet.
        self.waiting: deque[Token] = deque()
        #: The unread data of the gateway's own captures.
        self.unread: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._echo = plan.echoes[index // plan.samples] if plan.echoes else None
        self._top_count = plan.top_count
        self._cutter, self._stop_tokens = StopCutter(plan.stop), plan.stop_tokens

    def leaves_out(self, last: Token) -> bool:
        """Whether the run ended with an EOS or a stop token, whose own text is not given."""
        return bool(last.text) and (self.reason == "eos" or last.id in self._stop_tokens)

    def advance(self, pieces: Mapping[int, str]) -> Delta | None:
        """What can be said by now. The newest token waits, since it may turn out to be an EOS."""
        has_ended = self.reason is not None
        delta, has_news = Delta(self.index), False
        if self._echo is not None:
            if not (self.waiting or has_ended) or not self._has_prompt_scores():
                return None
            delta.text, self._echo, has_news = self._echo, None, True
            if self._top_count is not None:
                delta.tokens = self._prompt_scores()
        while len(self.waiting) > (not has_ended) and self._has_top_rows(1):
            token, has_news = self.waiting.popleft(), True
            is_last, text = not self.waiting, token.text
            if is_last and self.leaves_out(token):
                # Bytes that were waiting for the rest of a character come with its text.
                text = text.removesuffix(pieces[token.id])
            delta.text += self._cutter.take(text, is_last=is_last)
            if self._top_count is not None:
                delta.tokens.append(self._scored(token.id, token.logprob))
        return delta if has_news else None

    @property
    def is_told(self) -> bool:
        return self._echo is None and not self.waiting

    def _has_top_rows(self, rows: int) -> bool:
        wanted = rows * (self._top_count or 0) * _ITEM_BYTES
        return min(len(self.unread[_TOP_VALUES]), len(self.unread[_TOP_IDS])) >= wanted

    def _has_prompt_scores(self) -> bool:
        rows = len(self.prompt) - 1
        return self._top_count is None or (
            self._has_top_rows(rows) and len(self.unread[FOLLOWING]) >= rows * _ITEM_BYTES
        )

    def _prompt_scores(self) -> list[Scored]:
        first, *rest = self.prompt
        logprobs = np.frombuffer(self._read(FOLLOWING, len(rest)), "<f4").tolist()
        return [Scored(first, None, {}), *map(self._scored, rest, logprobs)]

    def _scored(self, id_: int, logprob: float) -> Scored:
        count = self._top_count or 0
        ids = np.frombuffer(self._read(_TOP_IDS, count), "<i4").tolist()
        values = np.frombuffer(self._read(_TOP_VALUES, count), "<f4").tolist()
        top = dict(zip(ids, values, strict=True))
        # Harnesses compare the two for equality, and the sampler's may differ in its last bit.
        return Scored(id_, top.get(id_, logprob), top)

    def _read(self, name: str, items: int) -> bytearray:
        data = self.unread[name][: items * _ITEM_BYTES]
        del self.unread[name][: items * _ITEM_BYTES]
        return data


class Choices:
    """All those of one request."""

    def __init__(self, plan: Plan, caller: Caller, max_result_bytes: int) -> None:
        self._plan, self._caller = plan, caller
        self._max_result_bytes, self._result_bytes = max_result_bytes, 0
        self._choices = [_Choice(index, plan) for index in range(len(plan.request.runs))]
        self._answer = Answer(plan.request)

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """Runs the request. The caller's `pieces` has every token that a Delta names."""
        async with aclosing(events_of(self._caller.connection, self._plan.request)) as events:
            async for event in events:
                choice = self._choices[event.run]
                self._note(choice, event)
                if choice.waiting and choice.leaves_out(choice.waiting[-1]):
                    await self._look_up([choice.waiting[-1].id])
                if delta := choice.advance(self._caller.pieces):
                    await self._look_up(i for each in delta.tokens for i in (each.id, *each.top))
                    yield delta
        self._answer.check()
        if not all(choice.is_told for choice in self._choices):
            raise Refusal("the server's answer lacks some log-probabilities", status=502)
        try:
            results = self._answer.results()
        except ValueError as error:  # a wildcard's blocks differ in shape
            raise Refusal(str(error), "layertap") from None
        for index, result in enumerate(results):
            reason = "stop" if result.reason in ("eos", "stop", "condition") else "length"
            yield Delta(index, reason=reason, values=result.values)

    def usage(self) -> dict[str, int]:
        prompt = sum(len(choice.prompt) for choice in self._choices[:: self._plan.samples])
        made = sum(choice.generated for choice in self._choices)
        return {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}

    def _note(self, choice: _Choice, event: _wire.Message) -> None:
        kind = event.WhichOneof("kind")
        if kind == "value":
            data = event.value.tensor.data
            self._count(len(data))
            if event.value.name.startswith(OWN_PREFIX):
                choice.unread[event.value.name] += data
                return
        if token := self._answer.add(event):
            choice.waiting.append(token)
            choice.generated += 1
        elif kind == "prompt":
            choice.prompt += event.prompt.ids
        elif kind == "finish":
            choice.reason = _wire.REASON_NAMES.get(event.finish.reason, "unspecified")

    def _count(self, size: int) -> None:
        self._result_bytes += size
        if self._result_bytes > self._max_result_bytes:
            raise Refusal(
                "the captures and log-probabilities are larger than --max-result-bytes, which is "
                f"{self._max_result_bytes}; ask for less, or use the Python client",
                code="limit_exceeded",
            )

    async def _look_up(self, ids: Iterable[int]) -> None:
        if missing := [id_ for id_ in ids if id_ not in self._caller.pieces]:
            await run_in_threadpool(self._caller.look_up, missing)


async def whole_choices(deltas: AsyncGenerator[Delta, None]) -> list[Delta]:
    """Each choice as a single Delta."""
    parts: defaultdict[int, list[Delta]] = defaultdict(list)
    async with aclosing(deltas):
        async for delta in deltas:
            parts[delta.index].append(delta)
    return [
        Delta(
            index,
            "".join(delta.text for delta in own),
            [token for delta in own for token in delta.tokens],
            own[-1].reason,
            own[-1].values,
        )
        for index, own in sorted(parts.items())
    ]
