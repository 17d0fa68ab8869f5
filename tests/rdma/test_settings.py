"""Options, the choice of a port and the loading of pyverbs, none of which needs a device."""

import logging
import os
import sys
from ipaddress import IPv6Address

import pytest

from kvcached.errors import ConfigError, StartupError
from kvcached.transports.rdma import bindings, ports, raw
from kvcached.transports.rdma.options import Options
from kvcached.transports.rdma.ports import Port

ROCE = [
    Port("mlx5_0", 1, 0, IPv6Address("::ffff:192.0.2.9"), "RoCE v2", active=False),
    Port("mlx5_1", 1, 0, IPv6Address("fe80::1"), "RoCE v1"),
    Port("mlx5_1", 1, 1, IPv6Address("fe80::1"), "RoCE v2"),
    Port("mlx5_1", 1, 2, IPv6Address("::ffff:192.0.2.1"), "RoCE v1"),
    Port("mlx5_1", 1, 3, IPv6Address("::ffff:192.0.2.1"), "RoCE v2"),
    Port("mlx5_2", 2, 5, IPv6Address("::ffff:192.0.2.2"), "RoCE v2"),
]
INFINIBAND = Port("mlx5_3", 1, 0, IPv6Address("fe80::2"), "InfiniBand", lid=4)


@pytest.mark.parametrize(
    "options, host, expected",
    [
        ({}, "0.0.0.0", [4, 5]),
        ({}, "node.example", [4, 5]),
        ({}, "192.0.2.9", [4, 5]),
        ({"device": "mlx5_2"}, "192.0.2.1", [5]),
        ({"device": ["mlx5_2", "mlx5_1"]}, "0.0.0.0", [4, 5]),
        ({"port": 2}, "0.0.0.0", [5]),
        ({"gid_index": 2}, "0.0.0.0", [3]),
    ],
)
def test_the_choice_of_ports(options, host, expected):
    assert ports.choose(ROCE, Options.read(options), host) == [ROCE[at] for at in expected]


def test_infiniband_wins_and_the_port_with_the_daemons_address_stays():
    assert ports.choose([*ROCE, INFINIBAND], Options(), "0.0.0.0") == [INFINIBAND]
    assert ports.choose([*ROCE, INFINIBAND], Options(), "192.0.2.1") == [ROCE[4], INFINIBAND]


def rail(number, **fields):
    return Port(f"mlx5_{number}", 1, 3, IPv6Address(f"::ffff:10.0.{number}.1"), "RoCE v2", **fields)


def test_the_fastest_near_ports_are_chosen():
    slow, remote = rail(0, gigabits=25), rail(1, gigabits=400, is_near=False)
    fast = [rail(2, gigabits=400), rail(3, gigabits=400)]
    unused = Port("mlx5_4", 1, 1, IPv6Address("fe80::1"), "RoCE v2", gigabits=800)
    assert ports.choose([slow, remote, *fast, unused], Options(), "0.0.0.0") == fast
    assert ports.choose([slow, remote, *fast], Options(), "10.0.0.1") == [*fast, slow]
    assert ports.choose([slow, remote], Options(), "0.0.0.0") == [remote]


def test_a_pair_is_answered_from_the_callers_subnet_or_else_its_rail():
    ours = [rail(0), rail(1), rail(2), INFINIBAND]
    assert ports.answering(ours, IPv6Address("::ffff:10.0.2.7"), False, 0) == 2
    assert ports.answering(ours, IPv6Address("::ffff:10.9.9.7"), False, 1) == 1
    assert ports.answering(ours, IPv6Address("::ffff:10.9.9.7"), False, 255) == 0
    assert ports.answering(ours, IPv6Address("fe80::9"), True, 1) == 3


def test_the_rate_and_the_numa_node_come_from_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(ports, "_SYSFS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 33})
    for name, cores in ("near", "00000002,00000000"), ("far", "00000001,0000fffe"):
        (tmp_path / name / "device").mkdir(parents=True)
        (tmp_path / name / "device/local_cpus").write_text(f"{cores}\n")
    (tmp_path / "near/ports/1").mkdir(parents=True)
    (tmp_path / "near/ports/1/rate").write_text("2.5 Gb/sec (1X SDR)\n")
    assert [ports._is_near(name) for name in ("near", "far", "absent")] == [True, False, True]
    assert [ports._gigabits(name, 1) for name in ("near", "far")] == [2.5, 0]


@pytest.mark.parametrize("device", ["mlx5_0", "mlx9"])
def test_a_port_that_is_down_or_absent_gets_a_list_of_all(device):
    with pytest.raises(StartupError, match=r"mlx5_0 port 1 GID 0 \(RoCE v2, 192.0.2.9, down\)"):
        ports.choose(ROCE, Options(devices=("mlx5_1", device)), "0.0.0.0")


@pytest.mark.parametrize(
    "table, message",
    [
        ({"port": 0}, "port must be an integer from 1 to 255"),
        ({"gid_index": True}, "gid_index must be an integer"),
        ({"device": 3}, "device must be a name"),
        ({"device": []}, "or a list of names"),
        ({"pkey_index": -1}, "pkey_index must be an integer from 0 to 65535"),
        ({"gid": 3}, "did you mean gid_index"),
    ],
)
def test_bad_options(table, message):
    with pytest.raises(ConfigError, match=message):
        Options.read(table)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a pyverbs made of the given modules, and empty ones for the rest."""

    def load(**sources):
        (tmp_path / "pyverbs").mkdir()
        for name in {"__init__", *bindings._MODULES, *sources}:
            (tmp_path / "pyverbs" / f"{name}.py").write_text(sources.get(name, ""))
        return bindings.load.__wrapped__()

    def loaded():
        return [name for name in sys.modules if name.partition(".")[0] == "pyverbs"]

    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(tmp_path)
    yield load
    for name in loaded():
        del sys.modules[name]


def test_the_older_layout(load):
    assert load(enums="IBV_QPT_RC = 2").IBV_QPT_RC == 2


def test_the_newer_layout(load):
    source = "import enum\nibv_qp_type = enum.IntEnum('ibv_qp_type', {'IBV_QPT_RC': 2})"
    assert load(libibverbs_enums=source).IBV_QPT_RC == 2


def test_pyverbs_does_not_get_to_configure_logging(load):
    root = logging.getLogger()
    before = root.level, root.handlers[:]
    load(
        enums="import logging\nlogging.root.setLevel(3)\nlogging.root.addHandler(logging.Handler())"
    )
    assert (root.level, root.handlers) == before


def test_scatter_to_cqe_is_turned_off(load, monkeypatch):
    monkeypatch.setenv("MLX5_SCATTER_TO_CQE", "1")
    load(enums="")
    assert os.environ["MLX5_SCATTER_TO_CQE"] == "0"


def test_a_wrapper_of_another_layout_is_refused():
    class Unknown:
        __slots__ = ("first", "second")
        rkey = 0x1234

    with pytest.raises(OSError, match="unknown way"):
        raw.key_field(Unknown())


def test_a_pyverbs_that_does_not_load_is_explained(load):
    with pytest.raises(StartupError, match=r"IBVERBS_1\.14.*python3-pyverbs"):
        load(qp="raise ImportError('version IBVERBS_1.14 not found')")


def test_a_host_without_a_device_is_explained(load, monkeypatch):
    verbs = load(enums="", device="get_device_list = list")
    monkeypatch.setattr(bindings, "load", lambda: verbs)
    with pytest.raises(StartupError, match=r"found no RDMA device.*ibv_devinfo"):
        ports.survey()
