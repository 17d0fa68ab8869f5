"""The names of block files that have gone, but that the index may still list."""

import time
from array import array
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

# The index may hold a removal back for 30 s, and the kernel may take as long to write it.
_RETIRED_SECONDS = 120
_SLOTS = 1 << 16


class RetiredNames:
    """After a crash, a new file under such a name would be listed with the old file's checksum.

    Names share slots, so some seem retired that are not, which only gives their files a number.
    """

    def __init__(self) -> None:
        self._until = array("d", [0]) * _SLOTS

    def add(self, names: Iterable[bytes]) -> None:
        until = time.monotonic() + _RETIRED_SECONDS
        for name in names:
            self._until[xxh3_64_intdigest(name) % _SLOTS] = until

    def __contains__(self, name: bytes) -> bool:
        return self._until[xxh3_64_intdigest(name) % _SLOTS] > time.monotonic()
