import pytest
import torch

from kvcached import InvalidRequest, Unavailable
from kvcached.connectors import Unsupported
from kvcached.connectors._shared.engine import Engine
from kvcached.connectors._shared.identity import files_fingerprint
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.prefill import PrefillRate
from kvcached.connectors._shared.settings import SchedulerSettings, StorageSettings
from tests.support import wait_until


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
