"""Which free pages of the arena may still hold the bytes of a block that is gone."""

from kvcached.block import PAGE_BYTES

_SEARCH_PAGES = 1 << 20


class Residue:
    """The arena reports each page that it frees or takes, so a page marked here is nobody's."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self.pages = len(memory) // PAGE_BYTES
        self._is_marked = bytearray(self.pages)

    def add(self, start: int, length: int) -> None:
        self._is_marked[start : start + length] = b"\1" * length

    def discard(self, start: int, length: int) -> None:
        self._is_marked[start : start + length] = bytes(length)

    def hand_out(self, slots: range, size: int) -> None:
        """`discard` for new slots, and zero the padding that blocks of `size` bytes leave."""
        self.discard(slots.start, slots.stop - slots.start)
        if zeros := bytes(-size % PAGE_BYTES):
            for slot in slots:
                end = (slot + slots.step) * PAGE_BYTES
                self._memory[end - len(zeros) : end] = zeros

    def wipe_next(self, start: int, max_pages: int) -> int:
        """Zero the first few marked pages from `start` on. Returns where to go on from."""
        limit = min(start + _SEARCH_PAGES, self.pages)
        if (first := self._is_marked.find(1, start, limit)) < 0:
            return limit
        limit = min(first + max_pages, self.pages)
        if (end := self._is_marked.find(0, first, limit)) < 0:
            end = limit
        # Never by punching a hole: a GPU that has the arena pinned would keep the old pages.
        self._memory[first * PAGE_BYTES : end * PAGE_BYTES] = bytes((end - first) * PAGE_BYTES)
        self.discard(first, end - first)
        return end
