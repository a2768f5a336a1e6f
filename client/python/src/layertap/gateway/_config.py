"""What the operator has chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._runs import Edit
from .._tensors import Operand


@dataclass(frozen=True)
class Config:
    #: The model's name in the API, if it is not to be the server's.
    name: str | None
    #: For every run, ahead of a request's own.
    edits: Sequence[Edit]
    operands: Mapping[str, Operand]
    #: Replaces keys of the checkpoint's generation config.
    generation: Mapping[str, Any]
    max_body_bytes: int
    max_result_bytes: int
