"""The engines and the gate. All of 127/8 is loopback, so 127.0.0.1 can be the stranger."""

import socket
from contextlib import ExitStack, asynccontextmanager
from ipaddress import ip_address, ip_network

import attrs
import pytest
import trio
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection

from kvcached.abc import NotAdmitted
from kvcached.cluster import gate as gate_module
from kvcached.transports.engine import ALPN, Limits
from tests.transports.old_peer import PULL, PUSH, OldPeer, old_frame
from tests.transports.relay import relay_to
from tests.transports.rigs import QUIC, on

HERE, ELSEWHERE = "127.0.0.1", "127.0.0.2"


@pytest.fixture
def gate(monkeypatch):
    monkeypatch.setattr(gate_module, "_LOOPBACK", ())
    return gate_module.AddressGate()


@asynccontextmanager
async def gated_pair(rig, gate):
    async with rig.node() as near, rig.node(gate=gate) as far:
        yield near, far


def quic_client(server):
    configuration = QuicConfiguration(alpn_protocols=[ALPN], verify_mode=0)
    client = QuicConnection(configuration=configuration)
    client.connect(tuple(server), trio.current_time())
    return client


def socket_at(stack, host, kind=socket.SOCK_DGRAM):
    sock = stack.enter_context(socket.socket(type=kind))
    sock.bind((host, 0))
    return sock


@on("tcp", *QUIC)
async def test_an_open_connection_follows_the_gate(rig, gate, caplog):
    async with gated_pair(rig, gate) as (near, far):
        for _ in range(3):
            with pytest.raises(NotAdmitted, match=f"add {HERE} to security.allow"):
                await near.fetch(far, far.host.add(1, 10))
        assert (gate.refusals, gate.refused) == (3, [HERE])
        assert caplog.text.count(f"refused {HERE}") == 1

        gate.set_allow([ip_network(HERE)])
        assert await near.fetch(far, far.host.add(2, 10))
        assert (gate.refused, far.transport.renewals) == ([], 0)

        gate.set_allow([])
        with pytest.raises(NotAdmitted):
            await near.transport.push(far.endpoint, [pushed := near.host.add(3, 10)])
        assert not far.host.holds(pushed)
        assert far.transport.renewals == 1  # This is what ends RDMA's pairs.


@on("tcp", *QUIC)
async def test_a_call_that_overtakes_the_news_of_its_member_is_served(rig, gate):
    gate.on_stranger = lambda address: gate.set_hosts(frozenset([address]))
    async with gated_pair(rig, gate) as (near, far):
        assert await near.fetch(far, far.host.add(1, 10))
    assert gate.refusals == 0


@on(*QUIC)
async def test_the_old_protocol_serves_no_stranger(rig, gate):
    with OldPeer() as old:
        async with rig.node(gate=gate) as node:
            digest = node.host.add(1, 10).meta.address.digest
            pull = old_frame(PULL, digest, 0)
            assert await old.request(node.endpoint, pull) == b""
            assert await old.request(node.endpoint, old_frame(PUSH, bytes(32), 0, b"x")) == b""
            assert (len(node.host.blocks), gate.refusals) == (1, 2)
            gate.set_allow([ip_network(HERE)])
            assert len(await old.request(node.endpoint, pull)) == 52 + 10


@on(*QUIC)
async def test_early_data_is_not_served_to_an_address_that_is_only_claimed(rig, gate):
    gate.set_allow([ip_network(HERE)])
    async with gated_pair(rig, gate) as (near, far), relay_to(far.endpoint) as relay:
        far = attrs.evolve(far, endpoint=relay.endpoint)
        assert await near.fetch(far, far.host.add(1, 10))
        near.transport.streams.disconnect(far.endpoint)
        relay.flights = 1
        with trio.move_on_after(1) as waiting:
            await near.fetch(far, far.host.add(2, 10))
        assert waiting.cancelled_caught
        assert f"{far.transport.engine}_early_fetches_served" in far.transport.counters()
        assert far.transport.counters()[f"{far.transport.engine}_bytes_sent"] == 10


@on(*QUIC)
@pytest.mark.parametrize("later_host", [HERE, ELSEWHERE])
async def test_a_connection_cannot_leave_the_address_that_admitted_it(rig, gate, later_host):
    gate.set_allow([ip_network(HERE)])
    async with rig.node(gate=gate) as node:
        with ExitStack() as stack, trio.move_on_after(1):
            sockets = {host: socket_at(stack, host) for host in {HERE, later_host}}
            client, sender = quic_client(node.endpoint), sockets[HERE]
            message = b"KV\x01\x06" + (1).to_bytes(4, "little") + bytes(8) + b"?"
            client.send_stream_data(0, message, end_stream=True)
            while not node.host.messages:
                for datagram, to in client.datagrams_to_send(trio.current_time()):
                    sender.sendto(datagram, to)
                sender = sockets[later_host]
                await trio.sleep(0.01)
                for sock in sockets.values():
                    with pytest.raises(BlockingIOError):
                        while True:
                            received = sock.recvfrom(65536, socket.MSG_DONTWAIT)
                            client.receive_datagram(*received, trio.current_time())
        assert node.host.messages == ([b"?"] if later_host == HERE else [])


@on("tcp", *QUIC)
@pytest.mark.parametrize("crowd_is_admitted", [False, True])
async def test_neither_strangers_nor_unproven_addresses_take_a_members_place(
    rig, gate, crowd_is_admitted
):
    is_quic = "engine" in rig.options
    if crowd_is_admitted and not is_quic:
        pytest.skip("TCP proves every address")
    crowd = [f"127.0.1.{number + 1}" for number in range(Limits().stranger_connections + 8)]
    gate.set_hosts(frozenset(map(ip_address, [HERE, *crowd] if crowd_is_admitted else [HERE])))
    rig = attrs.evolve(rig, options={**rig.options, "max_connections": 4})
    async with gated_pair(rig, gate) as (near, far):
        with ExitStack() as stack:
            for host in crowd:
                if is_quic:
                    for datagram, to in quic_client(far.endpoint).datagrams_to_send(0):
                        socket_at(stack, host).sendto(datagram, to)
                else:
                    socket_at(stack, host, socket.SOCK_STREAM).connect(far.endpoint)
                await trio.sleep(0.002)
            # Well before the crowd's handshakes are given up.
            with trio.fail_after(rig.patience_seconds / 4):
                assert await near.fetch(far, far.host.add(1, 10))
