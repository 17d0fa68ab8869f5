import os
import shutil

import pytest

from kvcached import InvalidRequest, KvcachedError, Unavailable
from kvcached.connectors._shared.identity import fingerprint
from kvcached.core import marks
from kvcached.errors import FormatError
from kvcached.tools import control
from kvcached.wire import local
from kvcached.wire.marks import pack_marks, unpack_marks
from kvcached.wire.selector import Selector
from tests.cluster.helpers import chain
from tests.support.daemon import run_cli

SALT = "sécret of team a"


def test_only_that_salt_goes_and_it_never_comes_back(make_daemon, tmp_path):
    daemon = make_daemon(ram_path=tmp_path / "arena")
    cache = daemon.client(timeout=30)
    gone = [chain("m", salt=SALT).put(cache), chain("n", salt=fingerprint(SALT)).put(cache)]
    kept = [chain("m", **fields).put(cache) for fields in ({}, {"salt": "b"}, {"adapter": SALT})]
    assert cache.retain(gone[0].digests, 1000) == 8
    cache.flush()
    shutil.copytree(daemon.ssd_dir, tmp_path / "backup")
    pending = chain("pending", 1, salt=SALT)
    with cache.reserve(pending.scope, pending.digests, [4096]) as room:
        assert cache.clear(salt=SALT) == 16
        assert room.commit() == 0
    later = chain("later", salt=SALT).put(cache)
    daemon.kill()
    for file in (tmp_path / "backup").glob("*.kvb"):  # As if no deletion had reached the disk.
        shutil.copy(file, daemon.ssd_dir)
    daemon.start()
    assert [cache.get(each.digests) for each in gone] == [[None] * 8] * 2
    assert all(cache.get(each.digests) == each.blocks for each in [*kept, later])
    assert f"clearing salt #{fingerprint(SALT)[:8]} of every model, for " in daemon.log
    assert f"(process {os.getpid()})" in daemon.log
    assert "team a" not in daemon.log + (daemon.ssd_dir / "clear-marks.json").read_text()


def test_with_a_model_both_must_fit(cache):
    both, *others = (chain(m, salt=s).put(cache) for m, s in ("ma", "mb", "na"))
    assert cache.clear("m", salt="a") == 8
    assert [cache.match(each.digests) for each in (both, *others)] == [0, 8, 8]


def test_nothing_that_is_empty_or_doubled_means_more(cache, shared_daemon):
    blocks = chain("m", salt="a").put(cache)
    for salt in (None, "", b"a"):
        with pytest.raises(InvalidRequest, match="nothing was cleared"):
            cache.clear(salt=salt)
    with pytest.raises(InvalidRequest, match="nothing was cleared"):
        cache._link.session().call(local.ClearByField(1, None, "", ""), local.Done)
    assert cache.clear("") == 0
    for wrong in (["--salt="], ["--all", "--salt=a"], ["--salt=b", "--salt=a"]):
        assert run_cli("clear", *wrong, "-c", shared_daemon.config_path).returncode
    assert cache.match(blocks.digests) == 8
    assert "Cleared 8" in run_cli("clear", "--salt=a", "-c", shared_daemon.config_path).stdout


def test_blocks_whose_engine_hides_the_salt_make_it_fail(cache):
    hidden = chain("old", engine="sglang 0.5").put(cache)
    chain("new", engine="lmcache 0.5", salt="").put(cache)
    salted = chain("new", engine="lmcache 0.5", salt=fingerprint("a")).put(cache)
    with pytest.raises(KvcachedError, match=r"cleared 8 blocks, but .*hides their salt.* 'old'$"):
        cache.clear(salt="a")
    assert (cache.match(hidden.digests), cache.match(salted.digests)) == (8, 0)
    assert cache.clear("new", salt="a") == 0


def test_a_daemon_of_the_first_release_is_not_asked():
    welcome = local.Welcome(1, 0.0, 16, 4096, True)
    with pytest.raises(InvalidRequest, match="too old to clear by salt"):
        local.clear_request(Selector.of(None, "salt", "a"), 1, welcome)
    assert local.clear_request(Selector("m"), 1, welcome) == local.Clear(1, "m")


def test_at_the_limit_a_clear_is_refused_and_no_mark_is_forgotten(monkeypatch):
    monkeypatch.setattr(marks, "MAX_MARKS", 2)
    held = marks.ClearMarks()
    for salt in "aba":
        held.add(Selector.of(None, "salt", salt), 5)
    with pytest.raises(InvalidRequest, match="limit"):
        held.add(Selector.of(None, "salt", "c"), 6)
    assert [held.refuses(chain("m", 0, salt=salt).scope, 5) for salt in "abc"] == [1, 1, 0]
    held.add(Selector(), 7)
    held.add(Selector.of(None, "salt", "c"), 8)
    assert held.refuses(chain("m", 0, salt="a").scope, 5)


def test_any_flipped_bit_in_the_marks_is_noticed():
    raw = pack_marks({Selector("m"): 1798187398315947000, Selector.of(None, "salt", "a"): 7})
    for bit in range(8 * len(raw)):
        damaged = bytearray(raw)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(FormatError):
            unpack_marks(bytes(damaged))


def test_a_command_does_not_pass_a_frozen_daemon_for_another(daemon, shared_daemon, monkeypatch):
    monkeypatch.setattr(control, "TIMEOUT_SECONDS", 0.5)
    daemon.freeze()
    with pytest.raises(Unavailable, match="did not answer"):
        control.Control([daemon.uds, shared_daemon.uds])


def test_a_daemon_with_no_ssd_leaves_no_mark_in_the_folder_of_another(daemon, make_daemon):
    blocks = chain("m").put(cache := daemon.client(timeout=30))
    cache.flush()
    make_daemon(ssd_gib=0, ssd_dir=daemon.ssd_dir).client(timeout=30).clear()
    daemon.restart()
    assert cache.get(blocks.digests) == blocks.blocks
