"""Bounds on the calls in progress and on their requests, in all and for each caller."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from kvcached.services.api.callers import Account
from kvcached.services.api.grpc.rpc import GRPCError, Method, Status

MAX_CALLS = 4096
MAX_CALLS_PER_CALLER = 1024
MAX_REQUEST_BYTES = 4 << 20
MAX_BYTES_IN_FLIGHT = 64 << 20
MAX_BYTES_PER_CALLER = 32 << 20
SMALL_REQUEST_BYTES = 16 << 10
"""Such requests, health checks among them, are bounded only by the number of calls."""


class CallerLoad(Account):
    calls = bytes_in_flight = 0


class Load:
    """Both methods count something for a `with` block, or raise RESOURCE_EXHAUSTED."""

    def __init__(self) -> None:
        self.calls: dict[trio.CancelScope, Method] = {}
        self._bytes_in_flight = 0

    @contextmanager
    def call(self, method: Method, caller: CallerLoad) -> Iterator[trio.CancelScope]:
        if caller.calls >= MAX_CALLS_PER_CALLER:
            raise _exhausted(f"this caller has {MAX_CALLS_PER_CALLER} calls in progress: end some")
        if len(self.calls) >= MAX_CALLS:
            raise _exhausted(f"{MAX_CALLS} calls are in progress: retry")
        scope = trio.CancelScope()
        self.calls[scope] = method
        caller.calls += 1
        try:
            yield scope
        finally:
            del self.calls[scope]
            caller.calls -= 1

    @contextmanager
    def request(self, length: int, caller: CallerLoad) -> Iterator[None]:
        if length > MAX_REQUEST_BYTES:
            raise _exhausted(f"a request of {length} bytes exceeds {MAX_REQUEST_BYTES}: split it")
        if length > SMALL_REQUEST_BYTES and (
            caller.bytes_in_flight + length > MAX_BYTES_PER_CALLER
            or self._bytes_in_flight + length > MAX_BYTES_IN_FLIGHT
        ):
            raise _exhausted("too many large requests at once: retry")
        self._bytes_in_flight += length
        caller.bytes_in_flight += length
        try:
            yield
        finally:
            self._bytes_in_flight -= length
            caller.bytes_in_flight -= length


def _exhausted(problem: str) -> GRPCError:
    return GRPCError(Status.RESOURCE_EXHAUSTED, problem)
