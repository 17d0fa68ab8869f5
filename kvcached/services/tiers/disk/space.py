"""The room on the drives: what each takes, the cap that follows, and where a new block goes."""

import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

import attrs
import trio

from kvcached.core.store import Store
from kvcached.services.tiers.disk.deleter import Deleter
from kvcached.services.tiers.disk.drives import Drive, Drives
from kvcached.stats import SsdState

logger = logging.getLogger(__name__)

_LOWERED_CAP_SECONDS = 30.0
# If deleting files makes no room this often in a row, the trouble is not the room.
_MAX_VAIN_LOWERINGS = 3
# Each scope goes round the drives by itself, or ranks that take turns would each stay on one.
_ROTATIONS = 64


@attrs.define(eq=False)
class Account:
    """One drive's writes in flight, and its cap while its file system has no more room."""

    drive: Drive
    deleter: Deleter
    blocks: int = 0
    ram_bytes: int = 0
    claimed_bytes: int = 0
    """What they will take on the drive."""
    cap_bytes: float = math.inf
    lowered_at: float = -math.inf
    vain_lowerings: int = 0


class Space:
    """`ssd_gib` caps the drives' total. None has a fixed share, so they may differ in size."""

    def __init__(self, store: Store, drives: Drives, accounts: Sequence[Account]) -> None:
        self._store = store
        self._drives = drives
        self._accounts = accounts
        self._turns = list(range(_ROTATIONS))

    def in_service(self) -> list[Account]:
        return [self._accounts[drive.number] for drive in self._drives.readable]

    def update_cap(self) -> None:
        """Set the store's cap to what the drives in service may hold now."""
        limit, now, accounts = self._store.limits.ssd_bytes, trio.current_time(), self.in_service()
        for account in accounts:
            if now > account.lowered_at + _LOWERED_CAP_SECONDS:
                account.cap_bytes = math.inf
        # Files that the store does not list still count, and so do those that cannot go yet.
        left = limit - sum(drive.offline_bytes for drive in self._drives)
        for account in self._accounts:
            if not account.drive.health.is_readable:
                left -= account.deleter.pending_bytes + account.claimed_bytes
        cap = (
            min(left, sum(account.cap_bytes for account in accounts))
            if self._drives.writable
            else limit
        )
        self._store.ssd_cap_bytes = max(1, int(cap))

    def lift_caps(self) -> None:
        """Find out anew how much the file systems take. Someone may have made room."""
        for account in self._accounts:
            account.cap_bytes, account.vain_lowerings = math.inf, 0
        self.update_cap()

    def lower_cap(self, account: Account, cap_at_failure: float) -> bool:
        """Keep to what the full file system holds now, so that old blocks give way to new.

        Returns whether a write that has failed is worth another try under the cap.
        """
        if account.cap_bytes < cap_at_failure:
            return True  # Another write has just lowered it.
        if account.drive.health.state is not SsdState.FULL:
            # If it has been full before, a deletion probably made room before the probe came.
            return account.lowered_at > -math.inf
        if account.vain_lowerings == _MAX_VAIN_LOWERINGS:
            return False
        account.lowered_at, account.vain_lowerings = trio.current_time(), account.vain_lowerings + 1
        account.cap_bytes = min(account.cap_bytes, self._on_disk(account))
        self.update_cap()
        return True

    def place(
        self, scopes: Sequence[int], footprints: Sequence[int], busy_bytes: int, avoid: Drive | None
    ) -> dict[Account, list[int]]:
        """Deal blocks out to the drives in turn, so that any prefix is read from all at once.

        A drive loses its turn if it is full, or has `busy_bytes` in flight and others have not.
        """
        accounts = [self._accounts[drive.number] for drive in self._drives.writable]
        accounts = [account for account in accounts if account.drive is not avoid] or accounts
        if len(accounts) == 1:
            return {accounts[0]: list(range(len(footprints)))}
        rooms = {
            each: each.cap_bytes - self._on_disk(each) - each.claimed_bytes for each in accounts
        }
        placed, turns = defaultdict(list), self._turns
        for position, (scope, footprint) in enumerate(zip(scopes, footprints, strict=True)):
            roomy = [account for account in accounts if rooms[account] >= footprint]
            ready = [account for account in roomy if account.ram_bytes < busy_bytes] or roomy
            turns[scope % _ROTATIONS] = turn = turns[scope % _ROTATIONS] + 1
            account = ready[turn % len(ready)] if ready else max(accounts, key=rooms.__getitem__)
            rooms[account] -= footprint
            placed[account].append(position)
        return placed

    async def warn_if_short(self) -> None:
        """Once the blocks are listed: log each file system that lacks room for its equal share."""
        share = self._store.limits.ssd_bytes / len(self._accounts)
        folders: defaultdict[int, list[str]] = defaultdict(list)
        rooms: Counter[int] = Counter()

        async def measure(drive: Drive) -> None:
            with suppress(OSError):
                if drive.path:
                    device, free = await trio.to_thread.run_sync(
                        _free_space, drive.path, abandon_on_cancel=True
                    )
                    rooms.setdefault(device, free)
                    rooms[device] += self._on_disk(self._accounts[drive.number])
                    folders[device].append(str(drive.path))

        await self._drives.on_each(measure)
        for device, paths in folders.items():
            if rooms[device] < share * len(paths):
                logger.warning(
                    "%s has room for %d MiB of blocks, under the %d MiB that kv.ssd_gib gives it: "
                    "its file system will fill first. Free some space there, or lower kv.ssd_gib",
                    " with ".join(sorted(paths)),
                    rooms[device] >> 20,
                    int(share * len(paths)) >> 20,
                )

    def _on_disk(self, account: Account) -> int:
        return self._store.drive_bytes[account.drive.number] + account.deleter.pending_bytes


def _free_space(folder: os.PathLike[str]) -> tuple[int, int]:
    """Its device, and the bytes that are free there. Some file systems have no size."""
    space = os.statvfs(folder)
    return os.stat(folder).st_dev, space.f_bavail * space.f_frsize if space.f_blocks else 1 << 62
