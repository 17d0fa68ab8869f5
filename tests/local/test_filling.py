"""Getting the RAM tier's memory at start-up."""

import os
import socket
import sys
import threading
import urllib.error
import urllib.request

import pytest

from kvcached.abc import StorageSettings
from kvcached.backends import numa
from kvcached.backends.ram import SharedMemory
from kvcached.services.warm import cells
from kvcached.wire import ledger
from tests.local.blocks import MIB

# A fill that goes on for as long as the daemon lets it.
ENDLESS_FILL = """
import runpy, time
from kvcached.backends.ram import SharedMemory
def prefault(self, advance):
    while True:
        advance(1)
        time.sleep(0.01)
SharedMemory.prefault = prefault
runpy.run_module("kvcached", run_name="__main__")
"""


def test_probes_systemd_and_sigterm_are_answered_during_the_fill(make_daemon):
    command = [sys.executable, "-c", ENDLESS_FILL, "serve"]
    daemon = make_daemon(start=False, command=command, ram_gib=0.5)
    daemon.env["NOTIFY_SOCKET"] = str(daemon.uds.with_name("notify"))
    get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(daemon.env["NOTIFY_SOCKET"])
        manager.settimeout(60)
        daemon.start(wait=False)
        progress = b"STATUS=filling RAM: 0 of 512 MiB\nEXTEND_TIMEOUT_USEC=601000000"
        assert manager.recv(200) == progress
        with get(f"http://{daemon.admin_listen}/healthz", timeout=60) as reply:
            assert reply.read() == b"ok\n"
        with pytest.raises(urllib.error.HTTPError, match="503") as refusal:
            get(f"http://{daemon.admin_listen}/readyz", timeout=60)
        refusal.value.close()
        assert daemon.stop() == 0
        while manager.recv(200) != b"STOPPING=1":
            pass
        assert manager.recv(200).endswith(b"EXTEND_TIMEOUT_USEC=20100000")
    assert "filling RAM: 0 of 512 MiB" in daemon.log
    assert "Traceback" not in daemon.log


def test_a_fill_that_was_cut_short_is_finished_and_keeps_the_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(numa, "MAX_THREADS", 1)
    settings, done = StorageSettings(80 * MIB + 4096, tmp_path / "arena"), []

    def stop(_):
        raise Stopped

    first = SharedMemory(settings)
    with pytest.raises(Stopped):
        first.prefault(stop)
    first.buffer[:4] = b"kept"
    first.close()
    assert settings.path.stat().st_blocks * 512 < settings.capacity_bytes
    second = SharedMemory(settings)
    second.prefault(done.append)
    assert second.buffer[:4] == b"kept"
    second.close()
    assert settings.path.stat().st_blocks * 512 >= sum(done) == settings.capacity_bytes


class Stopped(Exception):
    pass


def test_pieces_are_visited_once_and_on_a_thread_for_each_core():
    cpus = frozenset(os.sched_getaffinity(0))
    threads = min(len(cpus), numa.MAX_THREADS)
    together, seen = threading.Barrier(threads, timeout=60), []

    def work(start, length):
        together.wait()
        seen.append((start, length))

    size = 20 * threads - 3
    numa.visit(numa.divide(size, 1, [numa.Node(0, cpus, 1)]), 10, work, lambda _: None)
    assert sorted(seen) == [(start, min(10, size - start)) for start in range(0, size, 10)]


def test_a_ledger_that_is_written_through_a_mapping_reads_back(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "hugetlb_page_bytes", lambda fd: 2 * MIB)
    monkeypatch.setattr(os, "pwrite", None)
    arena = tmp_path / "arena"
    first = cells.CellFile(arena, MIB)
    arena.write_bytes(bytes(MIB))
    (cell,) = ledger.pack_lease(7, [(1, 4096)])
    numbers = first.add([cell] * (2 * MIB // ledger.CELL_BYTES))
    first.remove(numbers[1:-1])
    first.close()
    second = cells.CellFile(arena, MIB)
    assert [number for number, _ in second.found] == [numbers[0], numbers[-1]]
    assert not {0, numbers[0], numbers[-1]} & set(second.add([cell] * 30_000))
    second.close()
