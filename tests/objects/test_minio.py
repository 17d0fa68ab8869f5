"""Real daemons and the real library, on a real server."""

import json
import select
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import suppress

import attrs
import pytest
import trio

from kvcached import KvcachedError
from kvcached.services.tiers.objects import s3
from kvcached.services.tiers.objects.bucket import BucketError, Missing
from kvcached.wire.objects import PACKS
from tests.objects.minio import BUCKET, KEY_ID, SECRET, Minio, foreign_variables
from tests.objects.rig import Chain
from tests.support import wait_until
from tests.support.daemon import DaemonFailed, run_cli

TOKEN = "test-session-token"
# As S3 does, it quotes what it was sent.
EXPIRED = 400, f"<Error><Code>ExpiredToken</Code><Token-0>{TOKEN}</Token-0>{KEY_ID}</Error>"
THROTTLED = 503, "<Error><Code>SlowDown</Code></Error>"
UNHEARD_OF = 418, f"<Error><Code>{SECRET}</Code></Error>"


class Proxy(socketserver.ThreadingTCPServer):
    """Passes bytes to the server, or answers every request with `refusal`."""

    daemon_threads = True
    refusal = None

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self._target = self.server_address[1], ("127.0.0.1", target_port)

    def finish_request(self, client, address):
        with suppress(OSError), socket.create_connection(self._target) as server:
            while data := (ready := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                if ready is client and self.refusal:
                    status, body = self.refusal
                    head = f"HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length"
                    client.sendall(f"{head}: {len(body)}\r\n\r\n{body}".encode())
                    while client.recv(1 << 16):
                        pass
                    return
                (server if ready is client else client).sendall(data)


@pytest.fixture(scope="module")
def server():
    with Minio() as minio:
        yield minio


@pytest.fixture(autouse=True)
def proxy(server, monkeypatch):
    with Proxy(server.port) as proxy:
        for name in foreign_variables():
            monkeypatch.delenv(name)
        for name, value in server.environment(proxy.port).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=proxy.serve_forever, args=[0.02]).start()
        yield proxy
        proxy.shutdown()


@pytest.fixture
def url(tmp_path):
    return f"s3://{BUCKET}/some where/{tmp_path.name}"


def packs(url):
    return trio.run(s3.S3Bucket(url).list, PACKS, "").objects


def stock(daemon, *chains):
    client = daemon.client()
    for chain in chains:
        assert client.put(chain.scope, chain.digests, chain.blocks) == len(chain.digests)
    total = sum(len(chain.digests) for chain in chains)
    wait_until(lambda: client.stats().object_blocks == total, "the upload")


def listed(daemon):
    client = daemon.client(timeout=30)
    wait_until(lambda: client.stats().object_state == "ok", "the listing")
    return client


def test_blocks_outlive_their_node_until_any_node_clears_them(make_daemon, url):
    long, salted = Chain("long", 48, size=1 << 20), Chain("other", salt="s")
    first = make_daemon(object_url=url, ram_gib=0.25, ssd_gib=0)
    stock(first, long, salted)
    assert first.stop() == 0
    # Without the accelerator, and with less RAM than the chain needs.
    settings = {"ram_gib": 0.04, "ssd_gib": 0, "env": {"KVCACHED_NATIVE": "0"}}
    second = listed(make_daemon(object_url=url, **settings))
    assert (second.match(long.digests), second.match(salted.digests)) == (48, 4)
    # A block is of use if the tier holds its parent.
    longer = Chain("long", 49)
    second.put(long.scope, longer.digests[48:], [longer.block(48)], parent=long.digests[-1])
    assert (second.match(longer.digests), second.stats().usable_bytes) == (49, 4096)
    assert second.get(long.digests) == long.blocks
    before = {each.name for each in packs(url)}
    second.clear(salt="s")
    assert len(before - {each.name for each in packs(url)}) == 1
    third = listed(make_daemon(object_url=url, ram_gib=0.25))
    before = third.stats().object_requests
    assert third.get(long.digests + salted.digests) == long.blocks + [None] * 4
    assert third.stats().object_requests - before <= 48 // 8
    third.clear()
    assert not packs(url)


