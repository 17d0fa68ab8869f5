"""Tenants as an operator meets them: the config, SIGHUP, restarts, figures and `clear`."""

import io
import json
import shutil
import signal

import pytest
from rich.console import Console

from kvcached import InvalidRequest
from kvcached.cli._dashboard import draw
from kvcached.services.api.admin.tenants import tenant_metrics
from kvcached.wire import local
from tests.cluster.helpers import chain
from tests.support import run_cli, wait_until

RAM_BYTES = 1 << 20
RAM_GIB = RAM_BYTES / 2**30
ODD = '[bold]"größer"'


def fill(cache, tenant, chains):
    return [chain(f"m{n}", tenant=tenant).put(cache) for n in range(chains)]


def is_within_limits(cache, tenant):
    own = cache.stats().tenants.get(tenant)
    tiers = ("ram", "ssd")
    return own and all(0 < own[f"{t}_used_bytes"] <= own[f"{t}_limit_bytes"] for t in tiers)


@pytest.mark.parametrize("policy", ["lru", "learned"])
def test_a_quiet_tenant_outlasts_a_flood_until_its_reservation_ends(make_daemon, policy):
    tenants = {"quiet": {"reserved": 0.5}}
    daemon = make_daemon(ram_gib=RAM_GIB, ssd_gib=0, policy=policy, tenants=tenants)
    cache = daemon.client(timeout=60)
    quiet = fill(cache, "quiet", 4)
    fill(cache, "flood", 100)
    assert all(cache.get(each.digests) == each.blocks for each in quiet)
    daemon.configure(tenants={"quiet": {"limit": 0}})
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: not any(cache.match(each.digests) for each in quiet), "the new limit")
    assert (
        cache.stats().lost_bytes["tenant_limit"] == cache.stats().tenants["quiet"]["evicted_bytes"]
    )
    assert "reloaded: kv.tenants" in daemon.log


def test_a_start_holds_files_and_a_warm_arena_to_a_new_limit(make_daemon, tmp_path):
    daemon = make_daemon(ram_gib=4 * RAM_GIB, ssd_gib=8 * RAM_GIB, ram_path=tmp_path / "arena")
    cache = daemon.client(timeout=60)
    others = fill(cache, "other", 4)
    fill(cache, "big", 40)
    cache.flush()
    daemon.restart(kill=True, tenants={"big": {"limit": 0.1}})
    wait_until(lambda: is_within_limits(cache, "big"), "the limit")
    assert all(cache.get(each.digests) == each.blocks for each in others)


def test_stats_top_and_metrics_show_each_tenant_as_it_is_named(make_daemon):
    daemon = make_daemon(ram_gib=RAM_GIB, tenants={ODD: {"reserved": 0.25, "limit": 0.5}})
    cache = daemon.client(timeout=60)
    fill(cache, ODD, 1)
    stats = cache.stats()
    own = stats.tenants[ODD]
    ram = [own[f"ram_{what}_bytes"] for what in ("used", "reserved", "limit")]
    assert ram == [stats.ram_used_bytes, RAM_BYTES // 4, RAM_BYTES // 2]
    arguments = "stats", "-c", daemon.config_path
    assert json.loads(run_cli(*arguments, "--json").stdout)["tenants"] == stats.tenants
    assert f"tenants.{ODD}.ram_limit_bytes" in run_cli(*arguments).stdout
    status = cache._link.session().call(local.GetStatus(), local.StatsReply).stats
    Console(file=(screen := io.StringIO()), width=100).print(draw(status, [], 100))
    assert any(ODD in line and "512" in line for line in screen.getvalue().splitlines())
    samples = [sample for family in tenant_metrics(stats, "") for sample in family.samples]
    in_ram = [s.value for s in samples if s.labels == {"tenant": ODD, "tier": "ram"}]
    assert in_ram == ram


def test_only_that_tenant_is_cleared_and_it_never_comes_back(make_daemon, tmp_path):
    daemon = make_daemon(ram_path=tmp_path / "arena")
    cache = daemon.client(timeout=60)
    gone = fill(cache, "a", 2)
    kept = [chain("m0", **fields).put(cache) for fields in ({}, {"tenant": "b"}, {"salt": "a"})]
    assert cache.retain(gone[0].digests, 1000) == 8
    cache.flush()
    shutil.copytree(daemon.ssd_dir, tmp_path / "backup")
    for wrong in (["--tenant="], ["--all", "--tenant=a"], ["--tenant=a", "--salt=a"]):
        assert run_cli("clear", *wrong, "-c", daemon.config_path).returncode
    for wrong in ({"tenant": None}, {"tenant": "a", "salt": "a"}):
        with pytest.raises(InvalidRequest, match="nothing was cleared"):
            cache.clear(**wrong)
    assert cache.clear("m1", tenant="a") == 8
    assert "Cleared 8" in run_cli("clear", "--tenant=a", "-c", daemon.config_path).stdout
    daemon.kill()
    for file in (tmp_path / "backup").glob("*.kvb"):  # As if no deletion had reached the disk.
        shutil.copy(file, daemon.ssd_dir)
    daemon.start()
    assert [cache.get(each.digests) for each in gone] == [[None] * 8] * 2
    assert all(cache.get(each.digests) == each.blocks for each in kept)
