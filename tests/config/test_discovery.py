from pathlib import Path

import pytest

from kvcached import Client, Unavailable
from kvcached.discovery import default_uds, state_dir, uds_candidates


def test_state_dir(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    assert state_dir() == Path("/state/kvcached")
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    assert state_dir() == Path("/home/me/.local/state/kvcached")


def test_the_default_socket_is_the_systems_if_its_folder_is_there(system):
    assert default_uds() == state_dir() / "kv.sock"
    system.mkdir()
    assert default_uds() == system / "kv.sock"


def test_a_named_socket_is_the_only_one_tried(system, monkeypatch, tmp_path):
    assert uds_candidates() == [system / "kv.sock", state_dir() / "kv.sock"]
    system.mkdir()
    (system / "cognitora.toml").write_text('[kv]\r\nuds = "/configured"', encoding="utf-8-sig")
    assert uds_candidates() == [Path("/configured")]
    (tmp_path / "named.toml").write_text('kv.uds = "/in-named"')
    monkeypatch.setenv("CGN_CONFIG", str(tmp_path / "named.toml"))
    assert uds_candidates() == [Path("/in-named")]
    monkeypatch.setenv("KVCACHED_KV_UDS", "/overridden")
    assert uds_candidates() == [Path("/overridden")]
    monkeypatch.setenv("KVCACHED_UDS", "/named")
    assert uds_candidates() == [Path("/named")]


@pytest.mark.parametrize("content", [None, "[", "kv = 1", "kv.uds = 1"])
def test_a_named_config_that_cannot_be_read_leads_to_no_daemon(monkeypatch, tmp_path, content):
    if content:
        (tmp_path / "named.toml").write_text(content)
    monkeypatch.setenv("CGN_CONFIG", str(tmp_path / "named.toml"))
    with pytest.raises(Unavailable, match=r"named\.toml.*KVCACHED_UDS"), Client() as cache:
        cache.stats()


@pytest.mark.parametrize("content", ["[", "kv = 1", "kv = []", "kv.uds = 1", 'kv.uds = ""', ""])
def test_a_config_without_a_socket_leaves_the_defaults(system, content):
    system.mkdir()
    (system / "cognitora.toml").write_text(content)
    assert uds_candidates() == [system / "kv.sock", state_dir() / "kv.sock"]


def test_a_daemon_that_names_no_config_stands_only_for_the_systems(system, monkeypatch, tmp_path):
    system.mkdir()
    for config in (system / "cognitora.toml", tmp_path / "named.toml"):
        config.write_text("")
    monkeypatch.setenv("CGN_CONFIG", str(system / "cognitora.toml"))
    assert uds_candidates() == [system / "kv.sock", state_dir() / "kv.sock"]
    monkeypatch.setenv("CGN_CONFIG", str(tmp_path / "named.toml"))
    with pytest.raises(Unavailable, match=r"named\.toml.*KVCACHED_UDS"):
        uds_candidates()
