"""TLS 1.3 over TCP on rustls. The event loop moves short messages, and native threads the rest."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence

import trio

from kvcached import accel
from kvcached.credentials import Credentials
from kvcached.errors import PeerError
from kvcached.transports import sockets
from kvcached.transports.engine import ALPN, SERVER_NAME, Buffer
from kvcached.transports.native_stream import TICK_SECONDS, for_rustls
from kvcached.transports.waits import Waits

# Two answers of `TlsConnection.step`. After any other, a worker takes over.
_DONE, _NEEDS_INPUT = 0, 1
# A call that completes at once lets other tasks run only this often: a turn costs more than it.
_CALLS_PER_YIELD = 8


class Workers:
    """The native threads of one engine, and the tasks that wait for them."""

    def __init__(self, threads: int) -> None:
        self.native = accel.native.TlsWorkers(threads)
        self.waits = Waits()

    async def run(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.waits.keep_time)
                while True:
                    await trio.lowlevel.wait_readable(self.native.fileno())
                    for token in self.native.collect():
                        self.waits.wake(token)
        finally:
            self.native.close()


def rustls_context(credentials: Credentials) -> accel.native.TlsContext:
    """Raises `ValueError` if rustls would not accept a peer that has these credentials."""
    return accel.native.TlsContext(for_rustls(credentials), ALPN, SERVER_NAME)


class RustlsSocket:
    """Its async methods raise `OSError` if the connection breaks, and `PeerError` if it stalls.

    One that fails or is cancelled closes the connection, which takes its buffers back.
    """

    def __init__(
        self,
        sock: socket.socket,
        context: accel.native.TlsContext,
        workers: Workers,
        stall_seconds: float,
        *,
        serving: bool,
    ) -> None:
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._native = accel.native.TlsConnection(sock.fileno(), context, serving=serving)
        finally:
            sockets.close(sock)
        self._workers = workers
        self._stall_seconds = stall_seconds
        self._calls = 0

    @property
    def expires(self) -> float:
        """The Unix time at which the peer's verified chain of certificates runs out."""
        return self._native.valid_until()

    async def handshake(self) -> None:
        self._native.start_handshake()
        await self._run(self._stall_seconds)
        if not self._native.has_alpn():
            raise PeerError(f"does not speak {ALPN}")

    async def wait_for_request(self, seconds: float) -> bool:
        """Wait for a byte. False if the peer closed the connection instead."""
        self._native.start_peek()
        try:
            await self._run(seconds)
        except ConnectionResetError:
            return False
        return True

    async def send(self, buffers: Sequence[Buffer]) -> None:
        await self._run(self._stall_seconds, is_long=self._native.start_send(buffers))

    async def feed(self, inflow: accel.native.Inflow, tick: Callable[[], None] | None) -> None:
        await self._run(self._stall_seconds, tick, is_long=self._native.start_receive(inflow))

    def close(self) -> None:
        if (descriptor := self._native.fileno()) >= 0:
            trio.lowlevel.notify_closing(descriptor)
            self._native.close()

    async def _run(
        self, seconds: float, tick: Callable[[], None] | None = None, *, is_long: bool = False
    ) -> None:
        """Finish the job that has just been started."""
        self._calls += 1
        try:
            if self._calls % _CALLS_PER_YIELD:
                await trio.lowlevel.checkpoint_if_cancelled()
            else:
                await trio.lowlevel.checkpoint()
            while not is_long:
                step = self._native.step()
                if step == _DONE:
                    return
                if step == _NEEDS_INPUT:
                    await self._wait_readable(seconds)
                else:
                    is_long = True
            await self._wait_for_worker(seconds, tick)
        except BaseException:
            self.close()
            raise

    async def _wait_readable(self, seconds: float) -> None:
        with trio.move_on_after(seconds):
            try:
                await trio.lowlevel.wait_readable(self._native.fileno())
            except trio.ClosedResourceError:
                raise PeerError("the transport has stopped") from None
            return
        raise PeerError(f"no progress for {seconds:g} s")

    async def _wait_for_worker(self, seconds: float, tick: Callable[[], None] | None) -> None:
        native, left = self._native, seconds
        token = native.hand_over(self._workers.native)
        while True:
            await self._workers.waits.wait(token, min(left, TICK_SECONDS) if tick else left)
            if native.finished():
                return
            if tick:
                tick()
            if (left := seconds - native.stalled_seconds()) <= 0:
                raise PeerError(f"no progress for {seconds:g} s")
