"""A served model. Everything here is a form of `trace`."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Literal, overload

import grpc

from . import _autograd, _chat, _jobs, _studies, _wire
from ._answer import Answer
from ._connection import Connection, Replica, Scope, translate
from ._description import Description, Node, read_description
from ._jobs import Progress
from ._pictures import Grid, Lens, Patterns
from ._reductions import Totals
from ._request import Request, Shared, write_ids
from ._results import Parts, Result, Token, Trace
from ._runs import (
    Capture,
    Captures,
    Edits,
    Expression,
    Generation,
    Messages,
    Prompt,
    Prompts,
    Reduce,
    Run,
    TravelType,
    as_capture,
    as_captures,
    as_edits,
    as_run,
    as_runs,
    is_one,
    words_in,
)
from ._tensors import Array, Layout, as_operand
from ._tokens import Tokens

_CAPTURED = "captured"


class Model:
    """Made by `connect` or `serve`. Any thread may use it.

    A prompt is text, token ids, Tokens, a list of chat messages, or a Run. Any keyword that a
    method does not list is passed on to `trace`, where it is an option or else names an operand.
    """

    description: Description

    def __init__(self, connection: Connection, resources: ExitStack, wanted: str | None) -> None:
        self._connection = connection
        answer = connection.ask("Describe", _wire.DescribeRequest(), _wire.DescribeResponse)
        self.description = described = read_description(answer)
        # Every request names the model, so that a replica or a restart cannot bring in another.
        self._pinned = described.model
        if described.revision:
            self._pinned = f"{described.model.partition('@')[0]}@{described.revision}"
        if wanted:
            shared = replace(self._shared([], (), (), None, None, {}), model=wanted)
            self._dry_run(Request(shared, [Run([0])]))
        self._finalizer = weakref.finalize(self, resources.pop_all().close)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        about = self.description
        return (
            f"<Model {about.model}: {about.layers} layers, {about.heads} heads, "
            f"hidden size {about.hidden_size}, on {about.device}>"
        )

    @property
    def address(self) -> str:
        """What `connect` and the command's --server take to reach the same servers."""
        return ",".join(replica.address for replica in self._connection.replicas)

    def find(self, word: str = "") -> list[Node]:
        """The values and weights that have `word` in any of their names."""
        nodes = self.description.nodes
        return [node for node in nodes if any(word in name for name in (node.path, *node.aliases))]

    def tokenize(
        self,
        prompt: str | Messages | Iterable[int],
        *,
        special_tokens: bool = True,
        continuation: bool = False,
    ) -> Tokens:
        """The tokens that a prompt runs as.

        A `continuation` follows other text, so it gets no special tokens and no space of its own.
        """
        answer = self._tokenize(prompt, special_tokens, continuation)
        return Tokens(answer.ids, answer.pieces)

    def decode(self, ids: Tokens | Iterable[int]) -> str:
        return str(self._tokenize(ids, False).text)

    def chat_text(self, messages: Messages, **options: Any) -> str:
        """The text that transformers' `apply_chat_template` gives, with the same options.

        Those are `add_generation_prompt`, `continue_final_message`, `tools`, `documents`,
        `chat_template` and the template's own variables. Unless it continues the final message,
        the text ends by opening the assistant's turn.
        """
        return _chat.render(self.description, messages, **options)

    def trace(
        self,
        runs: Prompts,
        captures: Captures = (),
        *,
        edits: Edits = (),
        sources: Mapping[str, Prompt] | None = None,
        operands: Mapping[str, Any] | None = None,
        batch: int | None = None,
        progress: Progress = None,
        **named: Any,
    ) -> Trace:
        """Runs prompts, each with these edits and captures ahead of its own.

        `sources` names prompts for the expressions to read. The runs go `batch` to a request,
        unless any has a name: those may read each other, so all stay together.
        """
        listed = list(as_runs(runs))
        if not listed:
            raise ValueError("there is no prompt to run")
        shared = self._shared(listed, captures, edits, sources, operands, named)
        if any(run.name for run in listed):
            batch = len(listed)
        trace, totals = Trace(), Totals()
        with closing(self._answers(shared, listed, len(listed), batch, progress)) as answers:
            for answer in answers:
                trace += answer.results()
                trace.usage += answer.usage
                totals.add(answer.reduced(), answer.request.first)
        trace.reduced = totals.results()
        return trace

    def each(
        self,
        runs: Prompts,
        captures: Captures = (),
        *,
        edits: Edits = (),
        sources: Mapping[str, Prompt] | None = None,
        operands: Mapping[str, Any] | None = None,
        batch: int | None = None,
        progress: Progress = None,
        **named: Any,
    ) -> Generator[Result, None, None]:
        """Like `trace`, for a dataset of any size: it holds only a few batches at a time."""
        shared = self._shared([], captures, edits, sources, operands, named)
        total = len(runs) if isinstance(runs, Sized) and not is_one(runs) else None
        with closing(self._answers(shared, as_runs(runs), total, batch, progress)) as answers:
            for answer in answers:
                if answer.reduced():
                    raise ValueError("each() gives runs one by one; to reduce them, use trace()")
                yield from answer.results()

    def dry_run(
        self,
        run: Prompt,
        captures: Captures = (),
        *,
        edits: Edits = (),
        sources: Mapping[str, Prompt] | None = None,
        operands: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> dict[str, Layout]:
        """Has the server check a run, and gives the largest shape that each result could have."""
        runs = [as_run(run)]
        shared = self._shared(runs, captures, edits, sources, operands, named)
        return self._dry_run(Request(shared, runs))

    @overload
    def capture(
        self,
        prompts: Prompts,
        path: str,
        *,
        reduce: Literal["sum", "mean", "mean_over_runs"],
        **options: Any,
    ) -> Array: ...
    @overload
    def capture(
        self,
        prompts: Prompts,
        path: str = "",
        expr: Expression | None = None,
        *,
        reduce: Reduce | None = None,
        k: int = 0,
        dtype: TravelType = "float32",
        **options: Any,
    ) -> Any: ...
    def capture(
        self,
        prompts: Prompts,
        path: str = "",
        expr: Expression | None = None,
        *,
        reduce: Reduce | None = None,
        k: int = 0,
        dtype: TravelType = "float32",
        **options: Any,
    ) -> Any:
        """One value, or what `expr` makes of it, as an Array.

        Its axes are the prompts if there is a list of them, the blocks if the path has a wildcard,
        and then the value's own. Prompts whose results differ in shape give a list of Arrays, and
        an expression with several results gives Parts. `reduce` combines the rows of all prompts.
        """
        capture = as_capture(path) if expr is None else Capture(path, expr)
        capture = replace(capture, name=_CAPTURED, reduce=reduce, k=k, dtype=dtype)
        trace = self.trace(prompts, capture, **options)
        found: Mapping[str, Any] = trace.reduced if reduce else trace[0].values
        names = [name for name in found if name.partition(".")[0] == _CAPTURED]
        if not reduce and not is_one(prompts):
            found = {name: trace.stack(name) for name in names}
        return Parts({name: found[name] for name in names})[_CAPTURED]

    def loss(self, prompts: Prompts, metric: Expression, **options: Any) -> Any:
        """A scalar metric's mean over the prompts, as a PyTorch tensor that has a `backward`.

        That reaches the call's operands that require a gradient, and not those of a Run.
        """
        given = {**(options.get("operands") or {}), **options}
        trained = {name: v for name, v in given.items() if getattr(v, "requires_grad", False)}
        names = [f"{_CAPTURED}_{name}" for name in trained]
        captures = [Capture(expr=metric, name=_CAPTURED)] + [
            Capture(expr=f"grad({_CAPTURED}, {operand})", name=name, reduce="sum")
            for operand, name in zip(trained, names, strict=True)
        ]
        trace = self.trace(prompts, captures, **options)
        if any(result[_CAPTURED].size != 1 for result in trace):
            raise ValueError("a loss's metric must be a scalar; index it or sum it")
        mean = sum(result[_CAPTURED].item() for result in trace) / len(trace)
        gradients = [trace.reduced[name] / len(trace) for name in names]
        return _autograd.attach(mean, list(trained.values()), gradients)

    @overload
    def generate(self, prompts: Prompt, max_new_tokens: int = 20, **options: Any) -> Result: ...
    @overload
    def generate(
        self, prompts: Iterable[Prompt], max_new_tokens: int = 20, **options: Any
    ) -> Trace: ...
    def generate(self, prompts: Prompts, max_new_tokens: int = 20, **options: Any) -> Any:
        """Continues a prompt, or each of a list, greedily unless there is a `temperature`.

        It takes Generation's fields and `trace`'s options. Prompt `i` samples from `seed + i`.
        """
        trace = self.trace(_generating(prompts, max_new_tokens, options), **options)
        return trace[0] if is_one(prompts) else trace

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 20,
        *,
        captures: Captures = (),
        edits: Edits = (),
        sources: Mapping[str, Prompt] | None = None,
        operands: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Stream:
        """Like `generate` for one prompt, giving each token as it comes."""
        if not is_one(prompt):
            raise TypeError("stream() takes one prompt; generate() takes several")
        runs = _generating(prompt, max_new_tokens, options)
        shared = self._shared(runs, captures, edits, sources, operands, options)
        return Stream(self._connection, Request(shared, runs))

    def score(
        self, prompts: Prompts, continuations: str | Tokens | Iterable[Any], **options: Any
    ) -> Any:
        """Each continuation's log-probability after its prompt: a float, or an array for a list.

        One prompt goes with each of several continuations, and the reverse.
        """
        given: Any = continuations
        endings = [given] if is_one(given) else list(given)
        starts = list(as_runs(prompts))
        starts *= len(endings) if is_one(prompts) else 1
        endings *= len(starts) if is_one(given) else 1
        if len(starts) != len(endings):
            raise ValueError(f"there are {len(starts)} prompts and {len(endings)} continuations")
        texts = {ending for ending in endings if isinstance(ending, str)}
        tokenized = {text: self.tokenize(text, continuation=True) for text in texts}
        forced = [tokenized[ending] if isinstance(ending, str) else ending for ending in endings]
        runs = [
            replace(run, generation=Generation(len(tokens), forced=tokens, ignore_eos=True))
            for run, tokens in zip(starts, forced, strict=True)
        ]
        trace = self.trace(runs, **options)
        totals = [math.fsum(result.logprobs) for result in trace]
        if is_one(prompts) and is_one(given):
            return totals[0]
        return Array._of(totals, tokens=[result.tokens for result in trace])

    def lens(self, prompt: Prompt, *, target: str | int | None = None, **options: Any) -> Lens:
        """The probability of each block's likeliest next token, or `target`: [layer, position]."""
        return _studies.lens(self, prompt, target, options)

    def attention(
        self,
        prompt: Prompt,
        layers: int | Iterable[int] | None = None,
        heads: int | Iterable[int] | None = None,
        **options: Any,
    ) -> Patterns:
        """Attention's probabilities: [layer, head, query, key]."""
        return _studies.attention(self, prompt, layers, heads, options)

    def patch(
        self,
        clean: Prompts,
        corrupt: Prompts,
        path: str,
        *,
        metric: str | Sequence[str],
        expr: Expression = "clean",
        over: Mapping[str, Iterable[int]] | None = None,
        raw: bool = False,
        **options: Any,
    ) -> Grid:
        """Runs `corrupt` once for each way to fill in `path`, with that value taken from `clean`.

        {layer}, {head}, {kv_head} and {position} each make an axis, in the order written. `over`
        narrows them, or defines others. A cell is the share of the metric that the patch restores,
        or with `raw` the metric itself. Lists of prompts, and of metrics, are averaged.
        """
        return _studies.patch(self, clean, corrupt, path, metric, expr, over or {}, raw, options)

    def _tokenize(
        self, prompt: Any, special_tokens: bool, continuation: bool = False
    ) -> _wire.Message:
        request = _wire.TokenizeRequest(no_special_tokens=not special_tokens)
        if continuation:
            request.place = request.PLACE_CONTINUATION
        if isinstance(prompt, str):
            request.text = prompt
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            request.text, request.no_special_tokens = self.chat_text(prompt), True
        else:
            write_ids(request.tokens, prompt)
        return self._connection.ask("Tokenize", request, _wire.TokenizeResponse)

    def _shared(
        self,
        runs: Sequence[Run],
        captures: Captures,
        edits: Edits,
        sources: Mapping[str, Prompt] | None,
        operands: Mapping[str, Any] | None,
        named: Mapping[str, Any],
    ) -> Shared:
        edits, captures, sources = as_edits(edits), as_captures(captures), dict(sources or {})
        # A misspelt option would otherwise pass for an operand.
        unused = set(named) - words_in(edits, captures)
        for run in itertools.chain(runs, map(as_run, sources.values())):
            if unused:
                unused -= words_in(run.edits, run.captures)
        if unused:
            raise TypeError(f"{min(unused)!r} is no option here, and no expression names it")
        tensors = dict(**(operands or {}), **named)
        ready = {name: as_operand(name, tensor) for name, tensor in tensors.items()}
        return Shared(self._pinned, self.chat_text, edits, captures, ready, sources)

    def _answers(
        self,
        shared: Shared,
        runs: Iterable[Run],
        total: int | None,
        batch: int | None,
        progress: Progress,
    ) -> Generator[Answer, None, None]:
        if batch is None:
            share = math.ceil(total / self._connection.servers) if total else _jobs.USUAL_BATCH
            batch = min(share, _jobs.USUAL_BATCH)
        with (
            closing(_jobs.ProgressLine(progress, total)) as line,
            closing(_jobs.answers(self._connection, shared, runs, batch)) as answers,
        ):
            for answer in answers:
                line.advance(len(answer.request.runs))
                yield answer

    def _dry_run(self, request: Request) -> dict[str, Layout]:
        request.message.dry_run = True
        return _jobs.send(self._connection, request, Scope()).layouts()


def _generating(prompts: Prompts, max_new_tokens: int, options: dict[str, Any]) -> list[Run]:
    """Takes Generation's fields out of `options`. A run's own generation stays."""
    given = [name for name in Generation.__dataclass_fields__ if name in options]
    generation = Generation(max_new_tokens, **{name: options.pop(name) for name in given})
    runs = []
    for number, run in enumerate(as_runs(prompts)):
        seed = None if generation.seed is None else generation.seed + number
        runs.append(replace(run, generation=run.generation or replace(generation, seed=seed)))
    return runs


class Stream(Iterator[Token]):
    """The tokens of one run as they come. Closing or dropping it cancels the run."""

    def __init__(self, connection: Connection, request: Request) -> None:
        self._answer = Answer(request)
        self._tokens = _tokens_of(connection, self._answer)
        self._result: Result | None = None

    def __next__(self) -> Token:
        return next(self._tokens)

    def result(self) -> Result:
        """Waits for the rest, and gives the whole run with its captures."""
        if self._result is None:
            for _ in self:
                pass
            self._answer.check()
            self._result = self._answer.results()[0]
        return self._result

    def close(self) -> None:
        self._tokens.close()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _tokens_of(connection: Connection, answer: Answer) -> Generator[Token, None, None]:
    """Another replica is tried only until the first event: tokens given out cannot be recalled."""

    def begin(replica: Replica) -> tuple[Replica, Iterator[_wire.Message]]:
        events = connection.events(replica, answer.request, scope)
        return replica, itertools.chain(list(itertools.islice(events, 1)), events)

    with _jobs.workers(1) as (pool, scope):
        replica, events = _jobs.outcome(pool.submit(connection.retry, begin, scope))
        try:
            yield from filter(None, map(answer.add, events))
        except grpc.RpcError as error:
            raise translate(error, replica) from None
    answer.check()
