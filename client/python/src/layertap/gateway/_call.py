"""One Trace call, read from the event loop. A thread of its own makes the call."""

from __future__ import annotations

import asyncio
import queue
from collections.abc import AsyncGenerator

from .. import _wire
from .._connection import Connection
from .._request import Request
from .._stream import relay_events
from .._tasks import Scope, Task


async def events_of(
    connection: Connection, request: Request
) -> AsyncGenerator[_wire.Message, None]:
    """Closing it cancels the call, and a reader that pauses makes the server pause."""
    inbox: asyncio.Queue[_wire.Message | None] = asyncio.Queue()
    receipts: queue.SimpleQueue[None] = queue.SimpleQueue()
    loop = asyncio.get_running_loop()

    def deliver(event: _wire.Message | None) -> None:
        loop.call_soon_threadsafe(inbox.put_nowait, event)

    with Scope() as scope:
        task = Task(scope, relay_events, connection, request, deliver, receipts, scope)
        while (event := await inbox.get()) is not None:
            receipts.put(None)
            yield event
        task.result()  # which has nothing left to do but return or raise
