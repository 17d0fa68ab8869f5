"""The daemon's settings, and how they are read from a TOML file."""

from kvcached.config.reader import dump_config, load_config
from kvcached.config.schema import (
    DEFAULT_ADMIN_LISTENS,
    ClusterConfig,
    Config,
    KvConfig,
    SecurityConfig,
)

__all__ = [
    "DEFAULT_ADMIN_LISTENS",
    "ClusterConfig",
    "Config",
    "KvConfig",
    "SecurityConfig",
    "dump_config",
    "load_config",
]
