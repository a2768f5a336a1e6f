"""Makes os.fork wait until gRPC is idle.

gRPC skips its own fork handlers while any thread is inside it. The child then hangs when it
connects, and shares the parent's sockets, which can garble the parent's answers.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from ._errors import LayertapError

_LONGEST_WAIT_SECONDS = 5
_POLL_SECONDS = 0.01
_GRPC_THAT_CANNOT_FORK = "1.78.1"


class _State:
    def __init__(self, defect: str = "") -> None:
        #: Why this process cannot use gRPC, if it cannot.
        self.defect = defect
        self.has_connected = False
        self.requests: set[object] = set()
        self.gate = threading.Lock()  # held across a fork


_state = _State()


def before_connecting() -> None:
    if _state.defect:
        raise LayertapError(
            f"gRPC would hang here, since {_state.defect}; or else start workers with "
            "multiprocessing's 'spawn'"
        )
    _state.has_connected = True


@contextmanager
def holding_off_forks() -> Iterator[None]:
    """Around each request, on a task's thread."""
    request = object()
    with _state.gate:
        _state.requests.add(request)
    try:
        yield
    finally:
        _state.requests.discard(request)


def _before_fork() -> None:
    _state.gate.acquire()
    deadline, is_busy = time.monotonic() + _LONGEST_WAIT_SECONDS, bool(_state.requests)
    while is_busy and time.monotonic() < deadline:
        is_busy = bool(_state.requests)
        time.sleep(_POLL_SECONDS)  # after the last one too, for gRPC's threads to settle


def _after_fork_in_child() -> None:
    global _state
    defect = _state.defect
    if _state.requests:
        defect = "this process was forked during a long request: let requests finish first"
    elif _state.has_connected and grpc.__version__ == _GRPC_THAT_CANNOT_FORK:
        defect = f"grpcio {_GRPC_THAT_CANNOT_FORK} does not survive a fork: install another version"
    _state = _State(defect)


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _state.gate.release(),
        after_in_child=_after_fork_in_child,
    )
