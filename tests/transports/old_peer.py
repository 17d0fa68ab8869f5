"""A stand-in for release 0.3.1, which shares no code with kvcached: stock aioquic on asyncio.

Like the real one, it serves a connection's streams in turn, and closes the connection when one of
them is reset, stopped or cut short.
"""

import asyncio
import ssl
import struct
import threading
from collections import defaultdict
from functools import partial

import trio
from aioquic.asyncio import QuicConnectionProtocol, serve
from aioquic.quic import events
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection

PULL, PUSH, ACK = range(3)


def old_frame(op, digest, layer, body=b""):
    return struct.pack(">I", 48) + struct.pack("<I32sIQ", op, digest, layer, len(body)) + body


def parse(raw):
    assert raw[:4] == b"\0\0\0\x30"
    op, digest, layer, length = struct.unpack("<I32sIQ", raw[4:52])
    assert len(raw) == 52 + length
    return op, digest, layer, raw[52:]


class _Connection(QuicConnectionProtocol):
    def __init__(self, node, *arguments, **options):
        super().__init__(*arguments, **options)
        self._node = node
        self._received = defaultdict(bytes)
        self._complete = set()
        self._next = 0

    def quic_event_received(self, event):
        is_stop = isinstance(event, events.StopSendingReceived) and event.stream_id >= self._next
        if is_stop or isinstance(event, events.StreamReset):
            self._give_up()
        elif isinstance(event, events.StreamDataReceived):
            self._received[event.stream_id] += event.data
            if event.end_stream:
                self._complete.add(event.stream_id)
                self._serve()

    def _serve(self):
        while self._next in self._complete:
            try:
                request = parse(self._received[self._next])
            except (AssertionError, struct.error):
                return self._give_up()
            if request[1] in self._node.stuck:
                self._node.is_stuck = True
                return
            self._quic.send_stream_data(self._next, self._node.answer(*request), end_stream=True)
            self._next += 4

    def _give_up(self):
        self._node.connections_closed += 1
        self._complete.clear()
        self.close()


class OldPeer:
    def __init__(self):
        self.blocks = {}
        self.reply_instead = None
        self.stuck = set()
        """Digests whose requests are never answered."""
        self.is_stuck = False
        self.connections_closed = 0
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._server = None

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        if self._server:
            self._loop.call_soon_threadsafe(self._server.close)
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def listen(self, port, files):
        configuration = QuicConfiguration(is_client=False, alpn_protocols=["cgn-kv/1"])
        configuration.load_cert_chain(files.cert, files.key)
        listening = serve(
            "127.0.0.1",
            port,
            configuration=configuration,
            create_protocol=partial(_Connection, self),
        )
        self._server = await self._run(listening)

    async def request(self, endpoint, raw, alpn="cgn-kv/1"):
        """The reply, or b"" if there is none. This client has no certificate at all."""
        return await self._run(self._request(tuple(endpoint), raw, alpn))

    async def _run(self, coroutine):
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        return await trio.to_thread.run_sync(future.result, 30)

    async def _request(self, address, raw, alpn):
        configuration = QuicConfiguration(
            alpn_protocols=[alpn], server_name="cognitora", verify_mode=ssl.CERT_NONE
        )
        socket, protocol = await self._loop.create_datagram_endpoint(
            lambda: QuicConnectionProtocol(QuicConnection(configuration=configuration)),
            local_addr=("127.0.0.1", 0),
        )
        try:
            protocol.connect(address)
            await protocol.wait_connected()
            reader, writer = await protocol.create_stream()
            writer.write(raw)
            writer.write_eof()
            return await reader.read()
        except ConnectionError:
            return b""
        finally:
            protocol.close()
            socket.close()

    def answer(self, op, digest, layer, body):
        if op == ACK:
            return b""
        if op == PUSH:
            self.blocks[digest, layer] = body
            reply = old_frame(ACK, digest, layer)
        else:
            reply = old_frame(PUSH, digest, layer, self.blocks.get((digest, layer), b""))
        return self.reply_instead or reply
