import contextlib
import http.client
import socket
import sys

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvcached.logs import printable
from kvcached.services.api.admin.server import MAX_CONNECTIONS
from tests.admin.conftest import HOSTILE, HOSTILE_NAME
from tests.support import DaemonFailed, wait_until


def get(daemon, path, method="GET"):
    return httpx.request(method, f"http://{daemon.admin_listen}{path}", trust_env=False, timeout=30)


def test_metrics_count_each_read_for_its_tier(used):
    label = printable(HOSTILE)
    text = get(used, "/metrics").text
    samples = {
        (sample.name.removeprefix("cgn_kvcached_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    expected = {
        ("blocks", "ram"): 7,
        ("blocks", "ssd"): 3,
        ("bytes", "ram"): 7 * 4096,
        ("hits_total", "ram"): 5,
        ("hits_total", "ssd"): 3,
        ("hits_total", "remote"): 2,
        ("misses_total",): 1,
        ("engines",): 2,
        ("requests_total", "not_cacheable"): 1,
        ("missed_tokens_total", "not_cacheable"): 40,
        ("tokens_saved_total", HOSTILE_NAME, label, label): 100,
        ("prefill_seconds_saved_total", HOSTILE_NAME, label, label): 2,
        ("prompt_tokens_total", HOSTILE_NAME, label, "engine", label): 20,
        ("held_bytes",): 7 * 4096,
        ("usable_bytes",): 7 * 4096,
        ("put_bytes_total",): 2 * 4096,
        ("lost_bytes_total", "ssd_too_slow"): 0,
        ("lookup_seconds_count", "hit", "ram"): 1,
        ("lookup_seconds_count", "hit", "ssd"): 1,
        ("lookup_seconds_count", "hit", "remote"): 1,
        ("lookup_seconds_count", "miss", "ram"): 1,
        ("evictions_total", "ssd"): 0,
        ("quic_pulls_total", "hit"): 2,
        ("rdma_fallbacks_total",): 0,
        ("peers", "answering"): 1,
        ("fallback", "buffered"): 1,
    }
    assert {key: samples[key] for key in expected} == expected
    assert samples["matched_blocks_total", "hit"] >= 7
    assert sum(count for key, count in samples.items() if key[0] == "tokens_saved_total") == 260


def test_a_connection_that_its_caller_closed_is_not_counted(used):
    for _ in range(8):
        with contextlib.ExitStack() as kept_alive:
            for _ in range(MAX_CONNECTIONS // 8):
                prober = http.client.HTTPConnection(used.admin_listen, timeout=30)
                kept_alive.callback(prober.close)
                prober.request("GET", "/healthz")
                assert prober.getresponse().read() == b"ok\n"


def test_the_port_is_read_only_and_outlasts_nonsense(used):
    host, port = used.admin_listen.split(":")
    for nonsense in (b"\x00\xff" * 50 + b"\r\n\r\n", b"GET /" + b"a" * 100_000, b"GET / HT"):
        with socket.create_connection((host, int(port))) as raw:
            raw.sendall(nonsense)
    assert get(used, "/", "POST").status_code == 405
    assert get(used, "/../config.toml").status_code == 404
    assert get(used, "/healthz", "HEAD").status_code == 200
    assert get(used, "/readyz").text == "ready\n"


SLOW_START = """
import sys, trio
from kvcached.cli import main
from kvcached.services.tiers import manager
manager.Lister.run = lambda *_: trio.sleep_forever()
sys.exit(main())
"""


def test_a_starting_daemon_is_healthy_but_not_ready(make_daemon):
    daemon = make_daemon(start=False, command=[sys.executable, "-c", SLOW_START, "serve"])
    daemon.start(wait=False)

    def is_healthy():
        with contextlib.suppress(httpx.ConnectError):
            return get(daemon, "/healthz").status_code == 200

    wait_until(is_healthy)
    assert get(daemon, "/readyz").status_code == 503
    assert get(daemon, "/metrics").status_code == 200
    assert daemon.stop() == 0


def test_a_busy_port_stops_the_start_unless_it_is_the_default(used, make_daemon):
    with pytest.raises(DaemonFailed, match=r"kv\.admin_listen"):
        make_daemon(admin_listen=used.admin_listen)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Then someone else keeps it busy.
            stack.enter_context(socket.create_server(("127.0.0.1", 9091)))
        assert "no metrics and no status page" in make_daemon(admin_listen=None).log
