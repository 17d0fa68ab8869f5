"""The few calls that membership needs, through the gRPC API of etcd 3.4 and later."""

import errno
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import attrs
import trio
from google.protobuf.message import DecodeError, Message

from kvcached.cluster.grpc_client import CallFailed, Connection, dial
from kvcached.credentials import MAX_PEM_BYTES
from kvcached.endpoint import Endpoint
from kvcached.proto import etcd_pb2 as pb

CALL_SECONDS = 2.0
_MAX_KEYS = 10_000
# A member that is cut off from the others then fails its calls instead of serving a stale view.
_REQUIRE_LEADER = {"hasleader": "true"}

_Reply = TypeVar("_Reply", bound=Message)
_Dial = Callable[[], AbstractAsyncContextManager[Connection]]


@attrs.frozen
class EtcdTls:
    """For `https` endpoints. With no `ca`, the system's authorities are trusted."""

    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None

    def load(self) -> ssl.SSLContext:
        """Read the files, or raise `OSError`."""
        # OpenSSL would read a device or a huge file to its end.
        for file in filter(None, (self.ca, self.cert, self.key)):
            if file.stat().st_size > MAX_PEM_BYTES or not file.is_file():
                raise OSError(errno.EINVAL, f"{file} is no file of at most {MAX_PEM_BYTES} bytes")
        context = ssl.create_default_context(cafile=self.ca)
        # As etcdctl does: take a CA without the extensions of RFC 5280, or an intermediate one.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if self.cert:
            context.load_cert_chain(self.cert, self.key, password=lambda: b"")
        return context


class Etcd:
    """One endpoint. Every call ends within `CALL_SECONDS` or raises `CallFailed`, but `watch`.

    Only `watch` may run beside another call. None may follow one that failed or was cancelled.
    """

    def __init__(self, connection: Connection, dial_again: _Dial) -> None:
        self._connection = connection
        self._dial_again = dial_again

    async def grant(self, ttl_seconds: int) -> int:
        request = pb.LeaseGrantRequest(ttl=ttl_seconds)
        return (await _call(self._connection, "Lease/LeaseGrant", request, pb.LeaseResponse)).id

    async def renew(self, lease: int) -> bool:
        """False if etcd no longer knows the lease."""
        request = pb.LeaseRequest(id=lease)
        reply = await _call(self._connection, "Lease/LeaseKeepAlive", request, pb.LeaseResponse)
        return reply.ttl > 0

    async def revoke(self, lease: int) -> None:
        """On a connection of its own, so it may follow a cancelled call."""
        async with self._dial_again() as connection:
            await _call(connection, "Lease/LeaseRevoke", pb.LeaseRequest(id=lease), pb.Done)

    async def put(self, key: bytes, value: bytes, lease: int) -> None:
        request = pb.PutRequest(key=key, value=value, lease=lease)
        await _call(self._connection, "KV/Put", request, pb.Done)

    async def read(self, prefix: bytes) -> tuple[dict[bytes, bytes], int]:
        """The keys under `prefix`, and the revision that they were read at."""
        request = pb.RangeRequest(key=prefix, range_end=_end_of(prefix), limit=_MAX_KEYS)
        reply = await _call(self._connection, "KV/Range", request, pb.RangeResponse)
        return {pair.key: pair.value for pair in reply.kvs}, reply.header.revision

    async def watch(
        self, prefix: bytes, after: int, changed: Callable[[dict[bytes, bytes | None]], None]
    ) -> None:
        """Report changes after a revision, None for a deletion, until etcd cancels the watch."""
        span = pb.WatchCreateRequest(
            key=prefix, range_end=_end_of(prefix), start_revision=after + 1
        )
        async with self._dial_again() as connection:
            await _start(connection, "Watch/Watch", pb.WatchRequest(create_request=span))
            while not (reply := await _reply(connection, pb.WatchResponse)).canceled:
                changed(
                    {
                        event.kv.key: None if event.type == pb.Event.DELETE else event.kv.value
                        for event in reply.events
                    }
                )
        if reply.cancel_reason:
            raise CallFailed(reply.cancel_reason[:200])


@asynccontextmanager
async def connect(url: str, tls: EtcdTls) -> AsyncIterator[Etcd]:
    scheme, _, server = url.partition("://")
    try:
        context = await trio.to_thread.run_sync(tls.load) if scheme == "https" else None
    except OSError as error:
        raise CallFailed(str(error)) from None
    dial_etcd = partial(dial, Endpoint.parse(server), context, _REQUIRE_LEADER, CALL_SECONDS)
    async with dial_etcd() as connection:
        yield Etcd(connection, dial_etcd)


async def _call(
    connection: Connection, method: str, request: Message, kind: type[_Reply]
) -> _Reply:
    with trio.move_on_after(CALL_SECONDS):
        await _start(connection, method, request)
        reply = await _reply(connection, kind)
        if await connection.next_reply() is not None:
            raise CallFailed("two replies to one request")
        return reply
    raise CallFailed(f"no answer within {CALL_SECONDS:g} s")


async def _start(connection: Connection, method: str, request: Message) -> None:
    await connection.start(f"/etcdserverpb.{method}", request.SerializeToString())


async def _reply(connection: Connection, kind: type[_Reply]) -> _Reply:
    if (raw := await connection.next_reply()) is None:
        raise CallFailed("the call ended with no reply")
    try:
        return kind.FromString(raw)
    except (DecodeError, UnicodeDecodeError):
        raise CallFailed("the reply is not etcd's") from None


def _end_of(prefix: bytes) -> bytes:
    return prefix[:-1] + bytes([prefix[-1] + 1])
