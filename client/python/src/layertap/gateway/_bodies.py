"""The bodies of requests. In all of them, null is the same as leaving a parameter out."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from ._refusals import Refusal
from ._unsupported import UNSUPPORTED

_INT32_MAX = 2**31 - 1
_MOST_TOP_LOGPROBS = 20  # OpenAI's limit

Count = Annotated[int, Field(ge=0, le=_INT32_MAX)]
TopCount = Annotated[int, Field(ge=0, le=_MOST_TOP_LOGPROBS)]
# Without this, a long list would make an error for each of its items.
_Ids = Annotated[list[Count], Field(min_length=1, fail_fast=True)]
_Texts = Annotated[list[str], Field(fail_fast=True)]
_IdAsText = Annotated[str, StringConstraints(pattern=r"^(0|[1-9][0-9]{0,8})$")]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class Taps(_Strict):
    edits: dict[str, str | float] = {}
    captures: dict[str, str] = {}
    operands: dict[str, Any] = {}
    stop_when: str | None = None


class StreamOptions(_Strict):
    include_usage: bool = False


class Body(_Strict):
    """What both endpoints take."""

    model: str
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=_INT32_MAX)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    n: Annotated[int, Field(ge=1)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: str | _Texts | None = None
    stop_token_ids: Annotated[list[Count], Field(fail_fast=True)] = []
    ignore_eos: bool = False
    logit_bias: dict[_IdAsText, Annotated[float, Field(ge=-100, le=100)]] = {}
    stream: bool = False
    stream_options: StreamOptions | None = None
    #: It names the caller's own user, and asks for nothing.
    user: str = ""
    layertap: Taps = Taps()

    @property
    def top_count(self) -> int | None:
        """How many of the likeliest tokens come with each token; None for no log-probabilities."""
        raise NotImplementedError


class CompletionBody(Body):
    prompt: str | _Ids | _Texts | Annotated[list[_Ids], Field(fail_fast=True)]
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True

    @property
    def top_count(self) -> int | None:
        return self.logprobs


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    role: str
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]

    def for_template(self) -> dict[str, str]:
        given = self.content
        text = given if isinstance(given, str) else "\n".join(part.text for part in given)
        return {"role": self.role, "content": text}


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _agree(self) -> ChatBody:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.max_completion_tokens is not None:
            if self.max_tokens not in (None, self.max_completion_tokens):
                raise Refusal("max_tokens and max_completion_tokens differ; give one", "max_tokens")
            self.max_tokens = self.max_completion_tokens
        return self

    @property
    def top_count(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None


B = TypeVar("B", bound=Body)
_OBJECT: TypeAdapter[dict[str, Any]] = TypeAdapter(dict[str, Any])


def read_body(kind: type[B], data: bytes) -> tuple[B, dict[str, Any]]:
    """The body, and apart from it the parameters that are in UNSUPPORTED."""
    try:
        given = _OBJECT.validate_json(data)
        aside = {name: given.pop(name) for name in UNSUPPORTED if given.get(name) is not None}
        body = kind.model_validate(given)
    except ValidationError as error:
        raise _refusal_for(error) from None
    if body.stream_options and not body.stream:
        raise Refusal("stream_options needs stream to be true", "stream_options")
    return body, aside


def _refusal_for(error: ValidationError) -> Refusal:
    # A union fails once for each of its members. The deepest is the one that was meant.
    faults = error.errors(include_url=False, include_input=False)
    fault = max(faults, key=lambda each: len(each["loc"]))
    if not fault["loc"]:
        return Refusal(f"the body is not a JSON object: {fault['msg']}")
    steps = [str(step)[:80] for step in fault["loc"]]
    members = ("str", "float")  # pydantic names a union's member as a step too
    param = ".".join(steps[:1] + [s for s in steps[1:] if "[" not in s and s not in members])
    if fault["type"] == "extra_forbidden":
        return Refusal(f"the gateway does not know {param!r}", param, code="unknown_parameter")
    return Refusal(f"{param}: {fault['msg']}", param)
