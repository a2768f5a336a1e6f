"""Finds where each message's content lies in the text that a chat template wrote.

Searching for the content would go wrong where it repeats, or looks like the template's own words.
So the chat is rendered again with marks in the content. A mark counts only if taking it out gives
the true text back, which shows that it changed nothing.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ._runs import Messages

#: The content's start and end in the text's characters, or else why it was not found.
Place: TypeAlias = tuple[int, int] | str

_EMPTY = (0, 0)
_END_OF_REASONING = "</think>"
_REWRITTEN = (
    "the chat template rewrites it, repeats it or drops a part of it; find the text with span()"
)


def find_contents(messages: Messages, text: str, render: Callable[[Messages], str]) -> list[Place]:
    """`text` is what `render` makes of the messages."""
    finder = _Finder(messages, text, render)
    return finder.all_at_once() or [finder.one(index) for index in range(len(messages))]


def _texts_of(message: Mapping[str, Any]) -> list[str] | None:
    """Content is text or a list of blocks. None if it is something else, such as a tool's dict."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return [content or ""]
    if isinstance(content, Sequence) and all(_is_block(block) for block in content):
        return [block["text"] for block in content if isinstance(block.get("text"), str)]
    return None


def _is_block(item: Any) -> bool:
    return isinstance(item, Mapping) and ("type" in item or "text" in item)


def _with_texts(message: Mapping[str, Any], texts: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(message["content"], str):
        return {**message, "content": texts[0]}
    remaining = iter(texts)
    blocks = [
        {**block, "text": next(remaining)} if isinstance(block.get("text"), str) else block
        for block in message["content"]
    ]
    return {**message, "content": blocks}


def _with_mark(texts: Sequence[str], at: int, mark: str) -> list[str]:
    """`at` counts through the texts laid end to end."""
    ends = list(itertools.accumulate(map(len, texts)))
    block = bisect.bisect_left(ends, at)
    marked, within = list(texts), at - ends[block] + len(texts[block])
    marked[block] = texts[block][:within] + mark + texts[block][within:]
    return marked


class _Finder:
    def __init__(self, messages: Messages, text: str, render: Callable[[Messages], str]) -> None:
        self._messages, self._text, self._render = list(messages), text, render
        self._texts = [_texts_of(message) for message in messages]
        used = set(text).union(*(each for texts in self._texts for each in texts or ()))
        # A character for private use, which no template has a meaning for.
        self._mark = next(chr(code) for code in itertools.count(0xE000) if chr(code) not in used)

    def all_at_once(self) -> list[Place] | None:
        """One rendering does, if the template copies each content as it is."""
        changed, mark = {}, self._mark
        for index, texts in enumerate(self._texts):
            if texts is None or len(texts) > 1:
                return None
            if any(texts):
                changed[index] = [f"{mark}{index}{mark}{texts[0]}{mark}{index}{mark}"]
        parts = re.split(rf"{mark}(\d+){mark}", self._rendered(changed) or "")
        found: dict[int, list[int]] = {index: [] for index in changed}
        for number, at in zip(
            parts[1::2], itertools.accumulate(map(len, parts[::2])), strict=False
        ):
            found.setdefault(int(number), []).append(at)
        if "".join(parts[::2]) != self._text or any(len(ends) != 2 for ends in found.values()):
            return None
        places = {index: (start, end) for index, (start, end) in found.items()}
        return [places.get(index, _EMPTY) for index in range(len(self._messages))]

    def one(self, index: int) -> Place:
        texts = self._texts[index]
        if texts is None:
            return "it is neither text nor a list of blocks; find its text with span()"
        content = "".join(texts)
        if not content or self._rendered({index: [self._mark] * len(texts)}) == self._text:
            return _EMPTY
        first = self._end_of_dropped_reasoning(index, content)
        core_start = len(content) - len(content[first:].lstrip())
        core_end = max(len(content.rstrip()), core_start)
        start = self._outermost(index, range(first, core_start + 1))
        end = self._outermost(index, range(len(content), core_end - 1, -1))
        if end is None:
            return _REWRITTEN
        if start is None:
            # A template may take reasoning apart, which loses the mark, and put it together again.
            whole = content.strip()
            is_whole = self._text.endswith(whole, 0, end)
            return (end - len(whole), end) if is_whole else _REWRITTEN
        if len(texts) > 1 and self._text[start:end].split() != content.split():
            return "the chat template writes text of its own between the blocks; use span()"
        return (start, end) if start <= end else _REWRITTEN

    def _end_of_dropped_reasoning(self, index: int, content: str) -> int:
        """Reasoning models' templates keep only the answers of earlier turns."""
        reasoning, tag, _ = content.rpartition(_END_OF_REASONING)
        if tag and self._marked_at(index, len(reasoning.rstrip())) == self._text:
            return len(reasoning) + len(tag)
        return 0

    def _outermost(self, index: int, places: range) -> int | None:
        """Where the first mark that does no harm lands. They go inwards through white space, and
        a mark that stands outside what the template trims keeps it from being trimmed."""
        found = self._landing(index, places[0])
        if found is not None:
            return found
        harmless = bisect.bisect(places, 0, 1, key=lambda at: self._landing(index, at) is not None)
        return self._landing(index, places[harmless]) if harmless < len(places) else None

    def _landing(self, index: int, at: int) -> int | None:
        before, mark, after = (self._marked_at(index, at) or "").partition(self._mark)
        return len(before) if mark and before + after == self._text else None

    def _marked_at(self, index: int, at: int) -> str | None:
        return self._rendered({index: _with_mark(self._texts[index] or [], at, self._mark)})

    def _rendered(self, changed: Mapping[int, Sequence[str]]) -> str | None:
        messages = [
            _with_texts(message, changed[index]) if index in changed else message
            for index, message in enumerate(self._messages)
        ]
        try:
            return self._render(messages)
        except ValueError:  # The template refuses the marked chat.
            return None