def test_expired_credentials_cost_misses_and_one_line_that_quotes_none(make_daemon, url, proxy):
    chain = Chain()
    stock(make_daemon(object_url=url), chain)
    client = listed(daemon := make_daemon(object_url=url))
    proxy.refusal = EXPIRED
    assert [client.get(chain.digests) for _ in range(5)] == [[None] * 4] * 5
    stats = client.stats()
    assert stats.object_state == "out" and "expired" in stats.object_trouble
    with pytest.raises(KvcachedError, match=r"object store may still hold .* expired") as failure:
        client.clear("another")
    proxy.refusal = None
    wait_until(lambda: client.get(chain.digests) == chain.blocks, "the tier to return")
    assert daemon.log.count("the object store fails") == 1
    shown = f"{daemon.log} {attrs.asdict(stats)} {failure.value}"
    assert not any(secret in shown for secret in (KEY_ID, SECRET, TOKEN))


async def test_the_bucket_pages_its_listing_and_reads_ranges(url, monkeypatch):
    monkeypatch.setattr(s3, "_PAGE_OBJECTS", 4)
    bucket, names = s3.S3Bucket(url), [f"folder/{number}" for number in range(8)]
    for name in (*names, "folder-2/0"):
        await bucket.write(name, memoryview(b"0123456789"))
    pages = [await bucket.list("folder", after) for after in ("", names[3], names[7])]
    assert [each.name for page in pages for each in page.objects] == names
    assert [page.is_last for page in pages] == [False, False, True]
    assert await bucket.read(names[0], 2, 5) == b"234"
    assert await bucket.read(names[0], 8, 50) == b"89"
    await bucket.delete([names[0], "folder/absent"])
    with pytest.raises(Missing):
        await bucket.read(names[0], 0, 1)


@pytest.mark.parametrize(
    ("refusal", "variables", "bucket", "words"),
    [
        (THROTTLED, {}, BUCKET, "throttling"),
        (UNHEARD_OF, {}, BUCKET, "answered 418"),
        (None, {"AWS_SECRET_ACCESS_KEY": "wrong"}, BUCKET, "credentials were refused"),
        (None, {"AWS_ACCESS_KEY_ID": "wrong"}, BUCKET, "credentials were refused"),
        (None, {}, "absent", "bucket does not exist"),
    ],
)
async def test_a_failure_names_its_cause(proxy, monkeypatch, refusal, variables, bucket, words):
    proxy.refusal = refusal
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(BucketError, match=words) as failure:
        await s3.S3Bucket(f"s3://{bucket}").list(PACKS, "")
    assert SECRET not in str(failure.value) and not failure.value.__context__


def test_a_daemon_serves_while_the_store_is_down_and_doctor_says_why(make_daemon, url, server):
    def examine(env):
        found = run_cli("doctor", "--json", "--config", daemon.config_path, env=env).stdout
        (check,) = (each for each in json.loads(found)["checks"] if each["name"] == "object store")
        return f"{check['verdict']} {check['detail']}"

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down, chain = server.environment(closed.getsockname()[1]), Chain()
        client = (daemon := make_daemon(object_url=url, env=down)).client()
        client.put(chain.scope, chain.digests, chain.blocks)
        assert client.get(chain.digests) == chain.blocks
        assert examine(down) == f"fail cannot list {url}: it refuses connections"
        assert daemon.stop() == 0
    assert examine({}).startswith("ok")


def test_the_library_is_needed_only_with_the_tier(make_daemon, url, tmp_path):
    script = "import sys, kvcached.daemon, kvcached.tools.doctor; print('obstore' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"False\n"
    hide = "import runpy, sys; sys.modules['obstore'] = None; runpy.run_module('kvcached', {}, "
    command = [sys.executable, "-c", hide + "'__main__')", "serve"]
    with pytest.raises(DaemonFailed, match=r"kv.object_url needs obstore.*extra `objects`"):
        make_daemon(object_url=url, command=command)
