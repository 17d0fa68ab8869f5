"""One reliable-connected queue pair under trio."""

import contextlib
import math
import mmap
import secrets
from collections import deque
from collections.abc import Callable

import trio

from kvcached.errors import PeerError
from kvcached.libc import address_of
from kvcached.transports.rdma import bindings, raw
from kvcached.transports.rdma.device import Device, Region, VerbsError, verbs_errors
from kvcached.transports.rdma.windows import Window
from kvcached.wire.rdma import MESSAGE_BYTES, PairAddress

SLOTS = 8
"""Messages under way in each direction. A sender that outruns them is held back by the NIC."""
MAX_READS = 32
"""Also the most binds and invalidations under way: a pair that lends does not READ."""
MAX_CONNECTING = 16
# A receive's id is its slot.
_SEND_ID, _READ_ID, _BIND_ID, _INVALIDATE_ID = range(SLOTS, SLOTS + 4)
_RETRIES = 7
_RETRY_FOR_EVER = 7
_NOT_READY_PAUSE = 12  # 0.64 ms
_TO_RECEIVE = "STATE AV PATH_MTU DEST_QPN RQ_PSN MAX_DEST_RD_ATOMIC MIN_RNR_TIMER"
_TO_SEND = "STATE TIMEOUT RETRY_CNT RNR_RETRY SQ_PSN MAX_QP_RD_ATOMIC"
_connecting = trio.lowlevel.RunVar[trio.CapacityLimiter]("RDMA pairs that are connecting")


