"""A client's end of the real block socket. Unlike `kvcached.Client`, it waits on trio's clock."""

import os
import socket

import trio

from kvcached.client.mapping import Mapping
from kvcached.wire import local
from kvcached.wire.table import Layout
from tests.simulation.world import Broken

_RECEIVE_BYTES = 65536
_SLACK_SECONDS = 0.001
LONGEST_CALL_SECONDS = 400


class Gone(Exception):
    """The daemon is gone, or the client has died."""


class Session:
    def __init__(self, process):
        self.process = process
        self.mapping = self.layout = self.table_bytes = None
        self._world = process.machine.world
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._parser = local.Parser(local.REPLIES)
        self._fds = []

    @property
    def is_open(self):
        return self._socket.fileno() >= 0 and not self.process.is_dead

    async def connect(self):
        self._socket.connect(f"{self.process.machine.config.kv.uds}{local.SOCKET_SUFFIX}")
        welcome = await self.call(local.Hello(local.VERSION, 0))
        table_fd, arena_fd, _lock = self._fds
        self.mapping = Mapping(welcome, table_fd, arena_fd, trio.current_time())
        self.table_bytes = lambda size, offset: os.pread(table_fd, size, offset)
        self.layout = Layout.unpack(self.table_bytes(4096, 0), os.fstat(table_fd).st_size)

    def send(self, request):
        if not self.is_open:
            raise Gone
        try:
            self._socket.sendall(local.pack(request))
        except OSError:
            raise self._lost() from None

    async def call(self, request, seconds=0):
        """The final reply, which is due within `seconds`."""
        name, began = (
            f"{type(request).__name__} on {self.process.machine.name}",
            trio.current_time(),
        )
        self.send(request)
        with trio.move_on_after(LONGEST_CALL_SECONDS):
            while isinstance(reply := await self._receive(), local.Working):
                pass
            if (took := trio.current_time() - began) > seconds + _SLACK_SECONDS:
                self._world.fail(Broken.LATE, f"{name} took {took:.3f} s of {seconds} s")
            return reply
        self._world.fail(Broken.HANG, f"{name} has no answer")
        raise Gone

    def hang_up(self):
        """The lock stays, as it does while a thread still uses the arena."""
        self._socket.close()

    def close(self):
        self.hang_up()
        while self._fds:
            os.close(self._fds.pop())

    async def _receive(self):
        while (reply := self._parser.next()) is None:
            await trio.lowlevel.wait_readable(self._socket)
            try:
                data, fds, _, _ = socket.recv_fds(self._socket, _RECEIVE_BYTES, 3)
            except ConnectionError:
                raise self._lost() from None
            self._fds += fds
            if not data or self.process.is_dead:
                raise self._lost()
            self._parser.feed(data)
        return reply

    def _lost(self):
        if not (self.process.is_dead or self.process.is_stopping):
            self._world.fail(Broken.ERROR, f"{self.process.machine.name} hung up on a client")
        self.hang_up()
        return Gone()
