"""What goes wrong with a server. A mistake that the client sees is a TypeError or ValueError."""

import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


class LayertapError(Exception):
    """A call failed. The message is the server's, and `code` the name of gRPC's status."""

    def __init__(self, message: str, code: str = "UNKNOWN") -> None:
        super().__init__(message)
        self.code = code


class RequestError(LayertapError):
    """The request is wrong, or is for another model than the server's."""


class LimitError(LayertapError):
    """The request is past one of the server's limits."""


class AuthenticationError(LayertapError):
    """The server refuses the token."""


class UnavailableError(LayertapError):
    """No server answers, or all stay busy, after every retry."""


class DeadlineError(LayertapError):
    """A request took longer than the connection's timeout."""


class IncompleteError(LayertapError):
    """The answer ended before all of its results had come."""


class RunError(LayertapError):
    """A run failed midway. `run` is its number among those given."""

    run: int


class ServeError(LayertapError):
    """A private server did not start. `status` is its exit status, if it ran."""

    status: int | None = None


_BY_CODE: dict[str, type[LayertapError]] = {
    "INVALID_ARGUMENT": RequestError,
    "FAILED_PRECONDITION": RequestError,
    "RESOURCE_EXHAUSTED": LimitError,
    "UNAUTHENTICATED": AuthenticationError,
    "UNAVAILABLE": UnavailableError,
    "DEADLINE_EXCEEDED": DeadlineError,
}


def error_for(code: str, message: str) -> LayertapError:
    return _BY_CODE.get(code, LayertapError)(message, code)


def drop_own_frames(error: LayertapError) -> None:
    """The server's message says what is wrong, and this package's frames would only bury it."""
    kept, entry = [], error.__traceback__
    while entry:
        if entry.tb_frame.f_globals.get("__package__") != __package__:
            kept.append(entry)
        entry = entry.tb_next
    for each in reversed(kept):
        entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    error.__traceback__ = entry


def without_own_frames(function: _Function) -> _Function:
    """For the calls that users make."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except LayertapError as error:
            drop_own_frames(error)
            raise

    return cast(_Function, call)
