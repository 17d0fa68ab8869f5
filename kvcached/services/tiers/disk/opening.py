"""Locking and opening the folders of `ssd_dir`."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from kvcached.abc import SsdStorage
from kvcached.errors import ConfigError, UnwritableFolder
from kvcached.services.runtime.process import own_folders
from kvcached.services.tiers.disk.drives import Drive, Drives
from kvcached.services.tiers.disk.retention_log import RetentionLog

logger = logging.getLogger(__name__)


def open_drives(
    folders: Sequence[Path], open_storage: Callable[[Path], SsdStorage], stack: ExitStack
) -> Drives:
    """One that cannot be written to is left out, unless all are. Raises `StartupError`."""
    drives: list[Drive] = []
    errors: dict[Path, UnwritableFolder] = {}
    for number, folder in enumerate(folders):
        for other in folders[:number]:
            if is_same_folder(folder, other):
                raise ConfigError(f"kv.ssd_dir: {folder} and {other} are one folder; remove one")
        try:
            stack.enter_context(own_folders({"kv.ssd_dir": folder}))
            parts = open_storage(folder), folder, RetentionLog(folder)
            drives.append(Drive(len(drives), *parts, is_alone=len(folders) == 1))
        except UnwritableFolder as error:
            errors[folder] = error
    if not drives:
        raise errors[folders[0]]
    for failure in errors.values():
        logger.error("going on without one drive until the next start: %s", failure)
    return Drives(drives, {folder: str(error) for folder, error in errors.items()})


def is_same_folder(one: Path, other: Path) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False
