"""GPUDirect: a peer's blocks land in a dma-buf, and are verified there."""

import mmap
from collections.abc import Callable, Mapping

from xxhash import xxh3_64

from kvcached.abc import Address, BlockMeta
from kvcached.transports.rdma.device import Device
from kvcached.transports.rdma.pair import SLOTS, Pair

_PIECE_BYTES = 256 << 10


class DmaBufTarget:
    """A `Target` for blocks of `size` bytes, each at its offset. Raises `VerbsError` if refused.

    The CPU cannot read a GPU's memory, so the NIC sends each landed block back to itself, into
    host memory, and the checksum is taken over that: over what the buffer really holds.
    """

    def __init__(
        self,
        device: Device,
        fd: int,
        offsets: Mapping[Address, int],
        size: int,
        admit: Callable[[BlockMeta], bool],
        patience: float,
    ) -> None:
        self.verified: list[BlockMeta] = []
        self._offsets = dict(offsets)
        self._size = size
        self._admit = admit
        self._start = min(offsets.values()) // mmap.PAGESIZE * mmap.PAGESIZE
        self.region = device.register_dmabuf(
            fd, self._start, max(offsets.values()) + size - self._start
        )
        self._mirror: Pair | None = None
        try:
            self._mirror = Pair(device, lending=False, patience=patience, slot_bytes=_PIECE_BYTES)
            self._mirror.connect_to_itself()
        except BaseException:
            self.close()
            raise

    def reserve(self, meta: BlockMeta) -> tuple[BlockMeta, int] | None:
        if meta.size != self._size or meta.address not in self._offsets or not self._admit(meta):
            return None
        # Each place is filled once, so nothing overwrites a block that has been verified.
        return meta, self._offsets.pop(meta.address)

    def locate(self, room: tuple[BlockMeta, int]) -> int:
        return self.region.address + room[1] - self._start

    async def hash(self, rooms: list[tuple[BlockMeta, int]]) -> list[tuple[BlockMeta, int]]:
        return rooms

    async def commit(self, room: tuple[BlockMeta, int]) -> bool:
        assert self._mirror is not None
        address, digest = self.locate(room), xxh3_64()
        pieces = range(0, self._size, _PIECE_BYTES)
        for index in range(len(pieces) + SLOTS):
            if index >= SLOTS:
                digest.update(await self._mirror.receive())
            if index < len(pieces):
                length = min(_PIECE_BYTES, self._size - pieces[index])
                await self._mirror.send_from(self.region, address + pieces[index], length)
        intact = digest.intdigest() == room[0].checksum
        if intact:
            self.verified.append(room[0])
        return intact

    def abort(self, room: tuple[BlockMeta, int]) -> None:
        pass

    def close(self) -> None:
        """After this the NIC can reach no byte of the buffer."""
        if self._mirror is not None:
            self._mirror.close()
        self.region.close()
