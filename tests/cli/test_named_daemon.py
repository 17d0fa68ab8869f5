"""A command or a client reaches the daemon that was named, or none."""

import sys

import pytest

from kvcached import Client, Unavailable
from kvcached.discovery import default_uds, state_dir
from tests.cluster.helpers import chain
from tests.support import wait_until

# The daemon's own choice of socket must never be this machine's real one.
SERVE = """
import pathlib, sys
from kvcached import cli, discovery
discovery.SYSTEM_UDS = pathlib.Path(sys.argv[1])
sys.exit(cli.serve_main(sys.argv[2:]))
"""


def test_the_daemon_on_the_default_socket_is_not_taken_for_one_that_is_down(
    cli, make_daemon, monkeypatch, tmp_path
):
    monkeypatch.setattr("kvcached.discovery.SYSTEM_UDS", absent := tmp_path / "absent" / "kv.sock")
    bystander = make_daemon(start=False, uds="", command=[sys.executable, "-c", SERVE, absent])
    monkeypatch.setenv("XDG_STATE_HOME", str(bystander.folder))
    assert default_uds().is_relative_to(state_dir())
    bystander.start(wait=False)
    wait_until(lambda: "ready:" in bystander.log, "the daemon")
    with Client() as cache:
        kept = chain("kept").put(cache)

    down, down_without_uds = make_daemon(start=False), make_daemon(start=False, uds="")
    names = [("KVCACHED_UDS", down.uds), ("KVCACHED_KV_UDS", down.uds)]
    names += [("CGN_CONFIG", each.config_path) for each in (down, down_without_uds)]
    for variable, value in [*names, ("CGN_CONFIG", tmp_path / "missing.toml")]:
        with monkeypatch.context() as named:
            named.setenv(variable, str(value))
            assert cli(None, "clear", "--all").status == 1
            with pytest.raises(Unavailable), Client() as cache:
                cache.stats()
    assert cli(down_without_uds, "clear", "--all").status == 1

    assert cli(bystander, "stats").status == 0
    monkeypatch.setenv("CGN_CONFIG", str(bystander.config_path))
    with Client() as cache:
        assert cache.get(kept.digests) == kept.blocks
