import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from kvcached.errors import PeerError
from kvcached.transports.waits import Waits


async def test_each_wait_ends_at_its_wake_or_at_its_own_deadline(nursery, autojump_clock):
    waits, ended = Waits(), []

    async def wait(token, seconds):
        ended.append((token, await waits.wait(token, seconds), trio.current_time()))

    nursery.start_soon(waits.keep_time)
    for token, seconds in (1, 9), (2, 7), (2, 1), (3, 5), (2, 8):
        nursery.start_soon(wait, token, seconds)
        await wait_all_tasks_blocked()
    with trio.move_on_after(2):
        await wait(3, 4)
    waits.wake(2)
    waits.wake(2)
    await trio.sleep(10)
    assert ended == [(2, False, 1), (2, True, 2), (2, True, 2), (3, False, 5), (1, False, 9)]


async def test_nobody_waits_for_a_timer_that_has_stopped(autojump_clock):
    waits = Waits()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(waits.wait, 1, 100)
        with trio.move_on_after(1):
            await waits.keep_time()
    assert trio.current_time() == 1
    with pytest.raises(PeerError, match="stopped"):
        await waits.wait(1, 100)
