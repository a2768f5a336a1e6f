"""Errors in OpenAI's shape."""

from __future__ import annotations

from typing import Any

from .._errors import (
    AuthenticationError,
    DeadlineError,
    LayertapError,
    LimitError,
    RequestError,
    RunError,
    UnavailableError,
)

# OpenAI's clients try again after a 429 or a 5xx, so what would fail again has neither.
_STATUS_AND_CODE: dict[type[LayertapError], tuple[int, str | None]] = {
    RequestError: (400, None),
    LimitError: (400, "limit_exceeded"),
    RunError: (400, "run_failed"),
    UnavailableError: (503, "unavailable"),
    DeadlineError: (504, "timeout"),
}


class Refusal(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: Exception) -> Refusal:
        """For a Refusal or a LayertapError."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, AuthenticationError):
            return wrong_key()
        assert isinstance(error, LayertapError)
        status, code = _STATUS_AND_CODE.get(type(error), (502, None))
        return cls(str(error), status=status, code=code)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def wrong_key() -> Refusal:
    message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
    return Refusal(message, status=401, code="invalid_api_key")
