"""Serves the admin routes with Hypercorn."""

import contextlib
import json
import logging
import socket
from collections.abc import Callable
from importlib.resources import files

import trio
from hypercorn import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable, ConnectionState, Scope
from hypercorn.utils import wrap_app
from prometheus_client import generate_latest

from kvcached.abc import Gate
from kvcached.config import DEFAULT_ADMIN_LISTENS
from kvcached.endpoint import Endpoint
from kvcached.errors import StartupError, Unavailable
from kvcached.services.api.admin.history import History
from kvcached.services.api.admin.metrics import registry_for
from kvcached.services.api.callers import Account, Callers
from kvcached.services.api.status import Status
from kvcached.services.cache import Cache
from kvcached.services.runtime.listeners import Refusals, accept, listen_tcp

logger = logging.getLogger(__name__)

Answer = tuple[int, str, bytes]

MAX_CONNECTIONS = 128
REQUEST_SECONDS = 10.0
"""For a reply to be read and the next request to arrive."""

_TEXT = "text/plain; charset=utf-8"
_ALIVE: Answer = 200, _TEXT, b"ok\n"
_NOT_READY: Answer = 503, _TEXT, b"starting or stopping\n"
_REFUSAL = b"HTTP/1.1 503 \r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
_ASSETS = {
    "/": ("index.html", "text/html; charset=utf-8"),
    "/status.css": ("status.css", "text/css; charset=utf-8"),
    "/status.js": ("status.js", "text/javascript; charset=utf-8"),
}
# Probes and scrapers come from addresses that nobody lists. These show no request, scope or peer.
_PUBLIC = ("/metrics", "/healthz", "/healthz/ssd", "/readyz")
_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"default-src 'self'; img-src data:; frame-ancestors 'none'"),
]


