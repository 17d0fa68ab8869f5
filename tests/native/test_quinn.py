"""What is particular to the native engine. tests/transports holds what all engines share."""

import mmap
import os
import random
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import attrs
import pytest
import trio
import trio.testing
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from kvcached.credentials import Credentials
from kvcached.endpoint import Endpoint
from kvcached.errors import PeerError, StartupError
from kvcached.transports.engine import EngineSettings, Limits
from kvcached.transports.own_keys import throwaway
from tests.support import free_port
from tests.transports.relay import relay_to

quinn = pytest.importorskip("kvcached.transports.quinn", exc_type=ImportError)

SETTINGS = EngineSettings(Endpoint("127.0.0.1", 0), throwaway(), stall_seconds=60)
DATA = random.Random(3).randbytes(1 << 20)
YEAR = timedelta(days=365)


@asynccontextmanager
async def running(**changes):
    engine = quinn.QuinnEngine(attrs.evolve(SETTINGS, **changes))
    async with trio.open_nursery() as nursery:
        yield engine, await nursery.start(engine.run)
        nursery.cancel_scope.cancel()


async def receive(stream, size):
    buffer = bytearray(size)
    await stream.receive_into([memoryview(buffer)])
    return buffer


async def connect(client, server, address):
    """Both ends of a new stream."""
    ours = await client.open(address)
    await ours.send([b"?"])
    theirs = await server.accept()
    assert await receive(theirs, 1) == b"?"
    return ours, theirs


async def test_a_cancelled_receive_lets_go_of_its_buffer():
    async with running() as (server, address), running() as (client, _):
        ours, theirs = await connect(client, server, address)
        buffer = bytearray(2 * len(DATA))
        with memoryview(buffer) as view:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ours.receive_into, [view])
                await theirs.send([DATA])
                while not buffer.startswith(DATA):
                    await trio.sleep(0.001)
                nursery.cancel_scope.cancel()
        with pytest.raises(PeerError):
            while True:
                await theirs.send([DATA])
        assert buffer == DATA + bytes(len(DATA))
        buffer.clear()  # This fails while any export is left.


async def test_a_finished_send_no_longer_reads_its_buffer():
    async with running() as (server, address), running() as (client, _):
        ours, theirs = await connect(client, server, address)
        buffer = bytearray(DATA * 4)
        await ours.send([buffer, b"", b"end"], finish=True)
        buffer[:] = bytes(len(buffer))
        buffer.clear()
        ours.close()
        assert await receive(theirs, 4 * len(DATA) + 3) == DATA * 4 + b"end"


async def test_a_cancelled_send_is_not_read_for_the_packets_that_were_lost():
    async with running() as (server, at), running() as (client, _), relay_to(at) as relay:
        ours, theirs = await connect(client, server, relay.endpoint)
        relay.flights = 0
        # Reading it after it is unmapped would crash.
        with mmap.mmap(-1, len(DATA)) as buffer, trio.move_on_after(0.5) as cancelled:
            await ours.send([buffer])
        assert cancelled.cancelled_caught
        relay.flights = float("inf")
        with pytest.raises(PeerError, match="aborted"):
            await receive(theirs, len(DATA))
        await connect(client, server, relay.endpoint)


async def test_a_send_that_awaits_acknowledgements_ends_with_its_connection():
    async def send():
        with pytest.raises(PeerError):
            await ours.send([buffer])

    buffer = bytearray(DATA)
    with trio.fail_after(30):
        async with (
            trio.open_nursery() as nursery,
            running() as (server, at),
            relay_to(at) as relay,
            running() as (client, _),
        ):
            ours, _ = await connect(client, server, relay.endpoint)
            relay.flights = 0
            nursery.start_soon(send)
            await trio.testing.wait_all_tasks_blocked()
    buffer.clear()


