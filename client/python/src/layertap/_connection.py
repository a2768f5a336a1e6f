"""Calls to a set of replicas: choosing one, trying again, and sending the operands that it lacks.

Any thread may use a Connection.
"""

from __future__ import annotations

import copy
import math
import os
import queue
import random
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from . import _forks, _wire
from ._errors import LayertapError, RequestError, UnavailableError, error_for
from ._request import Request
from ._security import Security, is_this_machine
from ._tasks import Scope, run_task

T = TypeVar("T")

_SHUNNED_SECONDS = 10
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 8
_CHUNK_BYTES = 512 << 10
_MISSING_OPERANDS = "layertap-missing-operands"
_MOST_LISTED_MISSING = 64
_PUSHBACK = "grpc-retry-pushback-ms"
_CHANNEL_OPTIONS = {
    "grpc.lb_policy_name": "round_robin",
    "grpc.primary_user_agent": "layertap-python",
    "grpc.max_receive_message_length": 256 << 20,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.enable_retries": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 2000,
    # Pings are all that tells a frozen server from one that is computing.
    "grpc.keepalive_time_ms": 20000,
    "grpc.http2.ping_timeout_ms": 20000,
    "grpc.http2.max_pings_without_data": 0,
}


@dataclass(frozen=True)
class Settings:
    """All that a process needs to reach the servers: the arguments of `connect`."""

    addresses: tuple[str, ...]
    retries: int
    timeout: float | None = None
    #: None for a private server, which takes no token and no TLS.
    security: Security | None = None


class Replica:
    def __init__(self, address: str, credentials: Any, tls_name: str | None) -> None:
        self.address = address
        self.calls = 0
        self.failed_at = -math.inf
        self.uploading = threading.Lock()
        options: list[tuple[str, object]] = [*_CHANNEL_OPTIONS.items()]
        # Left alone, gRPC sends even loopback traffic to $https_proxy.
        options.append(("grpc.enable_http_proxy", int(not is_this_machine(address))))
        self.servers = _count_servers(address)
        # gRPC then passes by servers that are loading or draining. A lone address may be a proxy,
        # whose health would be that of any one server.
        if self.servers > 1:
            options.append(("grpc.service_config", '{"healthCheckConfig": {"serviceName": ""}}'))
        if tls_name:
            options.append(("grpc.ssl_target_name_override", tls_name))
        elif address.startswith("unix:"):
            options.append(("grpc.default_authority", "localhost"))
        if credentials:
            self.channel = grpc.secure_channel(address, credentials, options)
        else:
            self.channel = grpc.insecure_channel(address, options)

    def method(self, kind: str, name: str, response: Any) -> Any:
        return getattr(self.channel, kind)(
            _wire.SERVICE + name,
            request_serializer=lambda message: message.SerializeToString(),
            response_deserializer=response.FromString,
        )


