"""Starts the gateway, and serves until it is told to stop."""

from __future__ import annotations

import socket
import sys
from contextlib import suppress

import uvicorn

from .._errors import LayertapError, LimitError, RequestError
from .._model import Model
from .._security import is_this_machine
from ._access import Access
from ._app import create_app
from ._config import Config
from ._flags import config_of, listening_address, parse_flags, settings_of

_DRAIN_SECONDS = 30
_TRIAL_TOKENS = 8


def main() -> int:
    flags = parse_flags()
    try:
        config, (host, port) = config_of(flags), listening_address(flags)
        access = Access(settings_of(flags), is_open=flags.allow_unauthenticated)
        # Where the servers want tokens, only a caller can ask them anything.
        if config.edits and not access.passes_tokens:
            _try_edits(access.caller(None).model, config)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except (LayertapError, OSError, TypeError, ValueError) as error:
        print(f"layertap.gateway: {error}", file=sys.stderr)
        return 1
    # Connections inherit this. Without it, a small chunk may wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    address = f"{flags.listen.rpartition(':')[0]}:{listener.getsockname()[1]}"
    print(f"listening on {address}", flush=True)
    if access.key:
        print(f"API key: {access.key}", flush=True)
    if not is_this_machine(address):
        print("layertap.gateway: keys and prompts cross the network unencrypted", file=sys.stderr)
    options = uvicorn.Config(
        create_app(access, config),
        log_level="warning",
        lifespan="off",
        ws="none",
        backlog=socket.SOMAXCONN,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    with suppress(KeyboardInterrupt):
        uvicorn.Server(options).run([listener])
    return 0


def _try_edits(model: Model, config: Config) -> None:
    """It only warns, since an edit may fit the callers' prompts and not this one."""
    try:
        model.dry_run([0] * _TRIAL_TOKENS, edits=config.edits, operands=config.operands)
    except (RequestError, LimitError) as error:
        print(f"layertap.gateway: --edit fails on a trial prompt: {error}", file=sys.stderr)
