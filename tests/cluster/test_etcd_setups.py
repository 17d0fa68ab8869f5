"""Ways to set etcd up that work for `etcdctl`, and so must for us."""

import os
import subprocess

import pytest
import trio

from kvcached.cluster.etcd import EtcdTls, connect
from kvcached.cluster.grpc_client import CallFailed
from kvcached.cluster.membership import EtcdMembership, Member
from kvcached.endpoint import Endpoint
from tests.cluster.etcd_server import EtcdServer
from tests.cluster.helpers import until

NEW_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"


def issue(folder, name, signer, extensions):
    (folder / "extensions").write_text(extensions)
    for command in (
        f"req {NEW_KEY} -keyout {name}.key -out request -subj /CN={name}",
        f"x509 -req -in request -CA {signer}.crt -CAkey {signer}.key -CAcreateserial "
        f"-extfile extensions -out {name}.crt",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)


def make_pki(folder, *, intermediate=False):
    """A CA from plain `openssl req -x509`, and certificates that are each for one end only."""
    root = "root" if intermediate else "ca"
    command = f"openssl req -x509 {NEW_KEY} -keyout {root}.key -out {root}.crt -subj /CN={root}"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    if intermediate:
        issue(folder, "ca", "root", "basicConstraints=CA:true")
    issue(folder, "leaf", "ca", "extendedKeyUsage=serverAuth\nsubjectAltName=IP:127.0.0.1")
    for name in ("kvcached", "stranger"):
        issue(folder, name, "ca", "extendedKeyUsage=clientAuth")


def files_of(folder, name):
    return EtcdTls(folder / "ca.crt", folder / f"{name}.crt", folder / f"{name}.key")


def etcdctl(server, tls, command):
    options = [f"--cacert={tls.ca}", f"--cert={tls.cert}", f"--key={tls.key}"] if tls.ca else []
    subprocess.run(
        ["etcdctl", f"--endpoints={server.url}", *options, *command.split()],
        env={"PATH": os.environ["PATH"], "ETCDCTL_API": "3"},
        check=True,
    )


async def assert_members_meet_and_part(server, tls):
    etcdctl(server, tls, "get /cognitora/kv/test/")
    seen = []
    a, b = (Member(name, Endpoint(name, 1)) for name in "ab")
    async with trio.open_nursery() as first:
        first.start_soon(EtcdMembership([server.url], tls, "test", a, seen.append).run)
        await until(lambda: seen)
        async with trio.open_nursery() as second:
            second.start_soon(EtcdMembership([server.url], tls, "test", b, list).run)
            await until(lambda: seen[-1] == [b])
            second.cancel_scope.cancel()
        await until(lambda: seen[-1] == [])
        first.cancel_scope.cancel()


@pytest.mark.parametrize("intermediate", [False, True])
async def test_certificates_from_plain_openssl(tmp_path, intermediate):
    make_pki(tmp_path, intermediate=intermediate)
    with EtcdServer(pki=tmp_path) as server:
        await assert_members_meet_and_part(server, files_of(tmp_path, "kvcached"))


async def test_access_by_the_certificates_name(tmp_path):
    make_pki(tmp_path)
    tls = files_of(tmp_path, "kvcached")
    with EtcdServer(pki=tmp_path) as server:
        for command in (
            "user add root --no-password",
            "user grant-role root root",
            "user add kvcached --no-password",
            "role add kvcached",
            "role grant-permission kvcached --prefix readwrite /cognitora/kv/test/",
            "user grant-role kvcached kvcached",
            "auth enable",
        ):
            etcdctl(server, tls, command)
        await assert_members_meet_and_part(server, tls)
        async with connect(server.url, files_of(tmp_path, "stranger")) as etcd:
            with pytest.raises(CallFailed, match="permission denied"):
                await etcd.watch(b"/cognitora/kv/test/", 1, print)
            with pytest.raises(CallFailed, match="permission denied"):
                await etcd.read(b"/cognitora/kv/test/")


async def test_settings_from_a_file():
    with EtcdServer(from_file=True) as server:
        await assert_members_meet_and_part(server, EtcdTls())


async def test_replies_larger_than_the_window_and_many_calls_share_a_connection():
    with EtcdServer() as server:
        async with connect(server.url, EtcdTls()) as etcd:
            lease = await etcd.grant(60)
            expected = {b"/k/%d" % number: bytes([number]) * 8000 for number in range(40)}
            for key, value in expected.items():
                await etcd.put(key, value, lease)
                assert await etcd.renew(lease)
            assert (await etcd.read(b"/k/"))[0] == expected


@pytest.mark.parametrize("answer", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n", bytes(64)])
async def test_a_server_that_is_not_etcd_fails_the_call(nursery, answer):
    async def serve(stream):
        await stream.receive_some()
        await stream.send_all(answer)

    listener, *_ = await nursery.start(lambda **s: trio.serve_tcp(serve, 0, host="127.0.0.1", **s))
    with pytest.raises(CallFailed):
        async with connect(f"http://127.0.0.1:{listener.socket.getsockname()[1]}", EtcdTls()) as e:
            await e.read(b"/")