async def serve(
    listen: Endpoint,
    cache: Cache,
    status: Status,
    gate: Gate,
    *,
    task_status: trio.TaskStatus[Endpoint | None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Report the bound endpoint, or None if the default port is taken, and serve."""
    history = History(status)
    async with trio.open_nursery() as nursery:
        app = _App(_routes(cache, status, history), gate)
        if bound := await nursery.start(_serve, listen, app):
            nursery.start_soon(history.run)
        task_status.started(bound)


async def serve_probes(
    listen: Endpoint,
    gate: Gate,
    *,
    task_status: trio.TaskStatus[Endpoint | None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Until there is a cache to show: say that the daemon lives, and is not ready."""
    routes = dict.fromkeys((*_PUBLIC, *_ASSETS), lambda: _NOT_READY) | {"/healthz": lambda: _ALIVE}
    await _serve(listen, _App(routes, gate), is_quiet=True, task_status=task_status)


async def _serve(
    listen: Endpoint,
    app: "_App",
    *,
    is_quiet: bool = False,
    task_status: trio.TaskStatus[Endpoint | None],
) -> None:
    try:
        listener = listen_tcp(listen, "kv.admin_listen")
    except StartupError as error:
        if listen not in DEFAULT_ADMIN_LISTENS:
            raise
        if not is_quiet:
            logger.warning("no metrics and no status page: %s", error)
        return task_status.started(None)
    callers = Callers("the admin port", MAX_CONNECTIONS, Account)
    config = Config()
    config.errorlog = logging.getLogger("hypercorn.error")
    config.include_server_header = False
    config.keep_alive_timeout = REQUEST_SECONDS

    oldest_first: dict[trio.CancelScope, Account] = {}

    def end(patience: trio.CancelScope) -> None:
        patience.cancel()
        if account := oldest_first.pop(patience, None):
            callers.leave(account)

    async def converse(
        accepted: socket.socket, account: Account, patience: trio.CancelScope
    ) -> None:
        try:
            await _converse(accepted, account, patience, app, config)
        except Exception:
            logger.exception("a request to the admin port failed")
        finally:
            end(patience)

    # Hypercorn's own loop would accept connections until the daemon had no descriptor left.
    with listener:
        async with trio.open_nursery() as nursery:
            refusals = Refusals(nursery)
            task_status.started(listen._replace(port=listener.getsockname()[1]))
            while True:
                accepted = await accept(listener)
                try:
                    # Probes come from strangers too, but their connections are new and short.
                    account = callers.enter(accepted, lambda: end(next(iter(oldest_first))))
                except Unavailable as error:
                    refusals.refuse(accepted, _REFUSAL + f"{error}\n".encode())
                else:
                    patience = trio.CancelScope(deadline=trio.current_time() + REQUEST_SECONDS)
                    oldest_first[patience] = account
                    nursery.start_soon(converse, accepted, account, patience)


async def _converse(
    accepted: socket.socket,
    account: Account,
    patience: trio.CancelScope,
    app: "_App",
    config: Config,
) -> None:
    """The connection is closed when `patience` is cancelled or its deadline passes."""
    stream = trio.SocketStream(trio.socket.from_stdlib_socket(accepted))

    async def respond(scope: Scope, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        patience.deadline = trio.current_time() + REQUEST_SECONDS
        await account.take_turn()
        await app(scope, receive, send)

    async def close_in_time() -> None:
        # Hypercorn shields its sends, so only this ends one to a caller that does not read.
        with contextlib.closing(stream.socket), patience:
            await trio.sleep_forever()

    parts = wrap_app(respond, 0, "asgi"), config, WorkerContext(None), ConnectionState({})
    async with trio.open_nursery() as nursery:
        nursery.start_soon(close_in_time)
        await _Connection(*parts, stream).run()  # type: ignore[arg-type]
        patience.cancel()


class _Connection(TCPServer):
    """Ends when its caller hangs up. Hypercorn's own would sit out the keep-alive, and count."""

    async def _read_data(self) -> None:
        await super()._read_data()
        await self.context.terminated.set()


def _routes(cache: Cache, status: Status, history: History) -> dict[str, Callable[[], Answer]]:
    registry = registry_for(cache)

    def asset(name: str, media_type: str) -> Callable[[], Answer]:
        content = (files(__package__) / "page" / name).read_bytes()
        return lambda: (200, media_type, content)

    def ssd_health() -> Answer:
        is_well, text = cache.ssd_health()
        return 200 if is_well else 503, _TEXT, f"{text}\n".encode(errors="replace")

    return {
        "/metrics": lambda: (200, f"{_TEXT}; version=0.0.4", generate_latest(registry)),
        "/healthz": lambda: _ALIVE,
        "/healthz/ssd": ssd_health,
        "/readyz": lambda: (200, _TEXT, b"ready\n") if status.is_ready else _NOT_READY,
        "/status.json": lambda: (200, "application/json", json.dumps(status.snapshot()).encode()),
        "/history.json": lambda: (200, "application/json", history.as_json()),
        **{path: asset(*source) for path, source in _ASSETS.items()},
    }


class _App:
    def __init__(self, routes: dict[str, Callable[[], Answer]], gate: Gate) -> None:
        self._routes = routes
        self._gate = gate

    async def __call__(
        self, scope: Scope, receive: ASGIReceiveCallable, send: ASGISendCallable
    ) -> None:
        if scope["type"] == "http":
            host, _ = scope["client"] or ("0.0.0.0", 0)
            code, media_type, body = self._answer(scope["method"], scope["path"], host)
            headers = [
                (b"content-type", media_type.encode()),
                (b"content-length", b"%d" % len(body)),
                (b"allow", b"GET, HEAD"),
                *_HEADERS,
            ]
            await send({"type": "http.response.start", "status": code, "headers": headers})
            await send({"type": "http.response.body", "body": body, "more_body": False})
        else:
            await send({"type": "websocket.close", "code": 1008, "reason": None})

    def _answer(self, method: str, path: str, host: str) -> Answer:
        if path not in self._routes:
            return 404, _TEXT, b"not found: try /, /metrics, /healthz or /readyz\n"
        if method not in ("GET", "HEAD"):
            return 405, _TEXT, b"this port is read-only\n"
        if path not in _PUBLIC and not self._gate.admits(host):
            return 403, _TEXT, f"{self._gate.refuse(host)}\n".encode()
        return self._routes[path]()
