"""Verifying blocks without holding up the event loop."""

from collections.abc import Sequence

import trio

from kvcached.abc import Lease
from kvcached.block import checksum

_limiter = trio.lowlevel.RunVar[trio.CapacityLimiter]("checksum threads")


async def verify(leases: Sequence[Lease]) -> list[bool]:
    """Whether each lease's bytes match its checksum. Once begun, it ends before it returns."""

    def check() -> list[bool]:
        return [checksum(lease.data) == lease.meta.checksum for lease in leases]

    try:
        limiter = _limiter.get()
    except LookupError:
        _limiter.set(limiter := trio.CapacityLimiter(4))
    return await trio.to_thread.run_sync(check, limiter=limiter)
