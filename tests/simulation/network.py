"""A stream engine on a faulty network. The real peer protocol and frame codec run above it."""

import math
from collections import defaultdict

import trio

from kvcached.errors import PeerError
from kvcached.services.runtime.pulse import Pulse
from kvcached.transports.engine import ALPN, Engine, Retry, Stream
from kvcached.wire.frame import PREFIX_BYTES
from tests.simulation.world import PROCESS


class Network:
    def __init__(self, world):
        self.world = world
        self.listeners = {}
        self.streams = {}
        """Those not yet ended, as an ordered set."""
        self.cut_until = defaultdict(lambda: -math.inf)
        """For the hosts at the two ends of one direction."""
        self.odds = {}
        self.latency_seconds = world.pick(0.0001, 0.005, 0.05)
        self.window_bytes = world.pick(1 << 20, 1 << 20, 6000)

    def strikes(self, fault, host):
        probability, until = self.odds.get(fault, (0, -math.inf))
        if trio.current_time() < until and self.world.chance(probability):
            self.world.struck(fault, host)
            return True
        return False

    def heal(self):
        self.odds.clear()
        self.cut_until.clear()

    def drop(self, process, *, is_noticed):
        """End a dead process's streams. Unless `is_noticed`, their other ends just hear nothing."""
        for stream in list(self.streams):
            if stream.process is process:
                stream.end(is_reset=is_noticed)


class _Pipe:
    """One direction of a stream."""

    def __init__(self, route):
        self.route = route
        self.data = bytearray()
        self.arrives_at = -math.inf
        self.is_finished = self.is_reset = False
        self.changed = Pulse()


class _Stream(Stream):
    alpn = ALPN
    early = False

    def __init__(self, engine, remote, incoming, outgoing):
        self.remote = remote
        self.process = engine.process
        self.frame_blocks = self.process.machine.world.frame_blocks
        self.may_ask_for_retry = False
        self._network = engine.network
        self._stall_seconds = engine.settings.stall_seconds
        self._incoming, self._outgoing = incoming, outgoing
        self._network.streams[self] = None

    async def send(self, buffers, *, finish=False):
        network, pipe = self._network, self._outgoing
        await trio.lowlevel.checkpoint_if_cancelled()
        self._disturb()
        for buffer in buffers:
            # A lease is read only when its turn comes, as a real engine would.
            give_up_at = trio.current_time() + self._stall_seconds
            while len(pipe.data) >= network.window_bytes:
                await self._wait(pipe, math.inf, give_up_at)
            self._check(pipe)
            if not pipe.data and pipe.arrives_at < math.inf:
                delay = network.latency_seconds * network.world.dice.random()
                pipe.arrives_at = max(pipe.arrives_at, trio.current_time() + delay)
            pipe.data += self._carried(buffer)
            pipe.changed.fire()
        pipe.is_finished = finish

    async def receive_into(self, buffers):
        pipe = self._incoming
        await trio.lowlevel.checkpoint_if_cancelled()
        for buffer in buffers:
            give_up_at = trio.current_time() + self._stall_seconds
            while buffer:
                self._check(pipe)
                ready_at = max(pipe.arrives_at, self._network.cut_until[pipe.route])
                if not pipe.data and pipe.is_finished:
                    raise PeerError("the stream ended early")
                if not pipe.data or ready_at > trio.current_time():
                    await self._wait(pipe, ready_at if pipe.data else math.inf, give_up_at)
                    continue
                count = min(len(buffer), len(pipe.data))
                buffer[:count] = pipe.data[:count]
                del pipe.data[:count]
                buffer = buffer[count:]
                pipe.changed.fire()
                give_up_at = trio.current_time() + self._stall_seconds
        may_ask, self.may_ask_for_retry = self.may_ask_for_retry, False
        if may_ask and self._network.strikes("repeated request", pipe.route[1]):
            raise Retry("a pooled connection was reset")

    async def confirm(self):
        pass

    def close(self):
        self.end(is_reset=False)

    def abort(self):
        self.end(is_reset=True)

    def end(self, *, is_reset):
        if self in self._network.streams:
            del self._network.streams[self]
            is_cut_off = trio.current_time() < self._network.cut_until[self._outgoing.route]
            if is_reset and not is_cut_off:
                self._reset()

    def _reset(self):
        for pipe in (self._incoming, self._outgoing):
            pipe.is_reset = True
            pipe.changed.fire()

    def _disturb(self):
        network, host = self._network, self._outgoing.route[0]
        if not network.odds:
            return
        if network.strikes("reset stream", host):
            self._reset()
        elif network.strikes("dropped frame", host):
            self._outgoing.arrives_at = math.inf
        elif network.strikes("delayed frame", host):
            delay = 1.2 * self._stall_seconds * network.world.dice.random()
            self._outgoing.arrives_at = max(self._outgoing.arrives_at, trio.current_time() + delay)

    def _carried(self, buffer):
        """Damage hits a block's bytes or a frame's prefix. Headers rely on TLS: see the docs."""
        is_block = isinstance(buffer, memoryview)
        fault = "damaged block in flight" if is_block else "damaged frame"
        if not (self._network.odds and self._network.strikes(fault, self._outgoing.route[0])):
            return buffer
        damaged, dice = bytearray(buffer), self._network.world.dice
        damaged[dice.randrange(len(damaged) if is_block else PREFIX_BYTES)] ^= 1 << dice.randrange(
            8
        )
        return damaged

    def _check(self, pipe):
        if pipe.is_reset or self.process.is_dead:
            raise PeerError("the stream was reset")

    async def _wait(self, pipe, until, give_up_at):
        self._check(pipe)
        if trio.current_time() >= give_up_at:
            if trio.current_time() < self._network.cut_until[pipe.route]:
                self._network.world.struck("partition", " to ".join(pipe.route))
            raise PeerError("the stream stalled")
        with trio.move_on_at(min(until, give_up_at)):
            await pipe.changed.wait()


class SimulatedEngine(Engine):
    name = "simulated"

    def __init__(self, settings):
        self.settings = settings
        self.process = PROCESS.get()
        self.network = self.process.machine.network
        self._arrivals, self._accepted = trio.open_memory_channel(math.inf)

    async def run(self, *, task_status=trio.TASK_STATUS_IGNORED):
        listen = self.settings.listen
        self.network.listeners[listen] = self
        try:
            task_status.started(listen)
            await trio.sleep_forever()
        finally:
            del self.network.listeners[listen]
            while self._accepted.statistics().current_buffer_used:
                self._accepted.receive_nowait().abort()

    async def accept(self):
        return await self._accepted.receive()

    async def open(self, peer, *, early=False, bulk=False):
        await trio.lowlevel.checkpoint_if_cancelled()
        here, other = self.settings.listen, self.network.listeners.get(peer)
        if self.process.is_dead or other is None or other.process.is_dead:
            if self.network.world.chance(0.3):
                await trio.sleep(self.settings.stall_seconds)
            raise PeerError("nothing listens there")
        there, back = _Pipe((here.host, peer.host)), _Pipe((peer.host, here.host))
        other._arrivals.send_nowait(_Stream(other, here, there, back))
        stream = _Stream(self, peer, back, there)
        stream.may_ask_for_retry = True
        return stream

    def disconnect(self, peer):
        pass

    def renew(self, credentials):
        pass
