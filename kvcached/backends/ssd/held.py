"""The folder, held open, so that nothing is written to whatever takes its place. All may block."""

import contextlib
import ctypes
import errno
import fcntl
import logging
import mmap
import os
import stat
from collections.abc import Iterable

from kvcached.backends.ssd.engine import FILE_MODE, NO_ROOM
from kvcached.backends.ssd.folder import Folder
from kvcached.block import PAGE_BYTES
from kvcached.errors import UnwritableFolder
from kvcached.libc import libc

logger = logging.getLogger(__name__)

_PROBE = b".kvcached-probe"
_PATTERN = bytes(range(256)) * (PAGE_BYTES // 256)


class HeldFolder:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.path = folder.path
        try:
            self.fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise self._unwritable(error) from None

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1

    def takes_direct_io(self) -> bool:
        """Try O_DIRECT. Raises `StartupError` if nothing can be written here at all."""
        try:
            self.try_a_page(os.O_DIRECT)
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):
                return False
            # A full disk can still be read, and eviction may make room.
            if error.errno not in NO_ROOM:
                raise self._unwritable(error) from None
        return True

    def try_a_page(self, flags: int) -> None:
        """Make a file, write it and read it back, or raise `OSError`. It leaves nothing."""
        self.remove(_PROBE)
        try:
            fd = os.open(
                _PROBE, os.O_RDWR | os.O_CREAT | os.O_EXCL | flags, FILE_MODE, dir_fd=self.fd
            )
        finally:
            self.remove(_PROBE)
        try:
            page, copy = (memoryview(mmap.mmap(-1, PAGE_BYTES)) for _ in range(2))
            page[:] = _PATTERN
            if os.writev(fd, [page]) != PAGE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.lseek(fd, 0, os.SEEK_SET)
            if os.readv(fd, [copy]) != PAGE_BYTES or copy.tobytes() != _PATTERN:
                raise OSError(errno.EIO, "a page that was written read back wrong")
        finally:
            os.close(fd)

    def require_room(self, size: int) -> None:
        space = os.fstatvfs(self.fd)
        if space.f_blocks and space.f_bavail * space.f_frsize < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def remove(self, name: bytes) -> bool:
        """Whether it is gone."""
        try:
            os.unlink(name, dir_fd=self.fd)
        except OSError as error:
            return error.errno == errno.ENOENT
        return True

    def release_pipe(self, name: bytes) -> None:
        """If a named pipe has taken a file's place, remove it and end the wait to open it."""
        with contextlib.suppress(OSError):
            if stat.S_ISFIFO(os.lstat(name, dir_fd=self.fd).st_mode):
                fd = os.open(name, os.O_RDWR | os.O_NONBLOCK, dir_fd=self.fd)
                self.remove(name)
                os.close(fd)

    def sync(self, names: Iterable[bytes] | None) -> None:
        """Sync these files, or with None the whole file system, and the folder."""
        for name in names or ():
            with contextlib.suppress(FileNotFoundError):  # evicted since
                fd = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=self.fd)
                try:
                    os.fsync(fd)
                finally:
                    os.close(fd)
        if names is None:
            _sync_file_system(self.fd)
        os.fsync(self.fd)
        if not self.is_in_place():
            raise OSError(errno.ENOENT, f"{self.path} is no longer the folder that was written to")

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.fd), os.stat(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def start_anew(self) -> None:
        """Hold and lock an empty folder in the place of one that is gone, or raise `OSError`."""
        held = os.fstat(self.fd)
        if not os.path.lexists(self.path):
            # If a mount is gone, the blocks must not fill the disk beneath.
            if held.st_nlink or not _is_on(self.path.parent, held.st_dev):
                raise self._misplaced("was moved, or its parent or mount is gone")
            self.path.mkdir(mode=stat.S_IRWXU, exist_ok=True)
        fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if os.fstat(fd).st_dev != held.st_dev:
                raise self._misplaced("is now on another file system")
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self._misplaced("is now another daemon's") from None
            if next(self._folder.block_paths(), None):
                raise self._misplaced("is now another folder, with blocks of its own")
            # The number stays the same, for the operations that are queued with it.
            os.dup2(fd, self.fd, inheritable=False)
        finally:
            os.close(fd)
        logger.warning("ssd_dir %s was removed or replaced; going on with an empty one", self.path)

    def _misplaced(self, what: str) -> OSError:
        return OSError(errno.ENOENT, f"{self.path} {what}; put it back, or restart the daemon")

    def _unwritable(self, error: OSError) -> UnwritableFolder:
        return UnwritableFolder(
            f"cannot write in ssd_dir {self.path}: {error.strerror}; "
            "fix its permissions or choose another folder"
        )


def _is_on(path: os.PathLike[str], device: int) -> bool:
    return os.path.isdir(path) and os.stat(path).st_dev == device


def _sync_file_system(fd: int) -> None:
    if libc.syncfs(fd):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
