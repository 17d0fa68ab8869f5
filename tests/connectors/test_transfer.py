"""Loads and saves against real daemons."""

import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvcached import InvalidRequest, accel
from kvcached.client import leases
from kvcached.client.session import Session
from kvcached.connectors._shared import saving, transfer
from kvcached.connectors._shared.pages import Pages
from tests.connectors import copying
from tests.connectors.copying import (
    PATHS,
    SCOPE,
    block_of,
    load,
    needs_gpu,
    noise,
    save,
    start_save,
    take_path,
)
from tests.support import wait_until

fake_cuda, link, open_link = copying.fake_cuda, copying.link, copying.open_link

needs_native = pytest.mark.skipif(not accel.ENABLED, reason="no native extension")
# Each gives three layers of 12 pages.
LAYOUTS = {
    "one allocation": lambda **where: list(torch.randn(3, 12, 2, 64, **where)),
    "page outermost": lambda **where: list(torch.randn(12, 3, 2, 64, **where).transpose(0, 1)),
    "heads outermost": lambda **where: list(torch.randn(3, 2, 12, 64, **where).transpose(1, 2)),
    "padded": lambda **where: list(torch.randn(3, 12, 2, 67, **where)[..., :64]),
    "separate": lambda **where: [torch.randn(12, 2, 64, **where) for _ in range(3)],
}


def chain(blocks, seed=0):
    return SCOPE.digests([seed] * blocks)


@pytest.fixture
def held_checksums(monkeypatch, link):
    """Checksums wait until this event is set."""
    go, checksums = threading.Event(), leases.checksums
    monkeypatch.setattr(leases, "checksums", lambda *a: go.wait(60) and checksums(*a))
    yield go
    go.set()


@pytest.mark.parametrize("path", PATHS)
def test_blocks_move_between_any_layouts_and_pages(open_link, daemon, monkeypatch, path):
    device, way = take_path(path, monkeypatch)
    link = open_link(daemon)
    monkeypatch.setattr(transfer, "_LOAD_BATCH_BLOCKS", 3)
    monkeypatch.setattr(saving, "MAX_BATCH", 2)
    sources, targets = [7, 0, 3, 11, 7], [1, 2, 9, 5, 0]
    for number, make_source in enumerate(LAYOUTS.values()):
        digests, source = chain(6, number), make_source(device=device, dtype=torch.bfloat16)
        assert save(link, Pages(source), digests[:5], sources, layers=3) == 5
        assert daemon.client().get(digests[:5]) == [block_of(source, page) for page in sources]
        assert daemon.client().get(digests[:1], layer=2) == [block_of(source[2:], 7)]
        for make_target in LAYOUTS.values():
            target = make_target(device=device, dtype=torch.bfloat16)
            expected = torch.stack(target)
            expected[:, targets] = torch.stack(source)[:, sources]
            assert load(link, memory := Pages(target), digests, [*targets, 8]) == 5
            assert torch.equal(torch.stack(target), expected)
            assert memory.way == way
    wait_until(lambda: link.client.stats().pinned_bytes == 0)


def test_stored_bytes_are_those_of_the_first_release(link, daemon):
    keys = torch.arange(12, dtype=torch.int16).view(2, 3, 2).transpose(0, 1)
    state = torch.arange(100, 112, dtype=torch.uint8).view(3, 4)[:, :3]
    assert save(link, Pages([keys, state]), chain(2), [2, 0]) == 2
    stored = [block.hex() for block in daemon.client().get(chain(2))]
    assert stored == ["040005000a000b006c6d6e", "0000010006000700646566"]


@needs_gpu
@pytest.mark.parametrize("way", ["kernel", "dma", "torch"])
def test_a_cuda_save_waits_for_the_kernels_before_it(link, daemon, way):
    layers = LAYOUTS["one allocation"](device="cuda")
    transfer.self_test(memory := Pages(layers, way), [0])
    torch.cuda._sleep(1_000_000_000)
    for layer in layers:
        layer.zero_()
    assert save(link, memory, chain(1), [0]) == 1
    assert not any(daemon.client().get(chain(1))[0])


