"""Cuts text at a stop string. The server ends the run there, but sends the whole last token."""

from collections.abc import Sequence


class StopCutter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self._has_stopped = False

    def take(self, text: str, *, is_last: bool) -> str:
        """Takes the next text, and gives what is now known to come before any stop string."""
        if self._has_stopped:
            return ""
        text = self._held + text
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        self._has_stopped = bool(starts)
        end = min(starts) if starts else len(text) if is_last else self._start_of_doubt(text)
        self._held = text[end:]
        return text[:end]

    def _start_of_doubt(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
