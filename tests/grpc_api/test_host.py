"""The host, with handlers made for the test and grpcio's client."""

import contextlib
import socket
import stat
from datetime import timedelta

import grpc
import h2.connection
import pytest
import trio
from trio.to_thread import run_sync

from kvcached.config import Config, KvConfig, SecurityConfig
from kvcached.endpoint import Endpoint
from kvcached.errors import InvalidRequest, StartupError, Unavailable
from kvcached.proto.kv_pb2 import Hash
from kvcached.services.api.grpc import host, load
from kvcached.services.api.grpc.rpc import GRPCError, Method, Status
from kvcached.transports.pki import Authority
from tests.support.grpc_client import channel

Code = grpc.StatusCode


def unary(handler):
    return [Method("/test/Call", Hash, Hash, False, handler)]


def streaming(handler):
    return [Method("/test/Stream", Hash, Hash, True, handler)]


async def who(request, caller):
    return Hash(value=bytes([caller.is_local, caller.has_certificate]))


async def call(target, request=b"", *, path="/test/Call", tls=None, timeout=60, **options):
    """The reply's value, or the error."""

    def blocking():
        with channel(target, **(tls or {})) as opened:
            try:
                reply = opened.unary_unary(path)(request, timeout=timeout, **options)
            except grpc.RpcError as error:
                return error
            return Hash.FromString(reply).value

    return await run_sync(blocking)


async def test_callers_are_told_apart(hosted):
    async with hosted(unary(who)) as server:
        assert await call(server.tcp) == b"\0\0"
        assert await call(server.unix) == b"\1\0"


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (GRPCError(Status.NOT_FOUND, "why"), Code.NOT_FOUND),
        (InvalidRequest("why"), Code.INVALID_ARGUMENT),
        (ExceptionGroup("nursery", [Unavailable("why")]), Code.UNAVAILABLE),
        (KeyError("why"), Code.INTERNAL),
    ],
)
async def test_a_handlers_error_fails_only_its_call(hosted, error, code):
    async def fail(request, caller):
        if request.value:
            raise error
        return Hash(value=b"fine")

    async with hosted(unary(fail)) as server:
        failure = await call(server.tcp, Hash(value=b"x").SerializeToString())
        assert failure.code() == code
        assert ("why" in failure.details()) == (code != Code.INTERNAL)
        assert await call(server.tcp) == b"fine"


async def test_bad_requests_get_a_cause(hosted):
    largest = Hash(value=bytes(load.MAX_REQUEST_BYTES - 5)).SerializeToString()
    assert len(largest) == load.MAX_REQUEST_BYTES
    async with hosted(unary(who)) as server:
        assert (await call(server.tcp, b"\xff\xff")).code() == Code.INVALID_ARGUMENT
        assert (await call(server.tcp, path="/test/Other")).code() == Code.UNIMPLEMENTED
        packed = await call(server.tcp, largest, compression=grpc.Compression.Gzip)
        assert (packed.code(), "compression" in packed.details()) == (Code.UNIMPLEMENTED, True)
        oversized = await call(server.tcp, largest + b"\0")
        assert oversized.code() == Code.RESOURCE_EXHAUSTED
        assert str(load.MAX_REQUEST_BYTES) in oversized.details()
        assert await call(server.tcp, largest) == b"\0\0"


async def read_to_end(stream):
    with trio.fail_after(60), contextlib.suppress(trio.BrokenResourceError):
        async for _ in stream:
            pass


async def test_other_protocols_and_silence_are_disconnected(hosted, monkeypatch):
    async with hosted(unary(who)) as server:
        async with await trio.open_tcp_stream(*server.endpoint) as stream:
            await stream.send_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await read_to_end(stream)
        with monkeypatch.context() as patch:
            patch.setattr(host, "RECEIVE_SECONDS", 0.05)
            async with await trio.open_tcp_stream(*server.endpoint) as stream:
                await read_to_end(stream)
        assert await call(server.tcp) == b"\0\0"