def _count_servers(address: str) -> int:
    """How many addresses its name has, in one family."""
    if is_this_machine(address):
        return 1
    host = address.rpartition(":")[0].rpartition("/")[2].strip("[]")
    try:
        families = [found[0] for found in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return 1
    return max(map(families.count, families))


def _bearing(token: str | None) -> list[tuple[str, str]]:
    return [("authorization", f"Bearer {token}")] if token else []


class _Channels:
    """One process's part of a connection."""

    def __init__(self, settings: Settings) -> None:
        _forks.before_connecting()
        security = settings.security
        credentials = security and security.credentials()
        token = security.token_for(settings.addresses) if security else None
        tls_name = security.tls_name if security else None
        self.metadata = _bearing(token)
        self.replicas = [Replica(each, credentials, tls_name) for each in settings.addresses]
        self.servers = sum(replica.servers for replica in self.replicas)
        self.lock = threading.Lock()
        self.turn = 0


class Connection:
    """It opens its channels when first used in a process, so a forked child can use it too."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._closed = False
        self._caller_metadata: list[tuple[str, str]] | None = None
        # A parent's channels stay here unused: they are not the child's to close.
        self._by_process: dict[int, _Channels] = {}

    @property
    def _channels(self) -> _Channels:
        process = os.getpid()
        if process not in self._by_process:
            self._by_process.setdefault(process, _Channels(self.settings))
        return self._by_process[process]

    @property
    def servers(self) -> int:
        return self._channels.servers

    def as_caller(self, token: str | None) -> Connection:
        """The same channels, with another's token on each call in place of ours, or with none."""
        other = copy.copy(self)
        other._caller_metadata = _bearing(token)
        return other

    def close(self) -> None:
        self._closed = True
        if channels := self._by_process.get(os.getpid()):
            for replica in channels.replicas:
                replica.channel.close()

    def ask(self, name: str, message: _wire.Message, response: Any) -> _wire.Message:
        return run_task(self._ask, name, message, response)

    def _ask(self, name: str, message: _wire.Message, response: Any, scope: Scope) -> _wire.Message:
        def attempt(replica: Replica) -> _wire.Message:
            method = replica.method("unary_unary", name, response)
            with scope.holding(self._start(method.future, message)) as call:
                return call.result()

        return self.retry(attempt, scope)

    def _start(self, method: Any, content: Any) -> Any:
        given = self._caller_metadata
        metadata = self._channels.metadata if given is None else given
        return method(content, self.settings.timeout, metadata)

    # The rest is for a task's thread.

    def retry(self, attempt: Callable[[Replica], T], scope: Scope) -> T:
        """Goes to the next replica while they are dead or busy, with a pause after each round."""
        failures = 0
        while True:
            try:
                with _forks.holding_off_forks(), self._taking() as replica:
                    return attempt(replica)
            except grpc.RpcError as error:
                failures += 1
                rounds, within_round = divmod(failures, self.servers)
                is_last = rounds > self.settings.retries or scope.cancelled.is_set()
                if is_last or not _is_passing(error):
                    raise translate(error, replica) from None
                pushback = _pushback_seconds(error)
            if not within_round:
                pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(rounds - 1, 16), _LONGEST_PAUSE_SECONDS)
                scope.cancelled.wait(max(pause, pushback) * _jitter.uniform(1, 1.25))

    def events(
        self, replica: Replica, request: Request, scope: Scope
    ) -> Generator[_wire.Message, None, None]:
        """The events of one attempt. Closing the iterator cancels it."""
        trace = replica.method("unary_stream", "Trace", _wire.TraceResponse)
        try:
            with scope.holding(self._start(trace, request.message)) as call:
                for response in call:
                    yield from _events_of(response, request)
            return
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.NOT_FOUND or not request.kept:
                raise

        calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        upload = replica.method("stream_stream", "TraceUpload", _wire.TraceResponse)
        # One at a time, so that the requests that wait here find their operands already sent.
        replica.uploading.acquire()
        is_uploading = True
        try:
            call = self._start(upload, _upload(request, calls))
            calls.put(call)
            with scope.holding(call):
                for response in call:
                    if is_uploading and response.events:
                        is_uploading = False
                        replica.uploading.release()
                    yield from _events_of(response, request)
        finally:
            if is_uploading:
                replica.uploading.release()

    @contextmanager
    def _taking(self) -> Iterator[Replica]:
        """The least busy replica of those that have not failed lately."""
        if self._closed:
            raise LayertapError("this model has been closed", "CANCELLED")
        channels = self._channels
        with channels.lock:
            lately = time.monotonic() - _SHUNNED_SECONDS
            channels.turn = (channels.turn + 1) % len(channels.replicas)
            in_turn = channels.replicas[channels.turn :] + channels.replicas[: channels.turn]
            replica = min(in_turn, key=lambda each: (max(each.failed_at, lately), each.calls))
            replica.calls += 1
        try:
            yield replica
            replica.failed_at = -math.inf
        except grpc.RpcError as error:
            if _is_passing(error):
                replica.failed_at = time.monotonic()
            raise
        finally:
            with channels.lock:
                replica.calls -= 1


_jitter = random.SystemRandom()  # leaves the program's own random numbers alone


def check_fingerprint(response: _wire.Message, request: _wire.Message) -> None:
    """A server refuses another model's request, unless it is too old to know of fingerprints."""
    if response.fingerprint != request.fingerprint:
        raise RequestError(
            f"the model had the fingerprint {request.fingerprint!r} when first seen, and a server "
            f"has answered with {response.fingerprint!r}; serve one model, with one version of "
            "layertap, on every replica, and connect again",
            "FAILED_PRECONDITION",
        )


def _events_of(response: _wire.Message, request: Request) -> Any:
    if response.events:
        check_fingerprint(response, request.message)
    return response.events


def _upload(request: Request, calls: queue.SimpleQueue[Any]) -> Iterator[_wire.Message]:
    """gRPC reads this on a thread of its own."""
    yield _wire.TraceUploadRequest(request=request.message)
    listed = dict(calls.get().initial_metadata() or ()).get(_MISSING_OPERANDS, "")
    missing = [bytes.fromhex(digest) for digest in listed.split(",") if digest]
    for digest in request.kept if len(missing) >= _MOST_LISTED_MISSING else missing:
        data = request.kept[digest]
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = {"digest": digest, "data": data[start : start + _CHUNK_BYTES]}
            yield _wire.TraceUploadRequest(chunk=chunk)


def _pushback_seconds(error: Any) -> float:
    """How long a busy server asks us to wait; negative if it is not busy."""
    milliseconds = dict(error.trailing_metadata() or ()).get(_PUSHBACK, "")
    return int(milliseconds) / 1000 if milliseconds.isdigit() else -1


def _is_passing(error: Any) -> bool:
    # A connection that breaks in mid-stream is not always reported as UNAVAILABLE.
    is_broken = error.code() in (grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL) and any(
        words in error.details() for words in ("Stream removed", "RST_STREAM")
    )
    return is_broken or error.code() == grpc.StatusCode.UNAVAILABLE or _pushback_seconds(error) >= 0


def translate(error: Any, replica: Replica) -> LayertapError:
    code, message = error.code().name, error.details() or error.code().name
    if _is_passing(error):
        return UnavailableError(f"{replica.address}: {message}", code)
    if code == "UNAUTHENTICATED":
        message += " (token=, token_file= or LAYERTAP_TOKEN gives a token)"
    return error_for(code, message)
