"""Writing to a file on hugetlbfs, which has no `write`."""

import mmap
import os


class HugeFile:
    """Writes through a mapping, and lengthens the file by whole pages as it must."""

    def __init__(self, fd: int, page_bytes: int) -> None:
        self._fd, self._page_bytes = fd, page_bytes
        self._memory: mmap.mmap | None = None

    def write(self, data: bytes, offset: int) -> None:
        """Raises `OSError` if there is no page for it."""
        end = offset + len(data)
        if self._memory is None or end > len(self._memory):
            length = end + -end % self._page_bytes
            # With the pages claimed, no store to them can raise SIGBUS.
            os.posix_fallocate(self._fd, 0, length)
            self._memory = mmap.mmap(self._fd, length)
        self._memory[offset:end] = data

    def unmap(self) -> None:
        """Call before the file is closed: the mapping holds its locks."""
        self._memory = None