async def test_remote_connections_cannot_crowd_out_local_ones(hosted, monkeypatch):
    monkeypatch.setattr(host, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(host, "RECEIVE_SECONDS", 600)
    async with hosted(unary(who)) as server, await trio.open_tcp_stream(*server.endpoint) as held:
        await held.receive_some()
        assert (await call(server.tcp)).code() == Code.UNAVAILABLE
        assert await call(server.unix) == b"\1\0"


async def test_calls_abandoned_at_once_do_not_stall_their_connection(hosted):
    """A router's deadlines pass while the daemon is busy: request and reset arrive together."""
    headers = [(":method", "POST"), (":scheme", "http"), (":path", "/test/Call")]
    headers += [(":authority", "x"), ("te", "trailers"), ("content-type", "application/grpc")]
    body = Hash(value=bytes(16000)).SerializeToString()
    body = b"\0" + len(body).to_bytes(4, "big") + body
    client = h2.connection.H2Connection()
    client.initiate_connection()
    async with hosted(unary(who)) as server, await trio.open_tcp_stream(*server.endpoint) as stream:
        with trio.fail_after(60):
            for _ in range(200):  # Three times the connection's window.
                while client.outbound_flow_control_window < len(body):
                    client.receive_data(await stream.receive_some())
                number = client.get_next_available_stream_id()
                client.send_headers(number, headers)
                client.send_data(number, body, end_stream=True)
                client.reset_stream(number)
                await stream.send_all(client.data_to_send())


async def test_a_stream_is_cancelled_when_its_caller_leaves(hosted):
    ended = trio.Event()

    async def count(request, caller, send):
        try:
            for number in range(3):
                await send(Hash(value=bytes([number])))
            await trio.sleep_forever()
        finally:
            ended.set()

    async with hosted(streaming(count)) as server:
        with channel(server.tcp) as opened:
            replies = opened.unary_stream("/test/Stream", None, Hash.FromString)(b"", timeout=60)
            assert [(await run_sync(next, replies)).value[0] for _ in range(3)] == [0, 1, 2]
            replies.cancel()
            with trio.fail_after(30):
                await ended.wait()


async def test_a_deadline_cancels_the_handler(hosted):
    running = set()

    async def hang(request, caller):
        try:
            running.add(1)
            await trio.sleep_forever()
        finally:
            running.clear()

    async with hosted(unary(hang)) as server:
        assert (await call(server.tcp, timeout=0.3)).code() == Code.DEADLINE_EXCEEDED
        with trio.fail_after(30):
            while running:
                await trio.sleep(0.01)


async def test_stopping_finishes_calls_ends_streams_and_removes_the_socket(
    hosted, uds, monkeypatch
):
    monkeypatch.setattr(host, "DRAIN_SECONDS", 60)
    entered, stream_ended = trio.Event(), trio.Event()

    async def slow(request, caller):
        entered.set()
        await stream_ended.wait()
        return Hash(value=b"done")

    async def endless(request, caller, send):
        try:
            await send(Hash())
            await trio.sleep_forever()
        finally:
            stream_ended.set()

    with contextlib.ExitStack() as stack:
        async with hosted(unary(slow) + streaming(endless)) as server:
            opened = stack.enter_context(channel(server.unix))
            reply = opened.unary_unary("/test/Call", None, Hash.FromString).future(b"")
            replies = opened.unary_stream("/test/Stream")(b"")
            await run_sync(next, replies)
            await entered.wait()
        assert reply.result(60).value == b"done"
        assert (replies.code(), replies.details()) == (Code.UNAVAILABLE, "the daemon is stopping")
    assert not uds.exists()


async def test_stopping_does_not_wait_for_a_stuck_call(hosted, monkeypatch):
    monkeypatch.setattr(host, "DRAIN_SECONDS", 0.05)
    entered = trio.Event()

    async def hang(request, caller):
        entered.set()
        await trio.sleep_forever()

    with contextlib.ExitStack() as stack:
        async with hosted(unary(hang)) as server:
            reply = stack.enter_context(channel(server.tcp)).unary_unary("/test/Call").future(b"")
            await entered.wait()
        assert reply.exception(60).code() == Code.UNAVAILABLE


async def refusal(uds=None, port=0, **security):
    kv = KvConfig(listen=Endpoint("127.0.0.1", port), uds=uds)
    with pytest.raises(StartupError) as caught, trio.fail_after(30):
        await host.serve([], Config(kv=kv, security=SecurityConfig(**security)))
    assert "\n" not in str(caught.value)
    return str(caught.value)


async def test_a_stale_socket_is_replaced_and_a_live_one_is_not(hosted, uds):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(uds))
    async with hosted(unary(who)) as server:
        assert stat.S_IMODE(uds.stat().st_mode) == 0o660
        assert f"another daemon listens on {uds}" in await refusal(uds)
        busy = await refusal(port=server.endpoint.port)
        assert server.tcp in busy and "in use" in busy and "kv.listen" in busy
        assert await call(server.unix) == b"\1\0"