@pytest.mark.parametrize("way", ["kernel", "dma"])
def test_a_batch_is_one_launch_after_its_fence(fake_cuda, link, daemon, way):
    layers = [noise(40, 48) for _ in range(5)]
    transfer.connect(link, memory := Pages(layers, way))
    wait_until(lambda: transfer.pinned_bytes(link))
    assert save(link, memory, chain(40), range(40), fence=layers[0].zero_) == 40
    assert daemon.client().get(chain(1))[0][:48] == bytes(48)
    assert load(link, memory, chain(40), range(40), fence=lambda: layers[0].fill_(1)) == 40
    assert not layers[0].any()
    assert fake_cuda.launches == [way, way]


def count_python_lines(action):
    lines = 0

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return lines


@needs_native
def test_python_does_no_work_for_each_block_or_layer(link):
    def lines(blocks, layers):
        memory, digests = Pages([noise(blocks, 4) for _ in range(layers)]), chain(blocks, layers)
        saving = count_python_lines(lambda: save(link, memory, digests, range(blocks)))
        return saving + count_python_lines(lambda: load(link, memory, digests, range(blocks)))

    lines(1, 1)
    assert lines(1000, 500) < lines(2, 2) + 200


@needs_native
def test_a_hit_in_ram_takes_no_round_trip_and_is_counted(link, daemon, monkeypatch):
    memory = Pages([noise(8, 64)])
    save(link, memory, chain(8), range(8))
    with monkeypatch.context() as patch:
        patch.setattr(Session, "exchange", None)
        assert load(link, memory, chain(8), range(8)) == 8
    assert load(link, memory, chain(8, seed=1), range(8)) == 0
    wait_until(lambda: (stats := daemon.client().stats()).hits == stats.misses == 8)


@needs_native
@pytest.mark.parametrize("fate", ["cleared", "on the SSD", "killed"])
def test_a_block_that_goes_during_its_copy_is_not_trusted(link, daemon, monkeypatch, fate):
    source, target = [noise(2, 1 << 20)], [noise(2, 1 << 20)]
    save(link, Pages(source), chain(2), [0, 1])
    client, write = daemon.client(timeout=60), Pages.write

    def write_after_the_change(*arguments):
        monkeypatch.setattr(Pages, "write", write)
        if fate == "killed":
            daemon.kill()
        else:
            client.clear() if fate == "cleared" else client.flush()
            for seed in range(1, 40):
                client.put(SCOPE, chain(4, seed), [b"x" * (1 << 20)] * 4)
        write(*arguments)

    monkeypatch.setattr(Pages, "write", write_after_the_change)
    count = load(link, Pages(target), chain(2), [0, 1])
    assert count == (2 if fate == "on the SSD" else 0)
    assert torch.equal(target[0], source[0] if count else torch.zeros_like(source[0]))


def test_a_load_that_nobody_wants_stops(link, monkeypatch):
    memory = Pages([noise(8, 64)])
    save(link, memory, chain(8), range(8))
    assert load(link, memory, chain(8), range(8), wanted=lambda: False) == 0


def test_pages_that_changed_during_the_copy_are_not_stored(link, daemon):
    answers = iter([True, False])
    assert save(link, Pages([noise(2, 8)]), chain(2), [0, 1], intact=lambda: next(answers)) == 0
    assert daemon.client().match(chain(2)) == 0
    wait_until(lambda: link.client.stats().reserved_bytes == 0)


def test_a_block_of_another_size_is_a_miss(link, daemon):
    daemon.client().put(SCOPE, chain(1), [b"short"])
    assert load(link, Pages([noise(1, 8)]), chain(1), [0]) == 0
    assert save(link, Pages([noise(1, 8)]), chain(1), [0]) == 0


def test_a_failed_copy_raises_and_leaves_no_reservation(link, monkeypatch):
    monkeypatch.setattr(saving, "MAX_BATCH", 1)
    with pytest.raises(IndexError):
        save(link, Pages([noise(3, 8)]), chain(3), [0, 3, 1])
    wait_until(lambda: link.client.stats().reserved_bytes == 0)
    assert link.client.match(chain(3)) == 1


