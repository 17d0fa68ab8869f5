"""Packed and plain blocks side by side, in real daemons."""

import pytest
import torch

from kvcached import InvalidRequest
from kvcached.connectors._shared import saving, transfer
from kvcached.connectors._shared.pages import Pages
from kvcached.wire.packed import MAGIC
from tests.connectors import copying
from tests.connectors.copying import PACKING_PATHS, SCOPE, block_of, kv, load, save, take_path
from tests.support import wait_until

fake_cuda, link, open_link = copying.fake_cuda, copying.link, copying.open_link

LAYERS, VALUES = 3, 6144
PLAIN, PACKED = 36864, 28356


@pytest.fixture
def daemon(shared_daemon):
    shared_daemon.client().clear()
    return shared_daemon


def layers_with(noisy=(), pages=6, device="cpu", seed=0):
    layers = kv(LAYERS, pages, VALUES, device=device, seed=seed)
    for page in noisy:
        layers.view(torch.uint8)[:, page].random_(256)
    return layers


def chain(blocks, seed=0):
    return SCOPE.digests([seed] * blocks)


def sizes(daemon, digests):
    return list(map(len, daemon.client().get(digests)))


def assert_loads(link, digests, source, *, pack):
    target, pages = torch.zeros_like(source), range(len(digests))
    assert load(link, Pages(list(target), pack=pack), digests, pages) == len(digests)
    assert torch.equal(target.view(torch.int16), source.view(torch.int16))


@pytest.mark.parametrize("path", PACKING_PATHS)
def test_what_does_not_pack_is_stored_plain_and_any_engine_loads_both(
    open_link, daemon, monkeypatch, path
):
    device, _ = take_path(path, monkeypatch)
    monkeypatch.setattr(saving, "MAX_BATCH", 2)
    link, source = open_link(daemon), layers_with([3], device=device)
    assert save(link, Pages(list(source), pack=True), chain(6), range(6), layers=LAYERS) == 6
    expected = [PACKED] * 3 + [PLAIN] + [PACKED] * 2
    assert sizes(daemon, chain(6)) == expected
    assert daemon.client().get(chain(6))[3] == block_of(source, 3)
    counted = {"saved_kv_bytes": 6 * PLAIN, "saved_stored_bytes": sum(expected)}
    assert transfer.saved_bytes(link) == counted
    for pack in (True, False):
        assert_loads(link, chain(6), source, pack=pack)
    wait_until(lambda: link.client.stats().pinned_bytes == 0)


def test_a_packed_batch_is_one_launch_and_noise_is_copied_once_it_is_expected(
    fake_cuda, link, daemon
):
    source = layers_with([1], pages=2)
    transfer.connect(link, memory := Pages(list(source), "kernel", pack=True))
    wait_until(lambda: transfer.pinned_bytes(link))

    def launches(call, seed, pages):
        fake_cuda.launches.clear()
        assert call(link, memory, chain(len(pages), seed), pages) == len(pages)
        return fake_cuda.launches

    assert launches(save, 0, [0, 0]) == ["pack"]
    assert launches(load, 0, [0, 0]) == ["unpack"]
    assert launches(save, 1, [1]) == ["pack", "check", "kernel"]
    assert launches(save, 2, [1]) == ["check", "kernel"]
    assert launches(save, 3, [0]) == ["check", "pack"]
    assert launches(save, 4, [0]) == ["pack"]


@pytest.mark.parametrize("first_packs", [True, False])
def test_engines_that_differ_in_packing_continue_each_others_chains(link, daemon, first_packs):
    source = layers_with()
    for pack, count in ((first_packs, 3), (not first_packs, 6)):
        memory = Pages(list(source), pack=pack)
        assert save(link, memory, chain(count), range(count), layers=LAYERS) == count
    head, tail = (PACKED, PLAIN) if first_packs else (PLAIN, PACKED)
    assert sizes(daemon, chain(6)) == [head] * 3 + [tail] * 3
    assert_loads(link, chain(6), source, pack=False)


def test_a_reader_that_expects_the_plain_size_is_refused(link, daemon):
    """The first release's connectors compare a view's size, or call `get_into`."""
    source, client = layers_with(), daemon.client()
    assert save(link, Pages(list(source), pack=True), chain(2), range(2)) == 2
    with client.view(chain(2)) as views:
        assert [view.nbytes < PLAIN for view in views] == [True, True]
    page = bytearray(PLAIN)
    with pytest.raises(InvalidRequest, match="but the stored block has"):
        client.get_into(chain(1), [page])
    assert not any(page)


def test_a_plain_block_that_starts_as_a_packed_one_is_loaded_as_it_is(link, daemon):
    source = layers_with(pages=1)
    assert save(link, Pages(list(source), pack=True), chain(1), [0]) == 1
    lookalike = bytearray(daemon.client().get(chain(1))[0].ljust(PLAIN, b"\0"))
    daemon.client().put(SCOPE, chain(1, 1), [lookalike])
    expected = torch.frombuffer(lookalike, dtype=torch.bfloat16).view(source.shape)
    assert_loads(link, chain(1, 1), expected, pack=True)


@pytest.mark.parametrize("path", ["native", "numpy"])
@pytest.mark.parametrize("start", [b"KVP\x02", MAGIC + bytes(4), b"none"])
def test_a_foreign_block_of_the_packed_size_ends_a_load(link, daemon, monkeypatch, path, start):
    take_path(path, monkeypatch)
    source, client = layers_with(pages=3), daemon.client()
    assert save(link, Pages(list(source), pack=True), chain(3), range(3)) == 3
    blocks = client.get(chain(3))
    blocks[1] = start + blocks[1][len(start) :]
    client.put(SCOPE, chain(3, 1), blocks)
    target = layers_with(pages=3, seed=1)
    assert load(link, Pages(list(target)), chain(3, 1), range(3)) == 1
    assert torch.equal(target[:, 0], source[:, 0])
    assert not target[:, 1:].any()


def test_packed_blocks_come_back_from_the_ssd(open_link, daemon):
    source = layers_with([4])
    memory = Pages(list(source), pack=True)
    assert save(open_link(daemon), memory, chain(6), range(6), layers=LAYERS) == 6
    daemon.client().flush()
    daemon.restart(kill=True)
    assert_loads(open_link(daemon), chain(6), source, pack=True)
