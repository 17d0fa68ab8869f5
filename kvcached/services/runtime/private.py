"""Keeping what the daemon stores from other users. Only its sockets are for its group."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

_UMASK = 0o077
_SOCKET_FOLDER_MODE = 0o750


@contextlib.contextmanager
def private_umask() -> Iterator[None]:
    """Files get 0600 and folders 0700. Nothing else reaches those of RocksDB and of plugins."""
    before = os.umask(_UMASK)
    try:
        yield
    finally:
        os.umask(before)


def make_socket_folder(folder: Path) -> None:
    """Make whatever is missing of it, so that the group can reach a socket there."""
    for missing in reversed([each for each in (folder, *folder.parents) if not each.exists()]):
        missing.mkdir(exist_ok=True)
        missing.chmod(missing.stat().st_mode & stat.S_ISGID | _SOCKET_FOLDER_MODE)


def tighten(path: Path) -> None:
    """Take the rights of group and others from a file or folder, if this user owns it."""
    with contextlib.suppress(OSError):
        status = path.stat()
        is_stored = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
        if is_stored and status.st_uid == os.geteuid() and status.st_mode & _UMASK:
            path.chmod(stat.S_IMODE(status.st_mode) & ~_UMASK)


def tighten_unshared_folder(folder: Path) -> None:
    """`tighten`, unless the folder holds anything that another user could be using."""
    with contextlib.suppress(OSError):
        if folder.stat().st_mode & _UMASK and all(map(_is_private, _entries(folder))):
            tighten(folder)


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        yield from entries


def _is_private(entry: os.DirEntry[str]) -> bool:
    if entry.name.endswith(".kvb"):  # There may be millions, and they were always private.
        return True
    status = entry.stat(follow_symlinks=False)
    return status.st_uid == os.geteuid() and not status.st_mode & _UMASK