def test_pages_are_free_before_their_checksums_and_children_follow(link, daemon, held_checksums):
    layers, digests = [noise(6, 4096)], chain(6)
    expected, memory = [block_of(layers, page) for page in range(6)], Pages(layers)
    first = start_save(link, memory, digests[:2], [0, 1])
    second = start_save(link, memory, digests[2:4], [2, 3], digests[1])
    third = start_save(link, memory, digests[4:], [4, 5], digests[3])
    layers[0].zero_()
    order = []
    for saved in (third, first, second):
        saved.add_done_callback(order.append)
    assert not (order or first.cancel() or daemon.client().match(digests))
    held_checksums.set()
    assert [saved.result(60) for saved in (first, second, third)] == [2, 2, 2]
    wait_until(lambda: order == [first, second, third])
    assert daemon.client().get(digests) == expected


def test_the_pipeline_is_bounded(link, monkeypatch, held_checksums):
    monkeypatch.setattr(saving, "MAX_BATCH", 1)
    most = (saving.MAX_UNCOMMITTED_BATCHES + 2) * 4096
    with ThreadPoolExecutor() as pool:
        saved = pool.submit(save, link, Pages([noise(20, 4096)]), chain(20), range(20))
        wait_until(lambda: link.client.stats().reserved_bytes >= most)
        with pytest.raises(TimeoutError):
            saved.result(0.2)
        reserved = link.client.stats().reserved_bytes
        held_checksums.set()
        assert (reserved, saved.result(60)) == (most, 20)


def test_a_daemon_that_dies_before_the_commit_gives_zero(link, daemon, held_checksums):
    saved = start_save(link, Pages([noise(1, 8)]), chain(1), [0])
    daemon.kill()
    held_checksums.set()
    assert saved.result(60) == save(link, Pages([noise(1, 8)]), chain(1), [0]) == 0


@pytest.mark.parametrize("path", ["native", "numpy"])
def test_what_counts_as_saved_survives_a_kill(open_link, make_daemon, tmp_path, monkeypatch, path):
    take_path(path, monkeypatch)
    daemon = make_daemon(ram_path=tmp_path / "arena", ssd_gib=0)
    link, layers = open_link(daemon), [noise(40, 100_000) for _ in range(4)]
    assert save(link, Pages(layers), chain(40), range(40)) == 40
    daemon.restart(kill=True)
    target = [torch.zeros_like(layer) for layer in layers]
    # The new daemon serves a block only if its checksum is right.
    assert load(link, Pages(target), chain(40), range(40)) == 40
    assert all(map(torch.equal, layers, target))


def test_long_saves_from_many_threads_get_whole_into_a_full_cache(open_link, make_daemon):
    link = open_link(make_daemon(ram_gib=1 / 256, ssd_gib=0))
    layers = [noise(32, 1 << 16)]

    def save_and_load(seed, count):
        numbers, target = random.Random(seed).sample(range(32), count), [noise(count, 1 << 16)]
        saved = save(link, Pages(layers), chain(count, seed), numbers)
        loaded = load(link, Pages(target), chain(count, seed), range(count))
        assert all(block_of(target, at) == block_of(layers, numbers[at]) for at in range(loaded))
        return saved

    assert [save_and_load(seed, 32) for seed in range(4)] == [32] * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(save_and_load, range(4, 20), [8] * 16)) == [8] * 16


@pytest.mark.parametrize("has_collected", [False, True])
@pytest.mark.parametrize("part", [lambda b: b, lambda b: b[8:]], ids=["whole", "slice"])
def test_a_commit_refuses_while_a_tensor_could_write(daemon, part, has_collected):
    client = daemon.client()
    with client.reserve(SCOPE, chain(2), [64, 64]) as room:
        for buffer in room.buffers:
            tensor = torch.frombuffer(part(buffer), dtype=torch.uint8)[-1:]
        if has_collected:
            gc.collect(0)
        with pytest.raises(InvalidRequest, match="still lives"):
            room.commit()
        tensor.fill_(7)
        del tensor
        assert room.commit() == 2
        with pytest.raises(ValueError, match="released"):
            buffer[0] = 1
    assert client.get(chain(2))[1][-1] == 7
