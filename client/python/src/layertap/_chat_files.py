"""Reads files of chats."""

from __future__ import annotations

import codecs
import gzip
import io
import itertools
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import IO, Any

from ._runs import Chat

_LAYOUTS = ("messages", "conversations")
# The speakers of the `conversations` layout, which is ShareGPT's.
_ROLES = {
    "system": "system",
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
    "observation": "tool",
    "tool": "tool",
}


def read_chats(path: str | os.PathLike[str], /, **options: Any) -> Iterator[Chat]:
    """Each chat of a file of JSON Lines, or of one JSON list, which may be gzipped.

    A record has `messages`, or `conversations` whose turns have `from` and `value`. Its `system`
    and `tools` are part of the chat. `options` are those of every Chat. JSON Lines are read as they
    are needed, and a fault is a ValueError that names its line.
    """
    with ExitStack() as files:
        try:
            for where, record in _records(_open_text(path, files)):
                try:
                    yield _as_chat(record, options)
                except ValueError as error:
                    raise ValueError(f"{where}: {error}") from None
        except UnicodeError:
            raise ValueError(f"cannot read {path}: it is not UTF-8; convert it") from None
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error, RecursionError) as error:
            raise ValueError(f"cannot read {path}: {error}") from None


def _open_text(path: str | os.PathLike[str], files: ExitStack) -> IO[str]:
    file: Any = files.enter_context(open(path, "rb"))  # noqa: SIM115
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = files.enter_context(gzip.GzipFile(fileobj=file))
    is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return files.enter_context(io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig"))


def _records(file: IO[str]) -> Iterator[tuple[str, Any]]:
    """Each with its place in the file, for a message."""
    lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    first = next(lines, None)
    if first is None:
        raise ValueError("it holds no chats")
    number, line = first
    if line.strip() == "{":
        yield "its record", _parse(line + file.read(), number)
    elif line.lstrip().startswith("["):
        records = _parse(line + file.read(), number)
        if not records:
            raise ValueError("it holds no chats")
        yield from ((f"record {index}", record) for index, record in enumerate(records, 1))
    else:
        for number, line in itertools.chain([first], lines):
            yield f"line {number}", _parse(line.rstrip(), number)


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"line {line} is not JSON: {error.msg}, at column {error.colno}") from None


def _as_chat(record: Any, options: Mapping[str, Any]) -> Chat:
    keys = [key for key in _LAYOUTS if isinstance(record, dict) and record.get(key) is not None]
    if len(keys) != 1:
        raise ValueError("a chat is an object that has either 'messages' or 'conversations'")
    turns = record[keys[0]]
    if not isinstance(turns, list) or not turns:
        raise ValueError(f"{keys[0]!r} must be a list of one message or more")
    messages = [_as_message(turn, index) for index, turn in enumerate(turns)]
    if system := record.get("system"):
        opening = {"role": "system", "content": system}
        if messages[0]["role"] != "system":
            messages.insert(0, opening)
        elif messages[0].get("content") != system:
            raise ValueError("it has both a 'system' and a system message, and they differ")
    tools = record.get("tools")
    tools = json.loads(tools) if tools and isinstance(tools, str) else tools
    if tools and "tools" in options:
        raise ValueError("it has 'tools' of its own, and so has the call; leave one out")
    return Chat(messages, **options, **({"tools": tools} if tools else {}))


def _as_message(turn: Any, index: int) -> dict[str, Any]:
    if isinstance(turn, dict) and turn.get("role"):
        # A template would write "None".
        if turn.get("content") is None and turn["role"] != "assistant":
            raise ValueError(f"message {index} has no 'content'")
        return turn
    if not isinstance(turn, dict) or "from" not in turn or turn.get("value") is None:
        raise ValueError(f"message {index} has neither a 'role', nor 'from' and 'value'")
    if str(turn["from"]) not in _ROLES:
        raise ValueError(
            f"message {index} is from {turn['from']!r:.40}, and not one of {', '.join(_ROLES)}; "
            "write it with a 'role' and 'content'"
        )
    return {"role": _ROLES[turn["from"]], "content": turn["value"]}
