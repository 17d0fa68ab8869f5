"""Services that stop in the reverse of the order in which they started."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import trio

Service = Callable[..., Awaitable[object]]


@asynccontextmanager
async def running(service: Service, *args: object) -> AsyncIterator[Any]:
    """Start `service`, yield what it reports as started, and cancel it once the block has ended.

    Siblings in a nursery are cancelled together. This shields the service instead, so that the
    code in the block can still rely on it while that code is itself being cancelled.
    """
    scope = trio.CancelScope()

    async def shielded(task_status: trio.TaskStatus[Any]) -> None:
        with scope:
            await service(*args, task_status=task_status)

    async with trio.open_nursery() as nursery:
        started = await nursery.start(shielded)
        scope.shield = True
        try:
            yield started
        finally:
            scope.cancel()
