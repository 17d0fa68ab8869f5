import mmap
import os
from pathlib import Path

import pytest

from kvcached.libc import (
    HUGE_PAGE_BYTES,
    address_of,
    fill_with_huge_pages,
    map_for_huge_pages,
    memory_file,
)

SIZE = 2 * HUGE_PAGE_BYTES + mmap.PAGESIZE


def mappings():
    return Path("/proc/self/maps").read_text().count("memfd:aligned")


def test_an_aligned_mapping_shares_the_file_and_goes_with_its_last_view():
    fd = memory_file("aligned", SIZE)
    memory = map_for_huge_pages(fd, SIZE)
    fill_with_huge_pages(memory)
    assert (address_of(memory) % HUGE_PAGE_BYTES, len(memory)) == (0, SIZE)
    assert memory == bytes(SIZE)
    memory[-3:] = b"end"
    assert os.pread(fd, 3, SIZE - 3) == b"end"
    with pytest.raises(OSError, match="shorter"):
        map_for_huge_pages(fd, SIZE + 1)
    os.close(fd)
    last, memory = memory[-3:], None
    assert (last, mappings()) == (b"end", 1)
    del last
    assert mappings() == 0
