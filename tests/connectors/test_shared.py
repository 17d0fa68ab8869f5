from unittest.mock import MagicMock

import pytest
import torch

from kvcached import InvalidRequest, Scope, Unavailable
from kvcached.connectors import Unsupported
from kvcached.connectors._shared import cuda, transfer
from kvcached.connectors._shared.engine import Engine
from kvcached.connectors._shared.identity import files_fingerprint
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.prefill import PrefillRate
from kvcached.connectors._shared.settings import SchedulerSettings, StorageSettings
from tests.support import wait_until

SCOPE = Scope(model="test", dtype="bfloat16", block_size=1)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
# Each gives three layers of 12 pages.
LAYOUTS = {
    "one allocation": lambda **where: list(torch.randn(3, 12, 2, 64, **where)),
    "page outermost": lambda **where: list(torch.randn(12, 3, 2, 64, **where).transpose(0, 1)),
    "heads outermost": lambda **where: list(torch.randn(3, 2, 12, 64, **where).transpose(1, 2)),
    "separate": lambda **where: [torch.randn(12, 2, 64, **where) for _ in range(3)],
}


@pytest.fixture
def link(daemon):
    link = Link(daemon.uds, timeout=30)
    yield link
    transfer.close(link)


def save(link, layers, digests, pages, **options):
    memory = transfer.pages_of(layers)
    return transfer.save(
        link, memory, SCOPE, digests, pages, parent=None, layers=3, fence=memory.fence(), **options
    )


@pytest.mark.parametrize("device", ["cpu", "staged", pytest.param("cuda", marks=needs_gpu)])
def test_blocks_move_between_any_layouts_and_pages(link, daemon, monkeypatch, device):
    if device == "staged":  # The CUDA path's gather and scatter, on a CPU and so with no streams.
        device = "cpu"
        monkeypatch.setattr(transfer, "Pages", cuda.CudaPages)
        for name in ("Stream", "stream", "current_stream", "device"):
            monkeypatch.setattr(torch.cuda, name, MagicMock())
        monkeypatch.setattr(cuda.pinned_arenas, "pin", lambda client: None)
    monkeypatch.setattr(transfer, "_BATCH_BLOCKS", 3)
    monkeypatch.setattr(cuda, "STAGING_BYTES", 2 * 768)
    sources, targets = [7, 0, 3, 11, 4], [1, 2, 9, 5, 0]
    for number, make_source in enumerate(LAYOUTS.values()):
        digests = SCOPE.digests([number] * 6)
        source = make_source(device=device, dtype=torch.bfloat16)
        assert save(link, source, digests[:5], sources) == 5
        layer = daemon.client().get(digests[:1], layer=2)[0]
        assert layer == source[2][7].cpu().contiguous().view(torch.uint8).numpy().tobytes()
        for make_target in LAYOUTS.values():
            target = make_target(device=device, dtype=torch.bfloat16)
            expected = torch.stack(target)
            expected[:, targets] = torch.stack(source)[:, sources]
            memory = transfer.pages_of(target)
            assert transfer.load(link, memory, digests, [*targets, 8], fence=memory.fence()) == 5
            assert torch.equal(torch.stack(target), expected)
    wait_until(lambda: link.client.stats().pinned_bytes == 0)


@needs_gpu
def test_a_save_waits_for_the_kernels_before_it(link, daemon):
    layers = LAYOUTS["one allocation"](device="cuda")
    torch.cuda._sleep(1_000_000_000)
    for layer in layers:
        layer.zero_()
    assert save(link, layers, SCOPE.digests([1]), [0]) == 1
    assert not any(daemon.client().get(SCOPE.digests([1]))[0])


@needs_gpu
def test_the_arena_is_pinned_again_after_a_restart(link, daemon):
    layers = LAYOUTS["one allocation"](device="cuda")
    for _ in range(2):
        wait_until(lambda: save(link, layers, SCOPE.digests([1]), [0]))
        assert torch.frombuffer(link.client.arena(), dtype=torch.uint8).is_pinned()
        daemon.restart(kill=True)


