"""What a gRPC service needs to know of its host: handlers are plain trio functions.

A unary handler is `async (request, caller) -> reply`. A server-streaming one is
`async (request, caller, send) -> None`, where `await send(reply)` waits while the caller is slow;
once a `send` is cancelled, no other may follow. A handler is cancelled when its caller leaves, its
deadline passes or the daemon stops. It fails its call by raising `GRPCError`, `InvalidRequest` or
`Unavailable`; anything else is logged as a bug and answered with INTERNAL.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpclib.const import Status
from grpclib.exceptions import GRPCError

from kvcached.proto import POOL

__all__ = ["Caller", "GRPCError", "Method", "Send", "Status", "bind"]

Send = Callable[[Message], Awaitable[None]]


@attrs.frozen
class Caller:
    is_local: bool
    """It came through the Unix socket. Loopback TCP does not count: any user can reach that."""
    has_certificate: bool
    """It showed a certificate from the CA."""
    take_turn: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint
    """The checkpoint for long work, with which many calls of one caller crowd out nobody."""
    host: str = ""
    """Its IP address, if it was admitted by that."""

    @property
    def is_trusted(self) -> bool:
        return self.is_local or self.has_certificate


@attrs.frozen
class Method:
    path: str
    request_type: type[Message]
    reply_type: type[Message]
    streams: bool
    handler: Callable[..., Awaitable[Any]]
    is_public: bool = False
    """Whether hosts that are not admitted may call it."""


def bind(service_name: str, **handlers: Callable[..., Awaitable[Any]]) -> list[Method]:
    """The methods of a service in proto/, as in `bind("cognitora.v1.Kv", Lookup=lookup)`."""
    declared = POOL.FindServiceByName(service_name).methods_by_name
    return [
        Method(
            f"/{service_name}/{name}",
            GetMessageClass(declared[name].input_type),
            GetMessageClass(declared[name].output_type),
            declared[name].server_streaming,
            handler,
        )
        for name, handler in handlers.items()
    ]
