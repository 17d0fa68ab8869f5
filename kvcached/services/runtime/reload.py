"""SIGHUP: read the config again, apply what can change safely, and name what cannot."""

import logging
import signal
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import trio

from kvcached.config import Config, load_config
from kvcached.config.schema import TABLES
from kvcached.errors import ConfigError

logger = logging.getLogger(__name__)

Appliers = Mapping[str, Callable[[Config], None]]
"""For each key that can change, such as `kv.ssd_ttl_secs`, what puts a new config into effect."""


async def reload_on_signal(
    config: Config,
    appliers: Appliers,
    *,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    in_effect = _flatten(config)
    with trio.open_signal_receiver(signal.SIGHUP) as signals:
        task_status.started()
        async for _ in signals:
            try:
                fresh = await trio.to_thread.run_sync(
                    load_config, config.source, abandon_on_cancel=True
                )
            except ConfigError as error:
                logger.error("not reloaded, so nothing has changed: %s", error)
                continue
            changed = {key: new for key, new in _flatten(fresh).items() if new != in_effect[key]}
            applied = [key for key in changed if key in appliers]
            for key in applied:
                appliers[key](fresh)
                in_effect[key] = changed.pop(key)
            if changed:
                logger.warning("these changes need a restart: %s", ", ".join(changed))
            logger.info("reloaded: %s", ", ".join(applied) or "no change")


def _flatten(config: Config) -> dict[str, Any]:
    return {
        f"{table}.{key}": value
        for table in TABLES
        for key, value in attrs.asdict(getattr(config, table), recurse=False).items()
    }