async def test_a_reader_that_stops_holds_the_sender_back():
    async with (
        running(limits=Limits(stream_window_bytes=len(DATA) // 2)) as (server, address),
        running(stall_seconds=2) as (client, _),
    ):
        ours, _ = await connect(client, server, address)
        with pytest.raises(PeerError, match="no progress"):
            await ours.send([DATA])


@pytest.mark.parametrize("ending", ["close", "abort"])
async def test_streams_give_their_places_back(ending):
    async def ask(number):
        stream = await client.open(address)
        await stream.send([bytes([number])], finish=number % 2 == 0)
        assert await receive(stream, 2) == bytes([number, number])
        getattr(stream, ending)()

    limits = Limits(streams_per_connection=2, connections=1)
    async with (
        running(limits=limits) as (server, address),
        running() as (client, _),
        trio.open_nursery() as nursery,
    ):
        for number in range(100):
            nursery.start_soon(ask, number)
        for _ in range(100):
            stream = await server.accept()
            await stream.send([await receive(stream, 1) * 2])
            stream.close()


async def test_a_closed_port_is_noticed_without_waiting():
    async with running() as (client, _):
        with pytest.raises(PeerError, match="nothing listens"):
            await client.open(Endpoint("127.0.0.1", free_port()))


async def test_stopping_ends_the_threads():
    def drivers():
        return sum(_thread_name(task) == "kvcached-quic" for task in os.listdir("/proc/self/task"))

    before = drivers()
    async with running() as (server, address), running() as (client, _):
        await connect(client, server, address)
        assert drivers() > before
    with trio.fail_after(60):
        while drivers() > before:
            await trio.sleep(0.01)


def _thread_name(task):
    try:
        with open(f"/proc/self/task/{task}/comm") as file:
            return file.read().strip()
    except OSError:
        return None


class Party:
    """A key and its certificate. Without an issuer it signs its own."""

    def __init__(self, name, issuer=None, *, is_ca=True, left=YEAR, key=None):
        self.key = key or ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name.from_rfc4514_string(f"CN={name}")
        issuer, now = issuer or self, datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer.name, self.name, self.key.public_key(), 1, now - YEAR, now + left
        ).add_extension(x509.BasicConstraints(is_ca, None), critical=True)
        self.pem = builder.sign(issuer.key, hashes.SHA256()).public_bytes(
            serialization.Encoding.PEM
        )

    def credentials(self, *, ca, above=b""):
        key = self.key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        return Credentials(self.pem + above, key, ca)


@pytest.mark.parametrize(
    "make_key",
    [
        lambda: rsa.generate_private_key(65537, 2048),
        lambda: ec.generate_private_key(ec.SECP384R1()),
        ed25519.Ed25519PrivateKey.generate,
    ],
)
async def test_usual_keys_behind_an_intermediate_and_a_bundle_of_cas(make_key):
    root = Party("root")
    middle = Party("middle", root)
    leaf = Party("leaf", middle, is_ca=False, key=make_key())
    ours = leaf.credentials(ca=Party("other").pem + root.pem, above=middle.pem)
    async with running(credentials=ours) as (server, at), running(credentials=ours) as (client, _):
        await connect(client, server, at)


@pytest.mark.parametrize("expired", ["root", "middle"])
async def test_every_date_in_the_chain_counts(expired):
    left = {"root": YEAR, "middle": YEAR, expired: -timedelta(days=1)}
    root = Party("root", left=left["root"])
    middle = Party("middle", root, left=left["middle"])
    ours = Party("leaf", middle, is_ca=False).credentials(ca=root.pem, above=middle.pem)
    async with running(credentials=ours) as (_, at), running(credentials=ours) as (client, _):
        with pytest.raises(PeerError, match="certificate"):
            await client.open(at)


async def test_a_peer_of_a_ca_that_was_dropped_gets_no_new_stream():
    old, new = Party("old"), Party("new")
    first = Party("leaf", old, is_ca=False).credentials(ca=old.pem + new.pem)
    async with (
        running(credentials=first) as (server, at),
        running(credentials=first) as (client, _),
    ):
        ours, theirs = await connect(client, server, at)
        server.renew(Party("leaf", new, is_ca=False).credentials(ca=new.pem))
        late = await client.open(at)
        await late.send([b"?"])
        with pytest.raises(PeerError, match="aborted"):
            await receive(late, 1)
        await theirs.send([b"under way"])
        assert await receive(ours, 9) == b"under way"


async def test_a_renewal_with_an_unsupported_key_changes_nothing():
    unusable = Party("leaf", key=ec.generate_private_key(ec.SECP521R1())).credentials(ca=None)
    async with running() as (server, address), running() as (client, _):
        with pytest.raises(StartupError, match="P-256"):
            server.renew(unusable)
        await connect(client, server, address)
