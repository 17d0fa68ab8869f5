"""Pinning the arenas of real daemons, with CUDA faked unless a test's name says otherwise."""

import threading
from pathlib import Path

import pytest
import torch

from kvcached.connectors._shared import arena, transfer
from kvcached.connectors._shared.pages import Pages
from tests.connectors import copying
from tests.connectors.copying import SCOPE, load, needs_gpu, noise, save
from tests.connectors.fake_cuda import OUT_OF_MEMORY
from tests.disk.faults import mounted
from tests.support import wait_until

fake_cuda, link, open_link = copying.fake_cuda, copying.link, copying.open_link

MIB = 1 << 20


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(arena, "PIECE_BYTES", 4 * MIB)


def round_trip(link, seed, device="cpu", way="dma"):
    """Blocks of 3 MiB, which cross the pieces' borders."""
    source, target = ([noise(4, 3 * MIB, device=device)] for _ in range(2))
    digests, memory = SCOPE.digests([seed] * 4), Pages(target, way)
    assert save(link, Pages(source, way), digests, range(4)) == 4
    assert load(link, memory, digests, range(4)) == 4
    assert torch.equal(source[0], target[0])
    assert memory.way == way


def wait_until_pinned(link):
    wait_until(lambda: transfer.pinned_bytes(link) == len(link.client.arena()))


def connect(link):
    transfer.connect(link, Pages([noise(1, 8)], "dma"))


def test_transfers_are_served_at_every_stage_of_pinning(fake_cuda, link):
    permits = threading.Semaphore(0)
    fake_cuda.before_register = lambda: 0 if permits.acquire(timeout=60) else OUT_OF_MEMORY
    connect(link)
    try:
        for pieces in range(4):
            wait_until(lambda: transfer.pinned_bytes(link) == pieces * 4 * MIB)  # noqa: B023
            round_trip(link, pieces)
            link.client.clear()
            permits.release()
    finally:
        permits.release(100)
    wait_until_pinned(link)
    assert max(fake_cuda.registered.values()) == 4 * MIB
    assert fake_cuda.registering_threads == {"kvcached-pin"}
    transfer.close(link)
    assert not fake_cuda.registered


def test_a_refusal_to_pin_is_logged_once_and_costs_no_block(fake_cuda, link, caplog):
    fake_cuda.before_register = lambda: OUT_OF_MEMORY if fake_cuda.registered else 0
    connect(link)
    wait_until(lambda: "pinned only 4 of" in caplog.text)
    round_trip(link, 0)
    assert len(caplog.records) == 1


def test_an_idle_engine_lets_go_of_a_dead_daemon_and_pins_the_next(
    fake_cuda, open_link, make_daemon, tmp_path
):
    with mounted(tmp_path, "tmpfs", "size=100m") as folder:
        daemon = make_daemon(start=False, ram_path=folder / "arena", ssd_gib=0)
        connect(link := open_link(daemon))
        wait_until(lambda: not link.up)
        daemon.start()
        wait_until(lambda: sum(fake_cuda.registered.values()) == 64 * MIB)
        round_trip(link, 0)
        maps = Path("/proc/self/maps")
        assert str(tmp_path) in maps.read_text()
        daemon.kill()
        wait_until(lambda: str(tmp_path) not in maps.read_text(), "the unmapping", timeout=20)
        assert not fake_cuda.registered
        # This fits only if the old arena is gone.
        daemon.restart(ram_gib=80 / 1024)
        wait_until(lambda: sum(fake_cuda.registered.values()) == 80 * MIB)
        round_trip(link, 1)


def test_memory_stays_pinned_under_a_copy_whose_daemon_died(fake_cuda, link, daemon):
    connect(link)
    wait_until_pinned(link)
    seen = []

    def fence():
        daemon.kill()
        threading.Event().wait(0.3)
        seen.append(sum(fake_cuda.registered.values()))

    assert save(link, Pages([noise(1, 8)], "dma"), SCOPE.digests([1]), [0], fence=fence) == 0
    assert seen == [64 * MIB]
    wait_until(lambda: not fake_cuda.registered)


def test_an_arena_that_is_only_a_window_is_never_pinned(fake_cuda, link):
    transfer.runs.session_of(link.client).welcome.direct = False
    connect(link)
    round_trip(link, 0)
    assert not fake_cuda.registering_threads


@needs_gpu
@pytest.mark.parametrize("way", ["kernel", "dma"])
def test_cuda_pins_the_arena_again_after_a_restart(link, daemon, way):
    for seed in range(2):
        transfer.connect(link, Pages([noise(1, 8, device="cuda")], way))
        wait_until_pinned(link)
        assert torch.frombuffer(link.client.arena(), dtype=torch.uint8).is_pinned()
        round_trip(link, seed, "cuda", way)
        daemon.restart(kill=True)
        wait_until(lambda: link.call(lambda client: client.stats(), None))
