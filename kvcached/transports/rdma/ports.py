"""Which devices, ports and GIDs to use."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import Any

import attrs

from kvcached.errors import StartupError
from kvcached.transports.rdma import bindings
from kvcached.transports.rdma.options import Options

_SYSFS = Path("/sys/class/infiniband")


@attrs.frozen
class Port:
    """One way onto the fabric: a port of a device, under one of its GIDs."""

    device: str
    number: int
    gid_index: int
    gid: IPv6Address
    kind: str
    """InfiniBand, RoCE v1 or RoCE v2."""
    active: bool = True
    lid: int = 0
    mtu: int = 3
    """As `enum ibv_mtu`: from 1 for 256 bytes to 5 for 4096."""
    gigabits: float = 0
    """The link's rate, or 0 if it is not known."""
    is_near: bool = True
    """Whether this process may run on a core of the device's NUMA node."""
    partitions: int = 1
    """The length of its table of partition keys."""

    @property
    def name(self) -> str:
        return f"{self.device}_{self.number}"

    def __str__(self) -> str:
        return (
            f"{self.device} port {self.number} GID {self.gid_index} "
            f"({self.kind}, {self.gid.ipv4_mapped or self.gid}{'' if self.active else ', down'})"
        )


def survey() -> list[Port]:
    """Every GID of every device that this process can open."""
    verbs = bindings.load()
    try:
        names = [device.name.decode() for device in verbs.get_device_list()]
    except verbs.PyverbsError:
        names = []  # The kernel has no RDMA support loaded.
    ports: list[Port] = []
    faults = []
    for name in names:
        try:
            with verbs.Context(name=name) as context:
                ports += _ports_of(name, context)
        except verbs.PyverbsError as error:
            faults.append(str(error))
    if not ports:
        raise StartupError(
            f'transport = "rdma" found no RDMA device ({"; ".join(faults) or "none listed"}): '
            "load the NIC's driver and ib_uverbs, install ibverbs-providers, give this user or "
            'container /dev/infiniband and check with ibv_devinfo; or set transport = "quic"'
        )
    return ports


def choose(ports: Sequence[Port], options: Options, host: str) -> list[Port]:
    """The ports to use, each under its best GID, for a daemon that listens on `host`.

    Those are the named devices' ports. With no names they are the fastest, on a NUMA node where
    the daemon runs if there are such, and besides those the one that has the address `host`.
    """
    allowed = [
        port
        for port in ports
        if port.active
        and (not options.devices or port.device in options.devices)
        and options.port in (None, port.number)
        and options.gid_index in (None, port.gid_index)
        and options.pkey_index < max(port.partitions, 1)
        and (port.kind != "RoCE v1" or options.gid_index is not None)
    ]
    if not allowed or set(options.devices) - {port.device for port in allowed}:
        raise StartupError(
            "no active InfiniBand or RoCE v2 port fits device, port, gid_index and pkey_index in "
            "[kv.plugins.rdma]: bring the link up and give it an address, or name one of "
            + ", ".join(map(str, ports[:12]))
        )
    listening = None
    with contextlib.suppress(ValueError):
        listening = ip_address(host)

    def has_address(port: Port) -> bool:
        return (port.gid.ipv4_mapped or port.gid) == listening

    def gid_rank(port: Port) -> tuple[bool, ...]:
        return has_address(port), port.gid.ipv4_mapped is not None, not port.gid.is_link_local

    def port_rank(port: Port) -> tuple[bool, float, bool, bool]:
        is_infiniband = port.kind == "InfiniBand"
        # Every RoCE port has a link-local GID, even one that nobody has set up.
        is_set_up = is_infiniband or not port.gid.is_link_local
        return is_set_up, port.gigabits, is_infiniband, port.is_near

    best: dict[str, Port] = {}
    for port in allowed:
        best[port.name] = max(best.get(port.name, port), port, key=gid_rank)
    top = max(map(port_rank, best.values()))
    chosen = [
        port
        for port in best.values()
        if options.devices or port_rank(port) == top or has_address(port)
    ]
    return sorted(chosen, key=lambda port: (-port.gigabits, port.name))


def answering(ours: Sequence[Port], gid: IPv6Address, infiniband: bool, rail: int) -> int:
    """Which of our ports takes a pair from the caller's port number `rail`, which has this GID.

    One in the caller's subnet, and of several the one at the same position: fabrics with a rail
    for each GPU often have no path between rails.
    """
    shared_bytes = 15 if gid.ipv4_mapped else 8
    alike = [at for at, port in enumerate(ours) if (port.kind == "InfiniBand") == infiniband]
    near = [at for at in alike if ours[at].gid.packed[:shared_bytes] == gid.packed[:shared_bytes]]
    candidates = near or alike or [0]
    return candidates[rail % len(candidates)]


def _ports_of(name: str, context: Any) -> Iterator[Port]:
    verbs = bindings.load()
    kinds = {verbs.IBV_GID_TYPE_IB: "InfiniBand", verbs.IBV_GID_TYPE_ROCE_V2: "RoCE v2"}
    numbers = range(1, context.query_device().phys_port_cnt + 1)
    states = {number: context.query_port(number) for number in numbers}
    for entry in context.query_gid_table(sum(state.gid_tbl_len for state in states.values())):
        state = states[entry.port_num]
        yield Port(
            device=name,
            number=entry.port_num,
            gid_index=entry.gid_index,
            gid=IPv6Address(entry.gid_str()),
            kind=kinds.get(entry.gid_type, "RoCE v1"),
            active=state.state == verbs.IBV_PORT_ACTIVE,
            lid=state.lid,
            mtu=int(state.active_mtu),
            gigabits=_gigabits(name, entry.port_num),
            is_near=_is_near(name),
            partitions=state.pkey_tbl_len,
        )


def _gigabits(device: str, number: int) -> float:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return float((_SYSFS / device / f"ports/{number}/rate").read_text().split()[0])
    return 0


def _is_near(device: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        cores = int((_SYSFS / device / "device/local_cpus").read_text().replace(",", ""), 16)
        return any(cores >> core & 1 for core in os.sched_getaffinity(0))
    return True