def test_pages_that_changed_during_the_copy_are_not_stored(link, daemon):
    answers = iter([True, False])
    digests = SCOPE.digests([1, 2])
    assert save(link, LAYOUTS["separate"](), digests, [0, 1], intact=lambda: next(answers)) == 0
    assert daemon.client().match(digests) == 0


def test_a_block_of_another_size_is_a_miss(link, daemon):
    digests = SCOPE.digests([1])
    daemon.client().put(SCOPE, digests, [b"short"])
    memory = transfer.pages_of(LAYOUTS["separate"]())
    assert transfer.load(link, memory, digests, [0], fence=None) == 0


def test_an_outage_is_waited_for_once(make_daemon, caplog):
    daemon, attempts = make_daemon(start=False), []
    link = Link(daemon.uds)

    def fail(client):
        attempts.append(client)
        raise Unavailable("silent")

    assert [link.call(fail, "default") for _ in range(5)] == ["default"] * 5
    assert len(attempts) == len(caplog.records) == 1
    daemon.start()
    wait_until(lambda: link.call(lambda client: client.stats(), None))
    link.close()


def test_a_folder_is_known_by_its_content(tmp_path):
    assert files_fingerprint(tmp_path) is None
    (tmp_path / "model.safetensors").write_bytes(b"one")
    first = files_fingerprint(tmp_path)
    (tmp_path / "README.md").write_text("notes")
    assert files_fingerprint(tmp_path) == first
    (tmp_path / "model.safetensors").write_bytes(b"two")
    assert files_fingerprint(tmp_path) != first


def test_a_subfolder_counts_only_for_the_shards_that_an_index_names(tmp_path):
    (tmp_path / "shards").mkdir()
    (tmp_path / "model.index.json").write_text('{"weight_map": {"w": "shards/1.safetensors"}}')
    (tmp_path / "broken.index.json").write_text("[]")
    (tmp_path / "shards/1.safetensors").write_bytes(b"old")
    first = files_fingerprint(tmp_path)
    (tmp_path / "shards/other.safetensors").write_bytes(b"unused")
    assert files_fingerprint(tmp_path) == first
    (tmp_path / "shards/1.safetensors").write_bytes(b"new")
    assert files_fingerprint(tmp_path) != first


def test_the_prefill_rate_ignores_short_runs_and_can_be_off():
    on, off = PrefillRate(), PrefillRate(enabled=False)
    for rate in (on, off):
        rate.observe(1000, 0.5)
        rate.observe(1, 0.5)
    assert (on.tokens_per_sec, off.tokens_per_sec) == (2000, None)


def test_a_page_that_is_saved_twice_fills_both_blocks(link, daemon):
    layers, digests = LAYOUTS["separate"](), SCOPE.digests([1, 2])
    assert save(link, layers, digests, [5, 5]) == 2
    expected = b"".join(layer[5].numpy().tobytes() for layer in layers)
    assert daemon.client().get(digests) == [expected] * 2


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (SchedulerSettings, {"socket": "/run/kv.sock"}, "extra has .*'socket'.*uds"),
        (SchedulerSettings, {"skip_slow_loads": "no"}, "true or false"),
        (SchedulerSettings, {"revision": 3}, "text"),
        (StorageSettings, {"revision": ""}, "text"),
        (StorageSettings, {"prefill_tokens_per_sec": 0}, "positive"),
        (StorageSettings, {"skip_slow_loads": True}, "unknown key.*prefill_tokens_per_sec"),
    ],
)
def test_wrong_settings_say_what_is_allowed(kind, given, message):
    with pytest.raises(InvalidRequest, match=message):
        kind.parse(given, "extra")


def test_an_engine_that_lacks_a_name_is_told_which_release_fits():
    engine = Engine("Torch", "torch", "2.14")
    engine.require([("torch", "Tensor.view")])
    with pytest.raises(Unsupported, match=r"Torch 2.* no torch\.Tensor\.gone.*Install Torch 2\.14"):
        engine.require([("torch", "Tensor.gone")])

    @engine.expecting_tested_interface()
    def read(name):
        return getattr(torch, name)

    assert read("Tensor") is torch.Tensor
    with pytest.raises(Unsupported, match=r"does not fit.*gone.*Install Torch 2\.14"):
        read("gone")