async def test_a_file_in_the_sockets_place_is_kept(uds):
    uds.write_text("precious")
    assert "is not a socket" in await refusal(uds)
    assert "kv.uds" in await refusal(uds / "kv.sock")
    assert uds.read_text() == "precious"


def install(authority, folder):
    """Write the node's files; return its settings and a good client's credentials."""
    files = {name: folder / name for name in ("ca_file", "cert_file", "key_file")}
    for path, pem in zip(files.values(), (authority.certificate, *authority.issue()), strict=True):
        path.write_bytes(pem)
    return {"require_mtls": True, **files}, credentials(authority, authority.issue())


def credentials(trusted, pair=(None, None)):
    return {"ca": trusted.certificate, "cert": pair[0], "key": pair[1]}


async def test_mtls_admits_only_a_current_certificate_from_the_ca(hosted, tmp_path):
    authority = Authority()
    security, good = install(authority, tmp_path)
    async with hosted(unary(who), **security) as server:
        for bad in (
            None,
            credentials(authority),
            credentials(authority, Authority("another").issue()),
            credentials(authority, authority.issue(timedelta(days=-1))),
        ):
            assert (await call(server.tcp, tls=bad)).code() == Code.UNAVAILABLE
        assert await call(server.tcp, tls=good) == b"\0\1"
        assert await call(server.unix) == b"\1\0"


async def test_renewed_files_are_used_and_broken_ones_are_not(hosted, tmp_path, caplog):
    async def logged(text):
        with trio.fail_after(30):
            while text not in caplog.text:
                await trio.sleep(0.05)

    caplog.set_level("INFO", "kvcached.credentials")
    security, old = install(Authority("old"), tmp_path)
    async with hosted(unary(who), **security) as server:
        security["key_file"].write_text("half written")
        await logged("gRPC: keeping the certificate in use")
        assert await call(server.tcp, tls=old) == b"\0\1"
        _, new = install(Authority("new"), tmp_path)
        await logged("gRPC: new connections use the renewed")
        assert await call(server.tcp, tls=new) == b"\0\1"
        assert (await call(server.tcp, tls={**old, "ca": new["ca"]})).code() == Code.UNAVAILABLE


@pytest.mark.parametrize("key", ["ca_file", "cert_file", "key_file"])
async def test_mtls_with_an_unusable_file_does_not_start(tmp_path, key):
    security, _ = install(Authority(), tmp_path)
    security[key].write_text("not PEM")
    message = await refusal(**security)
    assert f"security.{key}" in message
    assert str(security[key]) in message
    security[key].unlink()
    assert "No such file" in await refusal(**security)
