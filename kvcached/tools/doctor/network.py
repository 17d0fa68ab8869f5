"""Checks of the way to the peers. Only the check of etcd sends anything."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import trio

from kvcached import accel
from kvcached.cluster.etcd import EtcdTls, connect
from kvcached.cluster.grpc_client import CallFailed
from kvcached.config import Config
from kvcached.endpoint import Endpoint
from kvcached.tools.doctor.finding import Finding
from kvcached.tools.doctor.host import is_able
from kvcached.tools.units import size
from kvcached.transports.rdma import ports
from kvcached.transports.rdma.device import Device
from kvcached.transports.rdma.options import Options
from kvcached.transports.sockets import resolve

SYSCTLS = Path("/proc/sys/net/core")
_BUFFER_BYTES = 4 << 20
_CAP_NET_ADMIN = 12
_IP_MTU, _IPV6_MTU = 14, 24
_SMALLEST_MTU, _JUMBO_MTU = 1280, 8000
_RESOLVE_SECONDS = 2.0
_ALONE = Finding("skip", "this node has no peers")


def udp_buffers(config: Config) -> Iterator[Finding]:
    if unused := _unless_quic(config):
        yield unused
        return
    limits = {name: int((SYSCTLS / name).read_text()) for name in ("rmem_max", "wmem_max")}
    if min(limits.values()) >= _BUFFER_BYTES:
        yield Finding("ok", f"up to {size(min(limits.values()))}")
        return
    detail = f"limited to {size(min(limits.values()))}, so bursts overflow"
    if is_able(_CAP_NET_ADMIN):
        detail += " unless the daemon has CAP_NET_ADMIN, as this shell does"
    raised = " ".join(f"net.core.{name}={2 * _BUFFER_BYTES}" for name in limits)
    yield Finding("warn", detail, f"run `sysctl -w {raised}` on the host")


def mtu(config: Config) -> Iterator[Finding]:
    if unused := _unless_quic(config):
        yield unused
        return
    if not (routes := trio.run(_route_mtus, _others(config))):
        fix = "check cluster.peers and cluster.etcd_endpoints, DNS and the routes"
        yield Finding("warn", "there is no route to any peer or to etcd", fix)
        return
    least, towards = min(routes)
    detail = f"{least} towards {towards}"
    engine = config.kv.plugins.get(config.kv.transport, {}).get("engine")
    if least < _SMALLEST_MTU:
        fix = f'raise it to {_SMALLEST_MTU} or more, or set kv.transport = "tcp"'
        yield Finding("fail", f"{detail}, too small for QUIC", fix)
    elif least < _JUMBO_MTU and (engine == "aioquic" or not accel.ENABLED):
        fix = 'use the accelerator\'s engine, an MTU of 9000, or kv.transport = "tcp"'
        yield Finding("warn", f"{detail}, at which aioquic is slow", fix)
    else:
        yield Finding("ok", detail)


def rdma(config: Config) -> Iterator[Finding]:
    kv = config.kv
    if kv.transport != "rdma":
        devices = sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))
        found = (
            f"; this machine has {', '.join(devices)}" if devices else ", and there is no device"
        )
        yield Finding("skip", f"kv.transport is {kv.transport}{found}")
        return
    options = Options.read(kv.plugins.get("rdma", {}))
    chosen = ports.choose(ports.survey(), options, kv.quic_listen.host)
    for port in chosen:
        Device(port, options, memoryview(bytearray(4096))).close()
    yield Finding("ok", "; ".join(map(str, chosen)))


def etcd(config: Config) -> Iterator[Finding]:
    cluster = config.cluster
    if not cluster.etcd_endpoints:
        yield Finding("skip", "cluster.etcd_endpoints is empty")
        return
    tls = EtcdTls(cluster.etcd_ca_file, cluster.etcd_cert_file, cluster.etcd_key_file)
    outcomes = {url: trio.run(_members, url, tls, cluster.name) for url in cluster.etcd_endpoints}
    is_reachable = any(isinstance(outcome, int) for outcome in outcomes.values())
    for url, outcome in outcomes.items():
        if isinstance(outcome, int):
            yield Finding("ok", f"{url} lists {outcome} nodes of {cluster.name!r}")
        else:
            fix = (
                "check that etcd 3.4 or later runs there with a leader, and the URL's scheme and "
                "cluster.etcd_ca_file, etcd_cert_file and etcd_key_file"
            )
            yield Finding("warn" if is_reachable else "fail", f"{url}: {outcome}", fix)


async def _members(url: str, tls: EtcdTls, cluster: str) -> int | str:
    try:
        async with connect(url, tls) as client:
            keys, _ = await client.read(f"/cognitora/kv/{quote(cluster, safe='')}/nodes/".encode())
    except CallFailed as error:
        return str(error)
    return len(keys)


def _others(config: Config) -> list[Endpoint]:
    etcds = (Endpoint.parse(url.partition("://")[2]) for url in config.cluster.etcd_endpoints)
    return [*config.cluster.peers, *etcds]


def _unless_quic(config: Config) -> Finding | None:
    if config.kv.transport not in ("quic", "rdma"):
        return Finding("skip", f"kv.transport is {config.kv.transport}")
    return None if _others(config) else _ALONE


async def _route_mtus(endpoints: list[Endpoint]) -> list[tuple[int, str]]:
    found = []

    async def ask_kernel(endpoint: Endpoint) -> None:
        with trio.move_on_after(_RESOLVE_SECONDS), suppress(OSError):
            family, address = (await resolve(endpoint))[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)
                is_v4 = family == socket.AF_INET
                option = (socket.IPPROTO_IP, _IP_MTU) if is_v4 else (socket.IPPROTO_IPV6, _IPV6_MTU)
                found.append((probe.getsockopt(*option), endpoint.host))

    async with trio.open_nursery() as nursery:
        for endpoint in endpoints:
            nursery.start_soon(ask_kernel, endpoint)
    return found
