"""The two kinds of plugin in the entry-point group `kvcached.storage`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import attrs
import trio

from kvcached.address import Address
from kvcached.block import BlockMeta, checksum, padded
from kvcached.wire.meta import pack_meta, unpack_meta


@attrs.frozen
class StorageSettings:
    """The one argument of a storage factory. A factory that cannot start raises `StartupError`."""

    capacity_bytes: int
    path: Path | None
    """`ssd_dir`, which exists and is locked for this daemon; or `ram_path`, if it is set."""
    options: Mapping[str, object] = attrs.field(factory=dict)
    """The config's `[kv.plugins.NAME]` table."""


@attrs.frozen
class Lease:
    """A block's place in RAM, lent for one operation. Nobody else moves or reuses it meanwhile."""

    meta: BlockMeta
    pages: memoryview
    """The block and its padding: whole pages, page-aligned if the RAM tier's buffer is."""
    offset: int = 0
    """Where `pages` starts in the RAM tier's buffer."""

    @property
    def data(self) -> memoryview:
        """Exactly the block's bytes."""
        return self.pages[: self.meta.size]


@attrs.frozen
class LeaseRun:
    """Several leases as columns, which cost the event loop far less than a `Lease` each."""

    metas: Sequence[bytes]
    """As `pack_meta` makes them."""
    pages: Sequence[memoryview]
    offsets: Sequence[int]

    @classmethod
    def of(cls, leases: Sequence[Lease]) -> Self:
        metas = [pack_meta(lease.meta) for lease in leases]
        return cls(metas, [lease.pages for lease in leases], [lease.offset for lease in leases])

    def leases(self) -> list[Lease]:
        return list(map(Lease, map(unpack_meta, self.metas), self.pages, self.offsets))

    def pick(self, positions: Sequence[int]) -> Self:
        """The run of the leases at these positions."""
        metas, pages, offsets = self.metas, self.pages, self.offsets
        return type(self)(
            [metas[at] for at in positions],
            [pages[at] for at in positions],
            [offsets[at] for at in positions],
        )


@attrs.frozen
class StoredBlock:
    """A block that an `SsdStorage` holds."""

    meta: BlockMeta
    location: int
    last_used_ns: int
    """Unix time, as far as it is known."""


class Listing(ABC):
    """`SsdStorage.recover` in steps that never block, so that the daemon can serve meanwhile.

    Its calls do not overlap each other. They may come before or during `run`, and beside any call
    but `write`. They can be cancelled at once, and raise `OSError` if the disk has failed.
    """

    @abstractmethod
    async def confirm(
        self, addresses: Sequence[tuple[bytes, int]], sizes: Sequence[int], locations: Sequence[int]
    ) -> list[bool]:
        """Whether each of these copies, which the index remembers, is really here."""

    @abstractmethod
    async def find_more(self) -> list[StoredBlock] | None:
        """Some of the copies that were not confirmed, or None after the last.

        `confirm` is not called again. After a call that did not return, it starts over.
        """


class RamStorage(ABC):
    """The memory of the RAM tier. The daemon decides what goes where in it."""

    @property
    @abstractmethod
    def buffer(self) -> memoryview:
        """`capacity_bytes` writable bytes that stay in place until `close`."""

    @property
    def fd(self) -> int | None:
        """A descriptor that maps `buffer` from offset 0. With None, clients are served by copy."""
        return None

    @property
    def numa_nodes(self) -> Mapping[int, range]:
        """The offsets of `buffer` that lie on each NUMA node, if that is known."""
        return {}

    def prefault(self, advance: Callable[[int], None]) -> None:  # noqa: B027
        """Do the slow part of getting the memory, keeping what it holds. Called once, before use.

        It may block, or raise `StartupError`. Call `advance` often, from any thread, with the bytes
        done since the last call. That raises if the daemon is stopping: let the exception out.
        """

    @abstractmethod
    def close(self) -> None:
        """Give the memory back, even if views of it still exist. Closing twice is fine."""


class SsdStorage(ABC):
    """A durable home for blocks. The daemon holds the cap and verifies every checksum.

    `write` gives each copy a *location*, an integer below 2**63 that the daemon hands back to name
    that copy. Two copies of one address never have the same location at the same time, so a late
    `delete` cannot remove a newer copy.

    Calls overlap freely, and happen only while `run` does. The daemon sets its own deadlines and
    cancels them only to stop; even then, none may return while the kernel can still touch a lease.
    `write`, `read` and `delete` raise `OSError` if the disk failed the whole batch. A disk that
    keeps doing so is taken out of service.
    """

    @property
    def fallbacks(self) -> Sequence[str]:
        """Short names of the slower paths in force, for the stats."""
        return ()

    def footprint(self, size: int) -> int:
        """The bytes of the cap that a block of `size` bytes takes."""
        return padded(size)

    @abstractmethod
    def recover(self, known: Iterable[StoredBlock]) -> Iterator[StoredBlock]:
        """Yield every block that is really here. Called once, before `run`; it may block.

        `known` is what the index remembers, which may be too much, too little or nothing. Yield
        those that still exist as they come, unchanged, and then the others. Two copies of one
        address may both be yielded.
        """

    def listing(self) -> Listing | None:
        """With one, `recover` is not called. With None, the daemon serves only after that."""
        return None

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Do background work until cancelled, which happens after every other call has ended."""
        task_status.started()
        await trio.sleep_forever()

    @abstractmethod
    async def write(self, leases: Sequence[Lease]) -> list[int | None]:
        """Store the blocks. For each, its location, or None if it failed and left nothing."""

    @abstractmethod
    async def read(self, batch: Sequence[tuple[Lease, int]]) -> list[bool]:
        """Fill each lease from that location. False for a copy that is missing or unreadable."""

    async def write_run(self, run: LeaseRun) -> list[int | None]:
        """What the daemon calls. Override it only to save the cost of `run.leases()`."""
        return await self.write(run.leases())

    async def read_run(self, run: LeaseRun, locations: Sequence[int]) -> list[int | None]:
        """What the daemon calls: `read`, then the `checksum` of each block that came, or None.

        Override it only to compute them in the same pass. Never do that on the event loop.
        """
        leases = run.leases()
        found = await self.read(list(zip(leases, locations, strict=True)))

        def checksums() -> list[int | None]:
            pairs = zip(leases, found, strict=True)
            return [checksum(lease.data) if is_found else None for lease, is_found in pairs]

        return await trio.to_thread.run_sync(checksums)

    @abstractmethod
    async def delete(self, batch: Sequence[tuple[Address, int]]) -> None:
        """Remove the copies at these locations. One that is already gone is no error."""

    @abstractmethod
    async def sync(self) -> None:
        """Make every finished `write` survive a power cut, or raise `OSError`."""

    async def probe(self) -> bool:
        """Test the disk, leaving nothing. Return False, once, if every copy so far is gone.

        Raise `OSError` if it cannot be used, which takes it out of service until a probe passes,
        or with ENOSPC if it is only full. If the disk has stalled, stall with it.
        """
        return True

    @abstractmethod
    def close(self) -> None:
        """Release what the factory opened, after `run` has ended. Closing twice is fine."""
