"""How a connection to the block socket shares the event loop."""

import socket

from trio.testing import assert_checkpoints, assert_no_checkpoints

from kvcached.services.api.local.channel import Channel
from kvcached.services.api.local.share import Share
from kvcached.wire import local


async def test_quick_messages_share_a_turn_and_a_slow_one_ends_it(mock_clock):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel = Channel(ours, Share(1 << 20))
        theirs.sendall(b"".join(local.pack(local.Release(ticket)) for ticket in (1, 2, 3)))
        assert await channel.receive() == local.Release(1)
        with assert_no_checkpoints():
            assert await channel.receive() == local.Release(2)
        mock_clock.jump(0.004)
        with assert_checkpoints():
            assert await channel.receive() == local.Release(3)
