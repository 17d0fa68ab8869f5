"""A client with none of the library's manners, which the daemon takes for another process."""

import contextlib
import os
import socket
import subprocess
import sys

from kvcached.wire import local
from tests.local.blocks import KIB, chain
from tests.support.daemon import PATIENCE_SECONDS

HELLO = local.Hello(local.VERSION, 0)
# The kernel tells the daemon who connected a socket, not who holds it now.
_CONNECT = """
import socket, sys
for fd in sys.argv[2:]:
    socket.socket(fileno=int(fd)).connect(sys.argv[1])
"""


class Raw:
    def __init__(self, connected):
        connected.settimeout(PATIENCE_SECONDS)
        self.socket = connected
        self.fds = []
        self._parser = local.Parser(local.REPLIES)

    def send(self, *messages):
        self.socket.sendall(b"".join(map(local.pack, messages)))

    def reply(self):
        """The next final reply, or None once the daemon has closed the connection."""
        while (message := self._parser.next()) is None or isinstance(message, local.Working):
            if message is None:
                with contextlib.suppress(ConnectionResetError):
                    data, fds, _, _ = socket.recv_fds(self.socket, 1 << 16, 3)
                    self.fds += fds
                    if data:
                        self._parser.feed(data)
                        continue
                return None
        return message

    def call(self, message):
        with contextlib.suppress(BrokenPipeError):
            self.send(message)
        return self.reply()

    def calls(self, messages):
        """Far quicker than one at a time."""
        replies = []
        for start in range(0, len(messages), 256):
            self.send(*(some := messages[start : start + 256]))
            replies += [self.reply() for _ in some]
        return replies

    def close(self):
        self.socket.close()
        while self.fds:
            os.close(self.fds.pop())


class Greedy(contextlib.ExitStack):
    """Closes all that it opened."""

    def connect(self, daemon, count):
        """Connections from one new process, which have said nothing."""
        sockets = [socket.socket(socket.AF_UNIX) for _ in range(count)]
        fds = [each.fileno() for each in sockets]
        command = [sys.executable, "-S", "-c", _CONNECT, f"{daemon.uds}.shm", *map(str, fds)]
        subprocess.run(command, pass_fds=fds, check=True, timeout=PATIENCE_SECONDS)
        return [self.enter_context(contextlib.closing(Raw(each))) for each in sockets]

    def sessions(self, daemon, count):
        """Connections from one new process, each with a session of its own."""
        connections = self.connect(daemon, count)
        for each in connections:
            assert isinstance(each.call(HELLO), local.Welcome)
        return connections

    def dial(self, address, source="127.0.0.2"):
        """A TCP connection that comes from another loopback address than the tests' own."""
        host, port = address.split(":")
        return self.enter_context(
            socket.create_connection((host, int(port)), PATIENCE_SECONDS, (source, 0))
        )


def is_served(daemon, model="bystander"):
    """Whether a new client in this process can put, get and view."""
    scope, digests, blocks = chain(model, 16, 64 * KIB, first_token=os.urandom(1)[0])
    with daemon.client(timeout=PATIENCE_SECONDS) as cache:
        if cache.put(scope, digests, blocks) != 16 or cache.get(digests) != blocks:
            return False
        with cache.view(digests) as views:
            return [bytes(view) for view in views] == blocks


def serve_with(**constants):
    """A daemon's command line. Names are such as `services__api__local__channel__SEND_SECONDS`."""
    lines = ["import importlib, sys"]
    for name, value in constants.items():
        module, _, constant = name.replace("__", ".").rpartition(".")
        lines.append(f"module = importlib.import_module('kvcached.{module}')")
        lines.append(f"assert hasattr(module, '{constant}'); module.{constant} = {value!r}")
    lines.append("from kvcached.cli import main; sys.exit(main())")
    return [sys.executable, "-c", "\n".join(lines), "serve"]
