"""Every setting, named as in the TOML file, with its default and its parser."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs

from kvcached import logs
from kvcached.block import PAGE_BYTES
from kvcached.config import values
from kvcached.config.tenants import Quota, tenant_tables
from kvcached.config.values import list_of, number, optional, plugin, whole
from kvcached.endpoint import Endpoint, IpNetwork
from kvcached.plugins import INDEX, POLICY, STORAGE, TRANSPORT

T = TypeVar("T")

GIB = 1 << 30
DEFAULT_ADMIN_LISTENS = tuple(Endpoint("127.0.0.1", port) for port in (9091, *range(7092, 7100)))
"""The first that no other program of the config file claims is the default."""

_MAX_GIB = 1 << 20
_DAY_MS = 86_400_000
_PKI = Path("/etc/cognitora/pki")
_ram_gib = number(PAGE_BYTES / GIB, _MAX_GIB, f"a number of GiB from 0.000004 to {_MAX_GIB}")
_disk_gib = number(0, _MAX_GIB, f"a number of GiB from 0 to {_MAX_GIB}")
_object_gib = number(0.001, _MAX_GIB, f"a number of GiB from 0.001 to {_MAX_GIB}")
_fraction = number(math.ulp(0), 1, "a fraction above 0 and at most 1, such as 0.9")


def _key(parse: values.Parser[T], older: str = "") -> dict[str, object]:
    return {"parse": parse, "older": older}


def _whole_pages(gib: float) -> int:
    return int(gib * GIB) // PAGE_BYTES * PAGE_BYTES


@attrs.frozen(kw_only=True)
class KvConfig:
    listen: Endpoint = attrs.field(
        default=Endpoint("0.0.0.0", 7090), metadata=_key(values.listen_address, "listen_grpc")
    )
    uds: Path | None = attrs.field(default=None, metadata=_key(optional(values.socket_path)))
    admin_listen: Endpoint | None = attrs.field(
        default=DEFAULT_ADMIN_LISTENS[0], metadata=_key(optional(values.listen_address))
    )
    block_size_tokens: int = attrs.field(default=16, metadata=_key(whole(1, 1 << 20)))
    log_level: str = attrs.field(default="info", metadata=_key(values.choice(*logs.LEVELS)))
    log_format: str = attrs.field(default="text", metadata=_key(values.choice(*logs.FORMATS)))

    ram_gib: float = attrs.field(default=4, metadata=_key(_ram_gib))
    ram_path: Path | None = attrs.field(default=None, metadata=_key(optional(values.path)))
    ram_high_watermark: float = attrs.field(default=0.9, metadata=_key(_fraction))
    evict_interval_ms: int = attrs.field(default=1000, metadata=_key(whole(1, _DAY_MS)))
    ssd_dir: tuple[Path, ...] = attrs.field(
        default=(Path("/var/lib/cognitora/kv/ssd"),), metadata=_key(values.folders)
    )
    """One folder for each drive."""
    ssd_gib: float = attrs.field(default=64, metadata=_key(_disk_gib))
    ssd_ttl_secs: int = attrs.field(default=86400, metadata=_key(whole(0, 2**32 - 1)))
    max_age_secs: int = attrs.field(default=0, metadata=_key(whole(0, 2**32 - 1)))
    retain_gib: float | None = attrs.field(default=None, metadata=_key(optional(_disk_gib)))
    index_dir: Path = attrs.field(
        default=Path("/var/lib/cognitora/kv/index"), metadata=_key(values.path)
    )
    object_url: str | None = attrs.field(default=None, metadata=_key(optional(values.object_url)))
    object_gib: float = attrs.field(default=1024, metadata=_key(_object_gib))
    object_ttl_secs: int = attrs.field(default=7 * 86400, metadata=_key(whole(0, 2**32 - 1)))
    tenants: Mapping[str, Quota] = attrs.field(factory=dict, metadata=_key(tenant_tables))

    transport: str = attrs.field(default="quic", metadata=_key(plugin(TRANSPORT)))
    quic_listen: Endpoint = attrs.field(
        default=Endpoint("0.0.0.0", 7091), metadata=_key(values.listen_address, "listen_quic")
    )
    quic_advertise: Endpoint | None = attrs.field(
        default=None, metadata=_key(optional(values.peer_address))
    )
    peer_timeout_ms: int = attrs.field(default=2000, metadata=_key(whole(1, _DAY_MS)))

    trace_path: Path | None = attrs.field(default=None, metadata=_key(optional(values.path)))
    trace_max_mib: int = attrs.field(default=256, metadata=_key(whole(1, 1 << 20)))

    policy: str = attrs.field(default="lru", metadata=_key(plugin(POLICY)))
    index: str = attrs.field(default="rocksdb", metadata=_key(plugin(INDEX)))
    ram_backend: str = attrs.field(default="shm", metadata=_key(plugin(STORAGE)))
    ssd_backend: str = attrs.field(default="files", metadata=_key(plugin(STORAGE)))
    plugins: Mapping[str, Mapping[str, Any]] = attrs.field(
        factory=dict, metadata=_key(values.plugin_tables)
    )

    @property
    def ram_bytes(self) -> int:
        return _whole_pages(self.ram_gib)

    @property
    def ssd_bytes(self) -> int:
        """0 means that there is no SSD tier."""
        return _whole_pages(self.ssd_gib)

    @property
    def retain_bytes(self) -> int:
        return _whole_pages(self.ssd_gib / 4 if self.retain_gib is None else self.retain_gib)


@attrs.frozen(kw_only=True)
class ClusterConfig:
    name: str = attrs.field(default="cognitora", metadata=_key(values.label()))
    node_id: str = attrs.field(default="", metadata=_key(values.label(may_be_empty=True)))
    state_backend: str = attrs.field(default="etcd", metadata=_key(values.choice("etcd", "gossip")))
    etcd_endpoints: tuple[str, ...] = attrs.field(
        default=(), metadata=_key(list_of(values.etcd_address), "etcd")
    )
    """Each is `http://host:port` or `https://host:port`."""
    etcd_ca_file: Path | None = attrs.field(default=None, metadata=_key(optional(values.path)))
    etcd_cert_file: Path | None = attrs.field(default=None, metadata=_key(optional(values.path)))
    etcd_key_file: Path | None = attrs.field(default=None, metadata=_key(optional(values.path)))
    peers: tuple[Endpoint, ...] = attrs.field(
        default=(), metadata=_key(list_of(values.peer_address))
    )
    lend_ram: bool = attrs.field(default=True, metadata=_key(values.flag))
    directory_mib: int = attrs.field(default=1024, metadata=_key(whole(1, 1 << 20)))


@attrs.frozen(kw_only=True)
class SecurityConfig:
    require_mtls: bool = attrs.field(default=False, metadata=_key(values.flag))
    allow: tuple[IpNetwork, ...] = attrs.field(
        default=(), metadata=_key(list_of(values.network, '["10.0.0.0/8", "192.168.1.7"]'))
    )
    ca_file: Path = attrs.field(
        default=_PKI / "ca.crt", metadata=_key(values.path, "client_ca_file")
    )
    cert_file: Path = attrs.field(default=_PKI / "leaf.crt", metadata=_key(values.path))
    key_file: Path = attrs.field(default=_PKI / "leaf.key", metadata=_key(values.path))


@attrs.frozen(kw_only=True)
class Config:
    kv: KvConfig = attrs.field(factory=KvConfig)
    cluster: ClusterConfig = attrs.field(factory=ClusterConfig)
    security: SecurityConfig = attrs.field(factory=SecurityConfig)
    source: Path | None = attrs.field(default=None, eq=False)
    """The file that the settings came from, if any."""
    names_certificates: bool = attrs.field(default=False, eq=False)
    """Whether the settings name any file of `[security]`."""


TABLES: dict[str, type[KvConfig | ClusterConfig | SecurityConfig]] = {
    "kv": KvConfig,
    "cluster": ClusterConfig,
    "security": SecurityConfig,
}
