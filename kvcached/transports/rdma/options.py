"""The config's `[kv.plugins.rdma]` table."""

import difflib
from collections.abc import Mapping
from typing import Any, Self

import attrs

from kvcached.errors import ConfigError

QUIC_KEYS = ("engine", "max_connections", "threads")
"""Options that the QUIC transport underneath reads."""
_RANGES = {
    "port": (1, 255),
    "gid_index": (0, 255),
    "pkey_index": (0, 65535),
    "service_level": (0, 15),
    "traffic_class": (0, 255),
}


@attrs.frozen
class Options:
    devices: tuple[str, ...] = ()
    """Empty if the choice is left to the daemon."""
    port: int | None = None
    gid_index: int | None = None
    pkey_index: int = 0
    service_level: int = 0
    traffic_class: int = 0

    @classmethod
    def read(cls, table: Mapping[str, object]) -> Self:
        known: dict[str, Any] = {}
        for key, value in table.items():
            if key in _RANGES:
                low, high = _RANGES[key]
                if type(value) is not int or not low <= value <= high:
                    raise ConfigError(
                        f"kv.plugins.rdma.{key} must be an integer from {low} to {high}, "
                        f"not {value!r}"
                    )
            elif key in QUIC_KEYS:
                continue
            elif key != "device":
                (nearest,) = difflib.get_close_matches(key, ["device", *_RANGES, *QUIC_KEYS], 1, 0)
                raise ConfigError(f"kv.plugins.rdma has no option {key!r}: did you mean {nearest}?")
            else:
                known["devices"] = _names(value)
                continue
            known[key] = value
        return cls(**known)


def _names(value: object) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not (names and all(isinstance(name, str) for name in names)):
        raise ConfigError(
            'kv.plugins.rdma.device must be a name such as "mlx5_0", or a list of names, '
            f"not {value!r}"
        )
    return names
