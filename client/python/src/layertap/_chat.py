"""Renders a checkpoint's chat template with the settings and helpers that transformers gives it.

The template comes from the server, so it runs in Jinja's sandbox.
"""

from __future__ import annotations

import functools
import importlib
import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NoReturn

from ._contents import Place, find_contents
from ._description import Description
from ._runs import Chat, Messages

# Follows the text that is to stay open. Its space shows whether the template trims that text.
_END_MARK = "LAYERTAP_END_OF_OPEN_MESSAGE "


def render(
    description: Description,
    messages: Messages,
    *,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool | str = False,
    chat_template: str | None = None,
    tools: Iterable[Any] | None = None,
    documents: Iterable[Mapping[str, Any]] | None = None,
    tokenize: bool = False,
    **variables: Any,
) -> str:
    if tokenize:
        raise ValueError("tokenize=True is not for chat_text; give its text to tokenize()")
    if continue_final_message and add_generation_prompt:
        raise ValueError(
            "continue_final_message leaves the last turn open, and add_generation_prompt opens "
            "another; choose one"
        )
    if add_generation_prompt is None:
        add_generation_prompt = not continue_final_message
    source = _choose_template(description, chat_template, tools is not None)
    turns = _checked_messages(messages)
    lists = {
        "tools": None if tools is None else [_tool_schema(tool) for tool in tools],
        "documents": None if documents is None else _checked_documents(documents),
    }
    given = [*variables, *(name for name, items in lists.items() if items)]
    if continue_final_message:
        field = continue_final_message if isinstance(continue_final_message, str) else "content"
        turns[-1], open_text = _mark_end(turns[-1], field, source)
    values = {**description.special_tokens, **lists, **variables}
    values |= {"messages": turns, "add_generation_prompt": add_generation_prompt}
    text = _fill(description.model, source, values, given)
    return _cut_at_mark(text, open_text) if continue_final_message else text


def render_with_contents(description: Description, chat: Chat) -> tuple[str, list[Place]]:
    """The text, and where each message's content lies in it."""
    # Finding them takes several renderings, which must agree on the time.
    options: dict[str, Any] = {"strftime_now": datetime.now().strftime, **chat.options}

    def render_messages(messages: Messages) -> str:
        return render(description, messages, **options)

    text = render_messages(chat.messages)
    places = find_contents(chat.messages, text, render_messages)
    if chat.options.get("continue_final_message") and places[-1] == (0, 0):
        places[-1] = len(text), len(text)  # which tells the server that the message is open
    return text, places


def _choose_template(description: Description, wanted: str | None, has_tools: bool) -> str:
    templates = dict(description.other_chat_templates)
    if description.chat_template:
        templates["default"] = description.chat_template
    if wanted is None:
        wanted = "tool_use" if has_tools and "tool_use" in templates else "default"
    if wanted in templates:
        return templates[wanted]
    if "{{" in wanted or "{%" in wanted:
        return wanted
    if not templates:
        raise ValueError(f"{description.model} has no chat template; give it text")
    raise ValueError(
        f"{description.model} has no chat template named {wanted!r}; "
        f"chat_template takes Jinja source or one of {sorted(templates)}"
    )


def _checked_messages(messages: Messages) -> list[Mapping[str, Any]]:
    if isinstance(messages, str | Mapping):
        raise TypeError(f"a chat is a list of messages, not {messages!r:.60}")
    turns = list(messages)
    if not turns:
        raise ValueError("the chat has no messages")
    for index, turn in enumerate(turns):
        if not isinstance(turn, Mapping):
            raise TypeError(f"message {index} should be a dict with a 'role', not {turn!r:.60}")
        if not turn.get("role"):
            raise ValueError(
                f"message {index} has no 'role', only {list(turn)}; "
                "if these are a dataset's rows, pass the column that holds the prompts"
            )
    return turns


def _checked_documents(documents: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    listed = list(documents)
    if not all(isinstance(document, Mapping) for document in listed):
        raise TypeError("documents should be a list of dicts, such as with a 'title' and a 'text'")
    return listed


def _tool_schema(tool: Any) -> Any:
    if isinstance(tool, Mapping):
        return tool
    if not callable(tool):
        raise TypeError(f"tools should be a list of JSON schemas or functions, not of {tool!r:.60}")
    try:
        utilities = importlib.import_module("transformers.utils")
    except ImportError:
        raise ImportError("a function among tools needs transformers; or give its schema") from None
    return utilities.get_json_schema(tool)


def _mark_end(message: Mapping[str, Any], field: str, source: str) -> tuple[dict[str, Any], str]:
    """A copy of the message with the mark after its last text, and that text."""
    value = message.get(field)
    if field not in source:
        raise ValueError(f"continue_final_message: the chat template never reads {field!r}")
    if isinstance(value, str):
        return {**message, field: value + _END_MARK}, value
    blocks = list(value or ())
    for index in reversed(range(len(blocks))):
        if "text" in blocks[index]:
            text = blocks[index]["text"]
            blocks[index] = {**blocks[index], "text": text + _END_MARK}
            return {**message, field: blocks}, text
    raise ValueError(f"continue_final_message: the final message has no text in {field!r}")


def _cut_at_mark(text: str, open_text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.strip())
    if not mark or open_text.strip() not in text:
        raise ValueError("continue_final_message: the chat template drops part of that message")
    return before if after.startswith(" ") else before.rstrip()


def _fill(model: str, source: str, values: Mapping[str, Any], given: Iterable[str]) -> str:
    """Renders a template, which must read each variable in `given`."""
    try:
        import jinja2
    except ImportError:
        raise ImportError("chat messages need Jinja: pip install 'layertap[chat]'") from None
    try:
        template, read = _compile(source)
        for name in given:
            if name not in read and name not in template.globals:
                raise ValueError(
                    f"the chat template of {model} never reads {name!r}; "
                    f"it reads {', '.join(sorted(read)) or 'no variable'}"
                )
        return str(template.render(values))
    except jinja2.TemplateError as error:
        raise ValueError(f"the chat template of {model} failed: {error}") from None


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> tuple[Any, set[str]]:
    """A template, and the variables that it reads."""
    import jinja2.ext
    import jinja2.meta
    import jinja2.sandbox

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def parse_generation(_: Any, parser: Any) -> Any:
        """{% generation %} only marks the assistant's part for training."""
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)

    members = {"tags": {"generation"}, "parse": parse_generation}
    generation = type("Generation", (jinja2.ext.Extension,), members)
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, generation]
    )
    environment.globals.update(raise_exception=refuse, strftime_now=_format_now)
    environment.filters["tojson"] = _as_json
    read = jinja2.meta.find_undeclared_variables(environment.parse(source))
    return environment.from_string(source), read


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)


def _as_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this keeps the keys' order and leaves HTML's characters alone."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
