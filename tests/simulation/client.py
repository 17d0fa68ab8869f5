"""What a client does, and what it tells the model."""

from typing import NamedTuple

import trio

from kvcached.address import Address
from kvcached.block import PAGE_BYTES, checksum
from kvcached.proto import kv_pb2
from kvcached.services.api.grpc.rpc import Caller
from kvcached.services.api.grpc.transfers import Transfers
from kvcached.wire import local
from kvcached.wire.selector import Selector
from kvcached.wire.table import ENTRY, IN_RAM
from tests.simulation.model import Clear
from tests.simulation.session import LONGEST_CALL_SECONDS, Gone, Session
from tests.simulation.world import Broken

_STALL_SECONDS = 2.0
# A retention is recorded by the wall clock, and ends by the monotonic one.
_RETENTION_SLACK_SECONDS = 0.01


class _Piece(NamedTuple):
    ticket: int
    offsets: list
    versions: list


class Client:
    def __init__(self, world, model, machine, faults=()):
        self.machine = machine
        self._world = world
        self._model = model
        self._faults = faults
        self._session = None

    async def do(self, action, *args):
        """Connect if need be, and act. Returns None if the daemon or the client died meanwhile."""
        try:
            if not (self._session and self._session.is_open):
                self.close()
                self._session = Session(await self.machine.serving())
                await self._session.connect()
            shown = " ".join(_describe(each) for each in args)
            self._world.note(f"{self.machine.name} begins {action.__name__} {shown}")
            result = await action(self, *args)
        except Gone:
            self.close()
            return None
        self._world.note(f"{self.machine.name} ends {action.__name__} {shown}: {result}")
        return result

    def close(self):
        if self._session:
            self._session.close()
            self._session = None

    async def put(self, blocks, parent=None, split=None):
        """In one piece, or in two whose reservations overlap. Returns how many blocks are held."""
        first = await self._reserve(blocks[:split], parent)
        pieces = [first]
        if split and blocks[split:] and len(first.offsets) == split:
            pieces.append(
                await self._reserve(blocks[split:], blocks[split - 1].digest, first.ticket)
            )
            self._world.reached("put in pieces")
        return sum([await self._commit(piece) for piece in pieces if piece.ticket])

    async def read(self, blocks, layer=None, seconds=5.0, *, is_view=False, past_misses=False):
        """Through the daemon, which pins the blocks. Returns the count of hits."""
        hits = position = 0
        while position < len(blocks):
            rest, clears = blocks[position:], list(self._model.clears[self.machine])
            request = local.Pin(
                _digests(rest), layer or 0, layer is None, past_misses, is_view, seconds
            )
            flips = self.machine.arena_flips
            pinned = await self._call(request, seconds)
            if isinstance(pinned, local.Failed) or not pinned.places:
                break
            self._world.reached("read out of time", pinned.is_late and seconds > 0)
            found = [(b, place) for b, place in zip(rest, pinned.places, strict=False) if place[2]]
            if found:
                await self._dawdle("a pin")
                for block, (_, offset, size) in found if flips == self.machine.arena_flips else ():
                    self._check(block, layer, offset, size, clears)
                self._world.reached("pinned read after a crash", self._session.process.is_dead)
                self._session.send(local.Release(pinned.ticket))
                self._report([place[0] for _, place in found], len(rest) - len(found))
            hits, position = hits + len(found), position + len(pinned.places)
            if pinned.is_late or (hits < position and not past_misses):
                break
        self._world.reached("pinned hit", hits)
        self._world.reached("miss", len(blocks) - hits)
        return hits

    async def view(self, blocks):
        return await self.read(blocks, is_view=True)

    async def get(self, blocks, layer, seconds):
        return await self.read(blocks, layer, seconds, past_misses=True)

    async def get_unpinned(self, blocks, layer):
        """Through the shared table, with the client library's reader."""
        session, clears = self._session, list(self._model.clears[self.machine])
        out, run = [None] * len(blocks), []
        if table := session.mapping.direct_table:
            table.read(_digests(blocks), 0, layer or 0, layer is None, out, run)
        for block, data in zip(blocks, out[: len(run)], strict=False):
            self._model.check_read(session.process, block, layer, data, clears)
        self._world.reached("unpinned hit", len(run))
        self._report(run, len(blocks) - len(run))
        return len(run)

    async def get_slowly(self, blocks):
        """As `get_unpinned`, by a thread that loses the processor between lookup and copy."""
        session, clears, run = self._session, list(self._model.clears[self.machine]), []
        if table := session.mapping.direct_table:
            table.match(_digests(blocks), 0, run)

        def entry(number):
            offset = session.layout.entries_offset + number * ENTRY.size
            return ENTRY.unpack(session.table_bytes(ENTRY.size, offset))

        entries = [entry(number) for number in run]
        await trio.sleep(self._world.pick(0.001, 0.05, 0.3))
        if session.process.is_dead or not session.mapping.is_current():
            raise Gone
        for block, number, before in zip(blocks, run, entries, strict=False):
            generation, _, _, _, size, tiers, page, _ = before
            if entry(number)[0] != generation:
                self._world.reached("unpinned read overtaken")
            elif tiers & IN_RAM:
                self._check(block, None, page * PAGE_BYTES, size, clears)

    async def match(self, blocks):
        return len((await self._call(local.Match(_digests(blocks), 0))).values)

    async def prefetch(self, blocks):
        self._session.send(local.Prefetch(_digests(blocks), 0))

    async def report_gpu(self, blocks, is_held):
        await self._call(local.GpuReport(_digests(blocks), 0, blocks[0].size, is_held))

    async def flush(self):
        process = self._session.process
        held = dict(process.held)
        is_done = await self._succeeds("flush", local.Flush(_STALL_SECONDS))
        if is_done and self.machine.keeps_what_it_saves:
            self._model.promise(self._model.flushed, process, held)
        return is_done

    async def retain(self, blocks, seconds):
        process, model, upsets = (
            self._session.process,
            self._model,
            self._model.upsets[self.machine],
        )
        held = {digest: process.held.get(digest) for digest in _digests(blocks)}
        until = trio.current_time() + seconds - _RETENTION_SLACK_SECONDS
        reply = await self._call_long(local.Retain(_STALL_SECONDS, _digests(blocks), 0, seconds))
        if isinstance(reply, local.Failed):
            return self._world.reached("retain refused")
        self._world.reached("retained", reply.count)
        if model.upsets[self.machine] == upsets and not self.machine.releases_in_flight:
            kept = {digest: token for digest, token in list(held.items())[: reply.count] if token}
            model.promise(model.retained, process, kept, until)
        return reply.count

    async def release(self, blocks):
        self._model.forget_retentions(self.machine)
        self.machine.releases_in_flight += 1
        try:
            request = local.EndRetention(_STALL_SECONDS, _digests(blocks), 0)
            self._world.reached("released", (await self._call_long(request)).count)
        finally:
            self.machine.releases_in_flight -= 1
            self._model.forget_retentions(self.machine)

    async def clear(self, model, salt=None):
        finish = self._begin_clear(model, salt)
        if is_done := await self._succeeds("clear", _clear_request(model, salt, cluster=False)):
            finish(self._session.process)
        return is_done

    async def clear_cluster(self, model, machines, salt=None):
        finish, processes = self._begin_clear(model, salt), {m.name: m.process for m in machines}
        reply = await self._call_long(_clear_request(model, salt, cluster=True))
        rows = [] if isinstance(reply, local.Failed) else reply.stats["nodes"]
        done = sorted(row["node_id"] for row in rows if not row["problem"])
        for name in done:
            finish(processes[name])
        self._world.reached("peer cleared", len(set(done) - {self.machine.name}))
        return done

    async def transfer(self, block, other, is_push):
        """gRPC's `Push` or `Pull`, by a caller that may give up."""
        process, address = self._session.process, Address(block.digest).pack()
        transfers, done = Transfers(process.node.cache), trio.Event()
        caller, endpoint = Caller(True, False), str(other.config.kv.quic_listen)
        seconds = self._world.pick(0.002, 0.1, 10)

        async def call():
            try:
                with trio.move_on_after(seconds):
                    if is_push:
                        spec = kv_pb2.PushSpec(prefix_hash=address, target_endpoint=endpoint)
                        await transfers.push(spec, caller)
                    else:
                        spec = kv_pb2.PullSpec(prefix_hash=address, source_endpoint=endpoint)
                        await transfers.pull(spec, caller)
            finally:
                done.set()

        process.calls.send_nowait(call)
        with trio.move_on_after(0.2):
            await done.wait()

    async def drain(self, seconds, for_restart):
        deadline, report = trio.current_time() + seconds + 1, {"number": 0, "is_over": False}
        while not report["is_over"]:
            if trio.current_time() > deadline:
                return self._world.fail(Broken.HANG, f"{self.machine.name} drains on and on")
            reply = await self._session.call(local.Drain(report["number"], seconds, for_restart), 1)
            if isinstance(reply, local.Failed):
                return None  # Another is running.
            report = reply.stats
        amounts = [report["to_peers"], report["to_objects"], *report["unplaced"].values()]
        counts = [amount["blocks"] for amount in amounts]
        if min(counts) < 0 or sum(counts) != report["wanted"]["blocks"]:
            self._world.fail(Broken.ERROR, f"a drain's report does not add up: {report}")
        self._world.reached("drained to a peer", counts[0])
        self._world.reached("drained to objects", counts[1])
        self._world.reached("retention passed on", report["retained_prefixes_kept"])
        return counts

    async def save(self, blocks):
        """Into the object tier, by a caller that may give up."""
        process, done = self._session.process, trio.Event()
        tiers, seconds = process.node.tiers, self._world.pick(0.002, 0.1, 10)
        catalog = tiers.store.catalog
        tokens = [
            catalog.tokens[b] for digest in _digests(blocks) if (b := catalog.find(digest, 0))
        ]

        async def call():
            try:
                with trio.move_on_after(seconds):
                    self._world.reached("saved as objects", len(await tiers.objects.save(tokens)))
            finally:
                done.set()

        process.calls.send_nowait(call)
        with trio.move_on_after(0.2):
            await done.wait()

    async def _reserve(self, blocks, parent, follows=0):
        scope, layers, sizes = blocks[0].scope.pack(), blocks[0].layers, [b.size for b in blocks]
        request = local.Reserve(scope, _digests(blocks), sizes, 0, layers, parent, follows)
        reserved = await self._call(request)
        if isinstance(reserved, local.Failed):
            return _Piece(0, [], [])
        self._world.reached("put with too little room", len(reserved.offsets) < len(blocks))
        versions = [
            None if offset == local.HELD else self._model.new_version(block, self._session.process)
            for block, offset in zip(blocks, reserved.offsets, strict=False)
        ]
        return _Piece(reserved.ticket, reserved.offsets, versions)

    async def _commit(self, piece):
        arena = self._session.mapping.arena
        copies = [(at, v.data) for at, v in zip(piece.offsets, piece.versions, strict=True) if v]
        for offset, data in copies:
            arena[offset : offset + len(data) // 2] = data[: len(data) // 2]
        await self._dawdle("a reservation")
        for offset, data in copies:
            arena[offset : offset + len(data)] = data
        for version in filter(None, piece.versions):
            version.is_committed = self._session.is_open
        checksums = [checksum(version.data) if version else 0 for version in piece.versions]
        return (await self._call(local.Commit(piece.ticket, checksums))).count

    def _begin_clear(self, model, salt):
        machine, began = self.machine, self._model.now()
        offsets = machine.clock_offsets_ns
        first, true_ns = len(offsets) - 1, machine.wall_ns() - offsets[-1]

        def finish(process):
            clear = Clear(model, salt, process, began, true_ns + min(offsets[first:]))
            self._model.clears[process.machine].append(clear)

        return finish

    def _check(self, block, layer, offset, size, clears):
        data = bytes(self._session.mapping.arena[offset : offset + size])
        self._model.check_read(self._session.process, block, layer, data, clears)

    def _report(self, run, missing):
        self._session.mapping.touch(run)
        self._session.send(local.Uses([(local.GET, run, missing, 0, 0.001)]))

    async def _succeeds(self, name, request):
        is_done = isinstance(await self._call_long(request), local.Done)
        self._world.reached(f"{name} {'done' if is_done else 'failed'}")
        return is_done

    async def _call_long(self, request):
        return await self._session.call(request, LONGEST_CALL_SECONDS)

    async def _call(self, request, seconds=0):
        if self._suffers("client dies in a request", 0.02):
            self._session.send(request)
            raise Gone
        reply = await self._session.call(request, seconds)
        if isinstance(reply, local.Failed) and reply.fault is not local.Fault.UNAVAILABLE:
            self._world.fail(Broken.ERROR, f"{type(request).__name__} failed: {reply.text}")
            raise Gone
        return reply

    async def _dawdle(self, holding):
        if self._suffers(f"client dies with {holding}", 0.05):
            raise Gone
        if self._suffers(f"socket breaks under {holding}", 0.05):
            self._session.hang_up()
        elif not self._suffers(f"client stalls with {holding}", 0.12):
            return
        await trio.sleep(self._world.pick(0.01, 0.2, 1.5))

    def _suffers(self, fault, probability):
        if fault in self._faults and self._world.chance(probability):
            self._world.struck(fault, self.machine.name)
            return True
        return False


def _clear_request(model, salt, *, cluster):
    if salt is None:
        return (local.ClearCluster if cluster else local.Clear)(_STALL_SECONDS, model)
    kind = local.ClearClusterByField if cluster else local.ClearByField
    return kind(_STALL_SECONDS, *Selector.of(model, "salt", salt))


def _digests(blocks):
    return [block.digest for block in blocks]


def _describe(argument):
    if isinstance(argument, list):
        return ",".join(map(_describe, argument))
    if isinstance(argument, bytes):
        return argument[:4].hex()
    return str(getattr(argument, "label", None) or getattr(argument, "name", argument))
