"""A served model. Everything here is a form of `trace`."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Literal, overload

from . import _chat, _jobs, _loss, _patching, _studies, _wire
from ._answer import Answer
from ._connection import Connection, Settings, check_fingerprint
from ._description import Description, Node, read_description
from ._errors import LayertapError, drop_own_frames, without_own_frames
from ._expressions import Expression, names_in
from ._generation import generating
from ._jobs import Progress
from ._options import Options
from ._pictures import Grid, Lens, Patterns
from ._reductions import Totals
from ._request import Request, Shared, as_text_or_operand, message_fields, write_ids
from ._results import Parts, Result, Trace
from ._runs import (
    Capture,
    Captures,
    Chat,
    Edits,
    Generation,
    Messages,
    Prompt,
    Prompts,
    Reduce,
    Run,
    TravelType,
    as_capture,
    as_chat,
    as_run,
    as_runs,
    count_of,
    is_one,
)
from ._stream import Stream
from ._tasks import run_task
from ._tensors import Array, Layout
from ._tokens import Tokens

_CAPTURED = "captured"


class Model:
    """Made by `connect` or `serve`. Any thread may use it.

    A prompt is text, token ids, Tokens, a list of chat messages, a Chat or a Run. Any keyword that
    a method does not list is passed on to `trace`, where it is an option or else names an operand.
    """

    description: Description

    def __init__(self, settings: Settings, resources: ExitStack, wanted: str | None) -> None:
        self._connection = Connection(settings)
        resources.callback(self._connection.close)
        answer = self._connection.ask("Describe", _wire.DescribeRequest(), _wire.DescribeResponse)
        self.description = read_description(answer)
        if wanted:
            shared = replace(self._shared([], Options.of({})), model=wanted)
            self._dry_run(Request(shared, [Run([0])]))
        self._finalizer = weakref.finalize(self, resources.pop_all().close)

    def __getstate__(self) -> tuple[Settings, Description]:
        """A copy reaches the same servers, insists on the same model, and owns no server."""
        return self._connection.settings, self.description

    def __setstate__(self, state: tuple[Settings, Description]) -> None:
        settings, self.description = state
        self._connection = Connection(settings)
        self._finalizer = weakref.finalize(self, self._connection.close)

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
        return ",".join(self._connection.settings.addresses)

    def find(self, word: str = "") -> list[Node]:
        """The values and weights that have `word` in any of their names."""
        nodes = self.description.nodes
        return [node for node in nodes if any(word in name for name in (node.path, *node.aliases))]

    @without_own_frames
    def tokenize(
        self,
        prompt: str | Messages | Chat | Iterable[int],
        *,
        special_tokens: bool = True,
        continuation: bool = False,
    ) -> Tokens:
        """The tokens that a prompt runs as.

        A `continuation` follows other text, so it gets no special tokens and no space of its own.
        """
        answer = self._tokenize(prompt, special_tokens, continuation)
        offsets = list(zip(answer.offsets[::2], answer.offsets[1::2], strict=True))
        return Tokens(
            answer.ids, answer.pieces, offsets if len(offsets) == len(answer.ids) else None
        )

    @without_own_frames
    def decode(self, ids: Tokens | Iterable[int]) -> str:
        return str(self._tokenize(ids, False).text)

    def chat_text(
        self,
        messages: Messages | Chat,
        *,
        add_generation_prompt: bool | None = None,
        **options: Any,
    ) -> str:
        """The text that transformers' `apply_chat_template` gives, with the same options.

        Those are `add_generation_prompt`, `continue_final_message`, `tools`, `documents`,
        `chat_template` and the template's own variables. Unless it continues the final message,
        the text ends by opening the assistant's turn.
        """
        if add_generation_prompt is not None:
            options["add_generation_prompt"] = add_generation_prompt
        if isinstance(messages, Chat):
            options, messages = messages.options | options, messages.messages
        return _chat.render(self.description, messages, **options)

    def chat_run(self, chat: Messages | Chat) -> dict[str, Any]:
        """A chat's text and the places of its messages, as a run of `layertap trace --request`."""
        rendered = chat if isinstance(chat, Chat) else Chat(chat)
        text, places = _chat.render_with_contents(self.description, rendered)
        messages = message_fields(rendered, places)
        return {"text": text, "no_special_tokens": True, "messages": messages}

    @without_own_frames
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
        unless some read others by name: then all stay together.
        """
        named.update(captures=captures, edits=edits, sources=sources, operands=operands)
        options = Options.of(named | {"batch": batch, "progress": progress})
        return self._trace(list(as_runs(runs)), options)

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
        named.update(captures=captures, edits=edits, sources=sources, operands=operands)
        options = Options.of(named | {"batch": batch, "progress": progress})
        # A list's runs can be looked through for what they name. An iterator's cannot.
        known = list(as_runs(runs)) if isinstance(runs, Run | list) else []
        dealt, options = options.settled(known).dealt(as_runs(runs), count_of(runs))
        shared = self._shared(known, options)
        try:
            with closing(self._answers(shared, dealt, count_of(runs), options)) as answers:
                for answer in answers:
                    if answer.reduced():
                        raise ValueError("each() gives runs one by one; to reduce, use trace()")
                    yield from answer.results()
        except LayertapError as error:
            drop_own_frames(error)
            raise

    @without_own_frames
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
        named.update(captures=captures, edits=edits, sources=sources, operands=operands)
        runs, options = Options.of(named, is_one_request=True).for_runs([as_run(run)])
        return self._dry_run(Request(self._shared(runs, options), runs))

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
    @without_own_frames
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
        if not isinstance(path, str):
            raise TypeError(
                f"path is text, and not a {type(path).__name__}; trace() takes Captures"
            )
        capture = as_capture(path) if expr is None else Capture(path, expr)
        if k and reduce != "top" and "k" in names_in(capture.path, capture.expr):
            options["k"], k = k, 0
        capture = replace(capture, name=_CAPTURED, reduce=reduce, k=k, dtype=dtype)
        runs = list(as_runs(prompts))
        trace = self._trace(runs, Options.of(options).capturing("capture", runs, [capture]))
        found: Mapping[str, Any] = trace.reduced if reduce else trace[0].values
        names = [name for name in found if name.partition(".")[0] == _CAPTURED]
        if not reduce and not is_one(prompts):
            found = {name: trace.stack(name) for name in names}
        return Parts({name: found[name] for name in names})[_CAPTURED]

    @without_own_frames
    def loss(self, prompts: Prompts, metric: Expression, **options: Any) -> Any:
        """A scalar metric's mean over the prompts, as a PyTorch tensor that has a `backward`.

        That reaches the operands that require a gradient, both the call's and a Run's own.
        """
        return _loss.loss(self, prompts, metric, Options.of(options))

    @overload
    def generate(
        self, prompts: Prompts, max_new_tokens: int | None = None, *, n: int, **options: Any
    ) -> Trace: ...
    @overload
    def generate(
        self, prompts: Prompt, max_new_tokens: int | None = None, **options: Any
    ) -> Result: ...
    @overload
    def generate(
        self, prompts: Iterable[Prompt], max_new_tokens: int | None = None, **options: Any
    ) -> Trace: ...
    @without_own_frames
    def generate(self, prompts: Prompts, max_new_tokens: int | None = None, **options: Any) -> Any:
        """Continues a prompt, or each of a list: by 20 tokens and greedily, unless told otherwise.

        It takes Generation's fields and `trace`'s options. With `n` it gives a Trace of that many
        samples of each prompt in turn. Result 0 samples from `seed`, and each other from a hash of
        that and its number.
        """
        most = self.description.limits.get("max_runs")
        runs, settled = generating(prompts, max_new_tokens, Options.of(options), most)
        trace = self._trace(runs, settled)
        return trace[0] if is_one(prompts) and not settled.samples else trace

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        *,
        captures: Captures = (),
        edits: Edits = (),
        sources: Mapping[str, Prompt] | None = None,
        operands: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Stream:
        """Like `generate` for one prompt, giving each token as it comes, with its captured rows."""
        if not is_one(prompt):
            raise TypeError("stream() takes one prompt; generate() takes several")
        options.update(captures=captures, edits=edits, sources=sources, operands=operands)
        runs, settled = generating(
            prompt, max_new_tokens, Options.of(options, is_one_request=True), None
        )
        return Stream(self, self._connection, Request(self._shared(runs, settled), runs))

    @without_own_frames
    def score(
        self, prompts: Prompts, continuations: str | Tokens | Iterable[Any], **options: Any
    ) -> Any:
        """Each continuation's log-probability after its prompt: a float, or an array for a list.

        One prompt goes with each of several continuations, and the reverse.
        """
        given: Any = continuations
        endings = [given] if is_one(given) else list(given)
        if isinstance(given, Mapping) or any(isinstance(each, Mapping) for each in endings):
            raise TypeError("a continuation is text or token ids, and not a tokenizer's output")
        starts = list(as_runs(prompts))
        if any(run.generation for run in starts):
            raise ValueError("score() forces each continuation, so a Run cannot have a generation")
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
        trace = self._trace(runs, Options.of(options).capturing("score", runs, []))
        totals = [math.fsum(result.logprobs) for result in trace]
        if is_one(prompts) and is_one(given):
            return totals[0]
        return Array._of(
            totals, tokens=[result.tokens for result in trace], fingerprint=trace.fingerprint
        )

    @without_own_frames
    def lens(self, prompt: Prompt, *, target: str | int | None = None, **options: Any) -> Lens:
        """The probability of each block's likeliest next token, or `target`: [layer, position]."""
        return _studies.lens(self, prompt, target, Options.of(options))

    @without_own_frames
    def attention(
        self,
        prompt: Prompt,
        layers: int | Iterable[int] | None = None,
        heads: int | Iterable[int] | None = None,
        **options: Any,
    ) -> Patterns:
        """Attention's probabilities: [layer, head, query, key]."""
        return _studies.attention(self, prompt, layers, heads, Options.of(options))

    @without_own_frames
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
        return _patching.patch(
            self, clean, corrupt, path, metric, expr, over or {}, raw, Options.of(options)
        )

    def _tokenize(
        self, prompt: Any, special_tokens: bool, continuation: bool = False
    ) -> _wire.Message:
        request = _wire.TokenizeRequest(no_special_tokens=not special_tokens)
        if continuation:
            request.place = request.PLACE_CONTINUATION
        if isinstance(prompt, str):
            request.text = prompt
        elif chat := as_chat(prompt):
            request.text, request.no_special_tokens = self.chat_text(chat), True
        else:
            write_ids(request.tokens, prompt)
        request.with_offsets = request.HasField("text")
        request.model, request.fingerprint = self._pinned_name, self.description.fingerprint
        answer = self._connection.ask("Tokenize", request, _wire.TokenizeResponse)
        check_fingerprint(answer, request)
        return answer

    @property
    def _pinned_name(self) -> str:
        about = self.description
        return (
            f"{about.model.partition('@')[0]}@{about.revision}" if about.revision else about.model
        )

    def _shared(self, runs: Sequence[Run], options: Options) -> Shared:
        operands = {name: as_text_or_operand(name, each) for name, each in options.operands.items()}
        # Every request names what was first seen, so no replica or restart brings in another model.
        return Shared(
            self._pinned_name,
            self.description.fingerprint,
            self.description,
            options.edits,
            options.captures,
            operands,
            options.sources,
            _read_each_other(runs, options),
        )

    def _trace(self, runs: Sequence[Run], options: Options) -> Trace:
        if not runs:
            raise ValueError("there is no prompt to run")
        runs, options = options.for_runs(runs)
        shared = self._shared(runs, options)
        trace, totals = Trace(shared.fingerprint), Totals()
        with closing(self._answers(shared, runs, len(runs), options)) as answers:
            for answer in answers:
                trace += answer.results()
                trace.usage += answer.usage
                totals.add(answer.reduced(), answer.request.first)
        trace.reduced = totals.results()
        return trace

    def _answers(
        self, shared: Shared, runs: Iterable[Run], total: int | None, options: Options
    ) -> Generator[Answer, None, None]:
        batch = options.batch
        if shared.keeps_runs_together and total:
            if batch is not None and batch < total:
                raise ValueError(
                    f"batch={batch} would part runs that read each other by name; leave it out, or "
                    "give what they read as sources"
                )
            batch = total
        elif batch is None:
            share = math.ceil(total / self._connection.servers) if total else _jobs.USUAL_BATCH
            samples = options.samples or 1
            batch = math.ceil(min(share, _jobs.USUAL_BATCH) / samples) * samples
        with (
            closing(_jobs.ProgressLine(options.progress, total)) as line,
            closing(_jobs.answers(self._connection, shared, runs, batch)) as answers,
        ):
            for answer in answers:
                line.advance(len(answer.request.runs))
                yield answer

    def _dry_run(self, request: Request) -> dict[str, Layout]:
        request.message.dry_run = True
        return run_task(_jobs.send, self._connection, request).layouts()


def _read_each_other(runs: Sequence[Run], options: Options) -> bool:
    """Whether any is read by its name. A server that sees only some cannot check their names."""
    names = Counter(run.name for run in runs if run.name)
    for name, count in names.items():
        if count > 1:
            raise ValueError(f"{count} runs have the name {name!r}")
    return bool(names) and not options.names_read(runs).isdisjoint(names)
