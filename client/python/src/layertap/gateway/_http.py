"""Reading a bounded body, streaming events, and ending work when its client leaves."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Mapping
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from .._errors import LayertapError
from ._refusals import Refusal

T = TypeVar("T")


async def read_json(request: Request, most: int) -> bytes:
    # A browser lets any page post the other usual types to a port on its machine.
    if request.headers.get("content-type", "").partition(";")[0].lower() != "application/json":
        raise Refusal("send the body with 'Content-Type: application/json'", status=415)
    too_large = Refusal(f"the body is larger than --max-body-bytes, which is {most}", status=413)
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > most:
            raise too_large
    return bytes(data)


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Cancels the work and raises ClientDisconnect if the client leaves. Read the body first."""

    async def wait_for_leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(wait_for_leaving())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        leaving.cancel()
        await asyncio.wait([working, leaving])
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


def error_response(error: Exception, headers: Mapping[str, str] | None = None) -> Response:
    refusal = Refusal.of(error)
    if refusal.status == 401:
        headers = {"WWW-Authenticate": "Bearer"}
    return JSONResponse(refusal.body(), refusal.status, headers)


class EventStream(Response):
    """Server-sent events. The headers wait for the first, so that a refusal has its own status."""

    def __init__(self, chunks: AsyncGenerator[Mapping[str, Any], None]) -> None:
        super().__init__()
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await while_connected(receive, self._send_all(scope, receive, send))

    async def _send_all(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_event(data: str, *, is_last: bool = False) -> None:
            body = f"data: {data}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        async with aclosing(self._chunks) as chunks:
            try:
                first = await anext(chunks)
            except (Refusal, LayertapError) as error:
                await error_response(error)(scope, receive, send)
                return
            headers = [
                (b"content-type", b"text/event-stream"),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),  # for nginx
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send_event(json.dumps(first))
            last = "[DONE]"
            try:
                async for chunk in chunks:
                    await send_event(json.dumps(chunk))
            except (Refusal, LayertapError) as error:
                last = json.dumps(Refusal.of(error).body())
        await send_event(last, is_last=True)