class Pair:
    """Used by one task at a time, which reaps its completions. After an error, only `close`.

    A lending pair lets its peer READ with the keys from `lend`. Any other pair refuses all
    one-sided access.
    """

    def __init__(
        self, device: Device, *, lending: bool, patience: float, slot_bytes: int = MESSAGE_BYTES
    ) -> None:
        self.device = device
        self.patience = patience
        """How long a wait may see no completion."""
        self.waiting_since = 0.0
        self.reads_posted = 0
        self.reads_done = 0
        self._verbs = verbs = device.verbs
        self._lending = lending
        self._slot_bytes = slot_bytes
        self._sends_posted = 0
        self._sends_done = 0
        self._arrived: deque[tuple[int, int]] = deque()
        self._armed = False
        self._lent: deque[Window] = deque()
        """The bound windows, oldest first."""
        self._revoked: deque[Window] = deque()
        """Those whose invalidation has not completed."""
        self._binding = 0
        with verbs_errors(), contextlib.ExitStack() as stack:
            own = stack.enter_context
            self._slots = own(mmap.mmap(-1, 2 * SLOTS * slot_bytes))
            self._region = device.register(address_of(self._slots), len(self._slots))
            stack.callback(self._region.close)
            self._channel, self._fd = bindings.open_channel(device.context)
            own(self._channel)
            self._queue = own(
                verbs.CQ(device.context, 2 * SLOTS + MAX_READS, None, self._channel, 0)
            )
            sizes = verbs.QPCap(max_send_wr=SLOTS + MAX_READS, max_recv_wr=SLOTS)
            shape = verbs.QPInitAttr(verbs.IBV_QPT_RC, scq=self._queue, rcq=self._queue, cap=sizes)
            self._pair = own(verbs.QP(device.domain, shape))
            stack.callback(self._destroy_windows)

            # pyverbs leaks a request unless it is closed, and is slow to make one: reuse these.
            self._range = own(verbs.SGE(0, 0, 0))
            self._request = verbs.SendWR(num_sge=1, sg=[self._range])
            self._request.close()  # Frees its copy of the range; it is about to share ours.
            self._request.sg_list = self._range
            self._bind = own(verbs.SendWR(_BIND_ID, verbs.IBV_WR_BIND_MW))
            self._invalidate = own(verbs.SendWR(_INVALIDATE_ID, verbs.IBV_WR_LOCAL_INV))
            self._receives = []
            for slot in range(SLOTS):
                self._aim(self._region, self._region.address + slot * slot_bytes, slot_bytes)
                self._receives.append(own(verbs.RecvWR(slot, 1, [self._range])))

            port = device.port
            self.address = PairAddress(
                gid=port.gid,
                lid=port.lid,
                infiniband=port.kind == "InfiniBand",
                mtu=port.mtu,
                read_depth=device.read_depth,
                number=self._pair.qp_num,
                first_packet=secrets.randbits(24),
            )
            self._resources: contextlib.ExitStack | None = stack.pop_all()
        device.pairs += 1

    async def connect(self, remote: PairAddress) -> None:
        """On RoCE the kernel waits up to a second for the remote GID, so a thread does this.

        Once begun it ends before it returns.
        """
        try:
            limiter = _connecting.get()
        except LookupError:
            _connecting.set(limiter := trio.CapacityLimiter(MAX_CONNECTING))
        await trio.to_thread.run_sync(self._prepare(remote), limiter=limiter)

    def connect_to_itself(self) -> None:
        self._prepare(self.address)()

    def _prepare(self, remote: PairAddress) -> Callable[[], None]:
        """Do the quick part of connecting, and return the rest."""
        verbs, local, options = self._verbs, self.address, self.device.options
        if remote.infiniband != local.infiniband:
            raise VerbsError("one node is on InfiniBand and the other on RoCE")
        port = self.device.port
        with verbs_errors():
            route = verbs.GlobalRoute(
                dgid=verbs.GID(remote.gid.exploded),
                sgid_index=port.gid_index,
                hop_limit=64,
                traffic_class=options.traffic_class,
            )
            same_subnet = local.infiniband and remote.gid.packed[:8] == local.gid.packed[:8]
            wanted = verbs.QPAttr(port_num=port.number, path_mtu=min(local.mtu, remote.mtu))
            wanted.ah_attr = verbs.AHAttr(
                dlid=remote.lid,
                sl=options.service_level,
                is_global=int(not same_subnet),
                port_num=port.number,
                gr=route,
            )
            wanted.qp_access_flags = verbs.IBV_ACCESS_REMOTE_READ if self._lending else 0
            wanted.pkey_index = options.pkey_index
            wanted.dest_qp_num = remote.number
            wanted.sq_psn, wanted.rq_psn = local.first_packet, remote.first_packet
            depth = min(local.read_depth, remote.read_depth)
            wanted.max_rd_atomic = wanted.max_dest_rd_atomic = depth
            wanted.retry_cnt, wanted.rnr_retry = _RETRIES, _RETRY_FOR_EVER
            wanted.min_rnr_timer = _NOT_READY_PAUSE
            # The NIC waits 4.096 us * 2**timeout a try, and should give up before we do.
            tries = max(self.patience / 2, 0.1) / (_RETRIES + 1) / 4.096e-6
            wanted.timeout = min(int(math.log2(tries)), 20)
            self._pair.to_init(wanted)
            for receive in self._receives:
                self._pair.post_recv(receive)

        def finish() -> None:
            for state, fields in (verbs.IBV_QPS_RTR, _TO_RECEIVE), (verbs.IBV_QPS_RTS, _TO_SEND):
                wanted.qp_state = state
                mask = sum(getattr(verbs, f"IBV_QP_{field}") for field in fields.split())
                with verbs_errors():
                    raw.modify_pair(self._pair, wanted, mask)

        return finish

    async def lend(self, address: int, length: int) -> int:
        """A key with which the peer can read this part of the arena, once a later message has come.

        It works until `revoke` or `close`.
        """
        assert self._lending
        verbs, arena, windows = self._verbs, self.device.arena, self.device.windows
        if not windows:
            return arena.remote_key
        await self._wait_for_window_room()
        with verbs_errors():
            self._lent.append(window := windows.take())
            reach = verbs.MWBindInfo(arena.handle, address, length, verbs.IBV_ACCESS_REMOTE_READ)
            self._bind.set_bind_wr(window.handle, reach)
            self._pair.post_send(self._bind)
        self._binding += 1
        window.key.value = self._bind.rkey
        return int(window.key.value)

    async def revoke(self, count: int) -> None:
        """Start to revoke the oldest keys from `lend`. `await_revocations` sees that to its end."""
        for _ in range(count if self.device.windows else 0):
            await self._wait_for_window_room()
            self._revoked.append(self._lent.popleft())
            # In C this field is also `invalidate_rkey`.
            self._invalidate.imm_data = self._revoked[-1].key.value
            with verbs_errors():
                self._pair.post_send(self._invalidate)

    async def await_revocations(self) -> None:
        while self._revoked:
            await self.wait()

    async def send(self, message: bytes) -> None:
        """Queue a message. It does not wait for the delivery."""
        while self._sends_posted - self._sends_done == SLOTS:
            await self.wait()
        assert len(message) <= self._slot_bytes
        start = (SLOTS + self._sends_posted % SLOTS) * self._slot_bytes
        self._slots[start : start + len(message)] = message
        await self.send_from(self._region, self._region.address + start, len(message))

    async def send_from(self, region: Region, address: int, length: int) -> None:
        """Queue registered memory as a message, without copying it."""
        while self._sends_posted - self._sends_done == SLOTS:
            await self.wait()
        self._aim(region, address, length)
        self._post(_SEND_ID, self._verbs.IBV_WR_SEND)
        self._sends_posted += 1

    @property
    def can_read(self) -> bool:
        return self.reads_posted - self.reads_done < MAX_READS

    def read(self, region: Region, address: int, length: int, source: int, key: int) -> None:
        """Start to fill `address` from the peer's `source`. READs finish in the order posted."""
        self._aim(region, address, length)
        self._request.set_wr_rdma(key, source)
        self._post(_READ_ID, self._verbs.IBV_WR_RDMA_READ)
        self.reads_posted += 1

    def take(self) -> bytes | None:
        """The oldest message that `wait` has seen arrive."""
        if not self._arrived:
            return None
        slot, length = self._arrived.popleft()
        start = slot * self._slot_bytes
        message = self._slots[start : start + length]
        with verbs_errors():
            self._pair.post_recv(self._receives[slot])
        return message

    async def receive(self, patience: float | None = None) -> bytes:
        while (message := self.take()) is None:
            await self.wait(patience)
        return message

    async def wait(self, patience: float | None = None) -> None:
        """Sleep until something completes."""
        patience = self.patience if patience is None else patience
        self.waiting_since = trio.current_time()
        with verbs_errors():
            if self._reap():
                await trio.lowlevel.checkpoint()
                return
            with trio.move_on_after(patience):
                while True:
                    if self._armed:
                        await trio.lowlevel.wait_readable(self._fd)
                        self._channel.get_cq_event(self._queue)
                        self._queue.ack_events(1)
                    else:
                        self._queue.req_notify()
                    self._armed = not self._armed
                    # What completed just before the arming raises no event.
                    if self._reap():
                        return
            if not self._reap():
                raise PeerError(f"the RDMA pair was silent for {patience:g} s")

    def close(self) -> None:
        """Destroy the pair, after which the NIC touches no memory for it. Twice is fine."""
        if self._resources is not None:
            resources, self._resources = self._resources, None
            self.device.pairs -= 1
            resources.close()

    def _destroy_windows(self) -> None:
        """A device may refuse to destroy a pair that has windows, so they go first."""
        if self.device.windows and (self._lent or self._revoked):
            verbs = self._verbs
            with contextlib.suppress(verbs.PyverbsError):
                self._pair.modify(verbs.QPAttr(qp_state=verbs.IBV_QPS_ERR), verbs.IBV_QP_STATE)
            for windows in self._lent, self._revoked:
                while windows:
                    self.device.windows.give_back(windows.pop(), is_unbound=False)

    async def _wait_for_window_room(self) -> None:
        while self._binding + len(self._revoked) >= MAX_READS:
            await self.wait()

    def _aim(self, region: Region, address: int, length: int) -> None:
        self._range.addr, self._range.length, self._range.lkey = address, length, region.local_key

    def _post(self, request_id: int, opcode: int) -> None:
        self._request.wr_id, self._request.opcode = request_id, opcode
        with verbs_errors():
            self._pair.post_send(self._request)

    def _reap(self) -> bool:
        _, completions = self._queue.poll(2 * SLOTS + MAX_READS)
        for completion in completions:
            if completion.status != self._verbs.IBV_WC_SUCCESS:
                reason = self._verbs.cqe_status_to_str(completion.status)
                raise VerbsError(f"the RDMA pair failed: {reason}")
            if completion.wr_id == _READ_ID:
                self.reads_done += 1
            elif completion.wr_id == _SEND_ID:
                self._sends_done += 1
            elif completion.wr_id == _BIND_ID:
                self._binding -= 1
            elif completion.wr_id == _INVALIDATE_ID:
                assert self.device.windows
                self.device.windows.give_back(self._revoked.popleft(), is_unbound=True)
            else:
                self._arrived.append((completion.wr_id, completion.byte_len))
        return bool(completions)
