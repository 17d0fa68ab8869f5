"""Messages on one connection to the block socket."""

import contextlib
import socket
from array import array

import trio

from kvcached.errors import Unavailable
from kvcached.services.api.local.share import Share
from kvcached.wire import local

MESSAGE_SECONDS = 10.0
"""For the first message to arrive, and for any other to end once it has begun."""
SEND_SECONDS = 30.0
_RECEIVE_BYTES = 65536
# A request often comes behind a report of uses and a release, and should not wait a turn for each.
_MESSAGES_PER_TURN = 3
# A long report takes a turn of its own.
_TURN_SECONDS = 0.0015


class Channel:
    """It waits only when it must, which spares the loop a turn."""

    def __init__(self, accepted: socket.socket, share: Share) -> None:
        accepted.setblocking(False)
        self.socket = accepted
        self.share = share
        self._parser = local.Parser(local.REQUESTS)
        self._has_spoken = False
        self._taken_this_turn, self._turn_ends = 0, 0.0

    async def receive(self) -> local.Message:
        if (message := self._parser.next()) is not None:
            self._taken_this_turn += 1
            if self._taken_this_turn > _MESSAGES_PER_TURN or trio.current_time() > self._turn_ends:
                await trio.lowlevel.checkpoint()
                self._begin_turn()
        elif self._has_spoken and not self._parser.unread_bytes:
            message = await self._read()
        if message is None:
            message = await self._read_to_end()
        self._has_spoken = True
        return message

    async def send(self, message: local.Message) -> None:
        data = local.pack(message)
        while True:
            with contextlib.suppress(BlockingIOError):
                if not (data := data[self.socket.send(data, socket.MSG_NOSIGNAL) :]):
                    return
            with trio.fail_after(SEND_SECONDS):
                await trio.lowlevel.wait_writable(self.socket)

    def send_with(self, message: local.Message, fds: list[int]) -> None:
        """For the first message, which always fits in the socket's buffer."""
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds)
        self.socket.sendmsg([local.pack(message)], [rights], socket.MSG_NOSIGNAL)

    def _begin_turn(self) -> None:
        self._taken_this_turn, self._turn_ends = 1, trio.current_time() + _TURN_SECONDS

    async def _read(self) -> local.Message | None:
        await trio.lowlevel.wait_readable(self.socket)
        self._begin_turn()
        with contextlib.suppress(BlockingIOError):
            if not (data := self.socket.recv(_RECEIVE_BYTES)):
                raise ConnectionResetError
            self._parser.feed(data)
        return self._parser.next()

    async def _read_to_end(self) -> local.Message:
        with trio.move_on_after(MESSAGE_SECONDS):
            while True:
                waiting = self._parser.unread_bytes
                self.share.unfinished_bytes += waiting
                try:
                    self.share.check_unfinished_bytes()
                    if (message := await self._read()) is not None:
                        return message
                finally:
                    self.share.unfinished_bytes -= waiting
        raise Unavailable(f"no whole message came within {MESSAGE_SECONDS:g} s")
