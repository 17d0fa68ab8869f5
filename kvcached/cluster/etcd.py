"""The few calls that membership needs, through the JSON gateway of etcd 3.4 and later."""

import errno
import json
import ssl
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import attrs
import httpx
import trio

from kvcached.credentials import MAX_PEM_BYTES
from kvcached.errors import KvcachedError

CALL_SECONDS = 2.0
_MAX_REPLY_BYTES = 16 << 20
_MAX_KEYS = 10_000
# A member that is cut off from the others then fails its calls instead of serving a stale view.
_REQUIRE_LEADER = {"Grpc-Metadata-Hasleader": "true"}


class EtcdError(KvcachedError):
    """etcd is unreachable, refused a call, or answered with something else than its API."""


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
        if self.cert:
            context.load_cert_chain(self.cert, self.key, password=lambda: b"")
        return context


class Etcd:
    """One endpoint. Every call ends within `CALL_SECONDS` or raises `EtcdError`, but `watch`."""

    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http

    async def grant(self, ttl_seconds: int) -> int:
        with _as_etcd_error():
            return int((await self._call("lease/grant", {"TTL": ttl_seconds}))["ID"])

    async def renew(self, lease: int) -> bool:
        """False if etcd no longer knows the lease."""
        with _as_etcd_error():
            return int((await self._call("lease/keepalive", {"ID": lease})).get("TTL", 0)) > 0

    async def revoke(self, lease: int) -> None:
        with _as_etcd_error():
            await self._call("lease/revoke", {"ID": lease})

    async def put(self, key: bytes, value: bytes, lease: int) -> None:
        with _as_etcd_error():
            await self._call("kv/put", {"key": _text(key), "value": _text(value), "lease": lease})

    async def read(self, prefix: bytes) -> tuple[dict[bytes, bytes], int]:
        """The keys under `prefix`, and the revision that they were read at."""
        with _as_etcd_error():
            reply = await self._call("kv/range", {**_span(prefix), "limit": _MAX_KEYS})
            return dict(map(_pair, reply.get("kvs", ()))), int(reply["header"]["revision"])

    async def watch(
        self, prefix: bytes, after: int, changed: Callable[[dict[bytes, bytes | None]], None]
    ) -> None:
        """Report changes after a revision, None for a deletion, until etcd cancels the watch."""
        request = {"create_request": {**_span(prefix), "start_revision": after + 1}}
        with _as_etcd_error():
            async with self._post("watch", request) as replies:
                while not (reply := await replies.next()).get("canceled"):
                    changes: dict[bytes, bytes | None] = {}
                    for event in reply.get("events", ()):
                        key, value = _pair(event["kv"])
                        changes[key] = None if event.get("type") == "DELETE" else value
                    changed(changes)

    async def _call(self, method: str, request: Mapping[str, object]) -> Any:
        with trio.fail_after(CALL_SECONDS):
            async with self._post(method, request) as replies:
                reply = await replies.next()
                await replies.finish()
                return reply

    @asynccontextmanager
    async def _post(self, method: str, request: Mapping[str, object]) -> AsyncIterator["_Replies"]:
        async with self._http.stream("POST", f"/v3/{method}", json=request) as response:
            yield _Replies(response)


@asynccontextmanager
async def connect(url: str, tls: EtcdTls) -> AsyncIterator[Etcd]:
    with _as_etcd_error():
        verify = await trio.to_thread.run_sync(tls.load) if url.startswith("https:") else False
        # The environment's proxy settings are meant for the internet, not for the cluster.
        http = httpx.AsyncClient(
            base_url=url, verify=verify, headers=_REQUIRE_LEADER, timeout=None, trust_env=False
        )
    async with http:
        yield Etcd(http)


class _Replies:
    """The JSON objects of a response: one, or one a line from a streaming call."""

    def __init__(self, response: httpx.Response) -> None:
        self._status = response.status_code
        self._chunks = response.aiter_bytes()
        self._buffer = bytearray()

    async def next(self) -> Any:
        while b"\n" not in self._buffer and (chunk := await anext(self._chunks, b"")):
            self._buffer += chunk
            if len(self._buffer) > _MAX_REPLY_BYTES:
                raise EtcdError(f"a reply is longer than {_MAX_REPLY_BYTES} bytes")
        line, _, self._buffer = self._buffer.partition(b"\n")
        if self._status != httpx.codes.OK:
            raise EtcdError(f"HTTP {self._status}: {line[:200].decode(errors='replace')}")
        if not line:
            raise EtcdError("the connection was closed")
        reply = json.loads(line)
        if "error" in reply:
            raise EtcdError(str(reply["error"])[:200])
        return reply.get("result", reply)

    async def finish(self) -> None:
        """Read to the end, so that the connection serves the next call."""
        async for _ in self._chunks:
            pass


@contextmanager
def _as_etcd_error() -> Iterator[None]:
    try:
        yield
    except trio.TooSlowError:
        raise EtcdError(f"no answer within {CALL_SECONDS:g} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        raise EtcdError(_first_cause(error)) from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise EtcdError(f"the reply is not etcd's ({error!r})") from None


def _first_cause(error: BaseException) -> str:
    """httpx's own errors often have no text, or a vaguer one than the socket's."""
    while cause := error.__cause__ or error.__context__:
        error = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause
        if isinstance(error, ssl.SSLError):
            break
    return str(error) or type(error).__name__


def _text(raw: bytes) -> str:
    return b64encode(raw).decode()


def _span(prefix: bytes) -> dict[str, str]:
    return {"key": _text(prefix), "range_end": _text(prefix[:-1] + bytes([prefix[-1] + 1]))}


def _pair(stored: Mapping[str, str]) -> tuple[bytes, bytes]:
    return b64decode(stored["key"]), b64decode(stored.get("value", ""))
