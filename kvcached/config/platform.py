"""Keeps clear of the ports of Cognitora's other programs, where one file configures them all."""

import logging
from contextlib import suppress
from typing import Any

import attrs

from kvcached.config.schema import DEFAULT_ADMIN_LISTENS, Config
from kvcached.endpoint import Endpoint

log = logging.getLogger(__name__)

_PLATFORM_TABLES = {"router", "agent", "engine", "metrics", "auth", "models"}
# What those programs listen on unless their tables say otherwise.
_DEFAULT_PORTS = {
    "router.listen_http": 8080,
    "router.listen_grpc": 9090,
    "router.listen_admin": 9091,
    "agent.listen": 7070,
    "metrics.listen": 9092,
}


def beside_platform(config: Config, document: dict[str, Any], origin: str) -> Config:
    """Moves the admin port if nobody set it, and warns of any other clash."""
    if not any(isinstance(document.get(name), dict) for name in _PLATFORM_TABLES):
        return config
    kv, theirs = config.kv, _ports(document)
    if "admin_listen" not in document.get("kv", {}):
        taken = {*theirs, kv.listen.port, kv.quic_listen.port}
        free = (each for each in DEFAULT_ADMIN_LISTENS if each.port not in taken)
        kv = attrs.evolve(kv, admin_listen=next(free, kv.admin_listen))
    for key in ("listen", "admin_listen", "quic_listen"):
        ours: Endpoint | None = getattr(kv, key)
        is_udp = key == "quic_listen" and kv.transport != "tcp"
        if ours and ours.port and ours.port in theirs and not is_udp:
            log.warning(
                "%s: kv.%s and %s are both on port %d, so on one host only the first to start "
                "can listen: change either",
                origin,
                key,
                theirs[ours.port],
                ours.port,
            )
    return attrs.evolve(config, kv=kv)


def _ports(document: dict[str, Any]) -> dict[int, str]:
    """Each port, with the key that claims it."""
    ports = dict(_DEFAULT_PORTS)
    for name in sorted(_PLATFORM_TABLES):
        table = document.get(name)
        for key, value in table.items() if isinstance(table, dict) else ():
            if key.startswith("listen") and isinstance(value, str):
                with suppress(ValueError):
                    ports[f"{name}.{key}"] = int(value.rpartition(":")[2])
    return {port: key for key, port in ports.items()}
