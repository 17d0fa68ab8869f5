"""The pairs that other nodes ask this one for."""

import logging
from collections import Counter
from collections.abc import Sequence

import trio

from kvcached.abc import BlockHost
from kvcached.errors import FormatError, PeerError
from kvcached.transports.peer import PeerTransport
from kvcached.transports.rdma import ports
from kvcached.transports.rdma.device import Device
from kvcached.transports.rdma.lender import serve_fetch
from kvcached.transports.rdma.pair import Pair
from kvcached.transports.rdma.reader import ArenaTarget, Reader
from kvcached.wire import frame, rdma

log = logging.getLogger(__name__)

MAX_PAIRS = 1024
LIFE_SECONDS = 180.0
"""After this a pair takes no request, so its peer must show its certificate again."""


class Acceptor:
    """The `BlockHost` behind QUIC. It answers set-up messages and passes on all else."""

    def __init__(
        self,
        host: BlockHost,
        devices: Sequence[Device],
        quic: PeerTransport,
        nursery: trio.Nursery,
        traffic: Counter[str],
        stall_seconds: float,
    ) -> None:
        self.reserve, self.commit, self.abort = host.reserve, host.commit, host.abort
        self.lend = host.lend
        self._host = host
        self._devices = devices
        self._quic = quic
        self._nursery = nursery
        self._traffic = traffic
        self._stall_seconds = stall_seconds
        self._served: dict[int, trio.CancelScope] = {}

    async def answer(self, message: bytes) -> bytes:
        if not message.startswith(rdma.MAGIC):
            return await self._host.answer(message)
        request = rdma.decode_setup(message)
        if isinstance(request, rdma.Welcome):
            raise FormatError("a Welcome that nobody asked for")
        if earlier := self._served.pop(request.token, None):
            earlier.cancel()
        if isinstance(request, rdma.Goodbye):
            return b""
        try:
            return rdma.encode_setup(rdma.Welcome(await self._open(request)))
        except PeerError as error:
            # This is the error that reaches the caller with its reason.
            raise FormatError(f"{rdma.NO_PAIR}: {error}") from None

    async def _open(self, hello: rdma.Hello) -> rdma.PairAddress:
        if len(self._served) >= MAX_PAIRS:
            raise PeerError(f"{MAX_PAIRS} are in use")
        ours, theirs, renewals = [d.port for d in self._devices], hello.pair, self._quic.renewals
        at = ports.answering(ours, theirs.gid, theirs.infiniband, hello.token & 0xFF)
        pair = Pair(self._devices[at], lending=not hello.lending, patience=self._stall_seconds)
        # It counts, and a `Goodbye` ends it, while it is still connecting.
        scope = self._served[hello.token] = trio.CancelScope()
        try:
            await pair.connect(theirs)
        except BaseException:
            self._end(pair, hello, scope)
            raise
        self._nursery.start_soon(self._serve, pair, hello, scope, renewals)
        return pair.address

    def _end(self, pair: Pair, hello: rdma.Hello, scope: trio.CancelScope) -> None:
        pair.close()
        if self._served.get(hello.token) is scope:
            del self._served[hello.token]

    async def _serve(
        self, pair: Pair, hello: rdma.Hello, scope: trio.CancelScope, renewals: int
    ) -> None:
        """Whatever goes wrong ends only this pair."""
        end = trio.current_time() + LIFE_SECONDS
        try:
            with scope:
                while (left := end - trio.current_time()) > 0:
                    request, _ = rdma.decode(await pair.receive(left))
                    if renewals != self._quic.renewals:
                        await pair.send(
                            rdma.encode(frame.Refusal("our certificates or members changed"))
                        )
                        await trio.sleep(self._stall_seconds)  # Closing would drop that frame.
                        return
                    elif isinstance(request, frame.Fetch) and not hello.lending:
                        await serve_fetch(pair, request.addresses, self._host, self._traffic)
                    elif isinstance(request, frame.Push) and hello.lending:
                        target = ArenaTarget(pair.device, self._host)
                        await Reader(target, self._traffic).receive(pair)
                    else:
                        raise FormatError(f"this pair does not serve {type(request).__name__}")
        except (PeerError, FormatError) as error:
            log.debug("the RDMA pair from %s ended: %s", hello.pair.gid, error)
        except Exception:
            log.exception("a request from %s failed", hello.pair.gid)
        finally:
            self._end(pair, hello, scope)
