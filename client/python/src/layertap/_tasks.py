"""The threads that make every gRPC call, so that Ctrl-C and exit never land inside gRPC.

gRPC takes its locks in Python code. A KeyboardInterrupt there can leave one held, and the next call
then hangs past its timeout. The same goes for `threading`'s own Thread.start and Event.wait. So the
caller's thread only starts bare threads and waits on SimpleQueues, which is all done in C.
"""

from __future__ import annotations

import _thread
import atexit
import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

from ._errors import LayertapError

T = TypeVar("T")

_POLL_SECONDS = 0.1
_SECONDS_TO_END_AT_EXIT = 2

_running: dict[Task[Any], Scope] = {}


class Scope:
    """The tasks and calls made for one purpose. Leaving its `with` block cancels them."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self._is_closed = False
        self._calls: set[Any] = set()
        self._lock = threading.Lock()
        self._process = os.getpid()

    def __enter__(self) -> Scope:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_closed and self in _running.copy().values():
            _thread.start_new_thread(self._cancel, ())
        self._is_closed = True

    def take(self, inbox: queue.SimpleQueue[T]) -> T:
        """Waits for what another thread puts in the inbox, unless the scope ends first."""
        self._check_process()
        while not self._is_closed:
            # A wait with no end would miss a Ctrl-C that came just before it, or to another thread.
            with suppress(queue.Empty):
                return inbox.get(timeout=_POLL_SECONDS)
        raise LayertapError("the call has been cancelled", "CANCELLED")

    @contextmanager
    def holding(self, call: Any) -> Iterator[Any]:
        """For a task's thread. The call ends with the block, or with the scope."""
        try:
            with self._lock:
                self._calls.add(call)
                if self.cancelled.is_set():
                    call.cancel()
            yield call
        finally:
            call.cancel()
            with self._lock:
                self._calls.discard(call)

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise LayertapError("a call under way does not survive a fork; make it again here")

    def _cancel(self) -> None:
        with self._lock:
            self.cancelled.set()
            for call in self._calls:
                call.cancel()


class Task(Generic[T]):
    """A function that is under way on a thread of its own."""

    def __init__(self, scope: Scope, function: Callable[..., T], *arguments: Any) -> None:
        scope._check_process()
        self._scope = scope
        self._work = [functools.partial(function, *arguments)]
        self._outcome: list[T | BaseException] = []
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        _running[self] = scope
        _thread.start_new_thread(self._run, ())

    def result(self) -> T:
        """Waits for it, and returns or raises what it did. Call this once."""
        self._scope.take(self._ended)
        outcome = self._outcome.pop()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _run(self) -> None:
        """Once it has said that it ended, the thread holds nothing, such as the model, alive."""
        try:
            self._outcome.append(self._work.pop()())
        except BaseException as error:
            self._outcome.append(error)
        del _running[self]
        self._ended.put(None)


def run_task(function: Callable[..., T], *arguments: Any) -> T:
    """The result of `function(*arguments, scope)`."""
    with Scope() as scope:
        return Task(scope, function, *arguments, scope).result()


@atexit.register
def _end_tasks() -> None:
    """An unfinished `each` or stream is closed only later, when no thread can start any more."""
    for scope in _running.copy().values():
        scope._is_closed = True
        scope._cancel()
    deadline = time.monotonic() + _SECONDS_TO_END_AT_EXIT
    while _running and time.monotonic() < deadline:
        time.sleep(0.005)


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_running.clear)
