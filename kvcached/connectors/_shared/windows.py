"""Finds a prefix at whose end every sliding window and recurrent state is stored."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Window(NamedTuple):
    """Blocks of which a prefix needs only the last few. A recurrent state is a window of one."""

    first: Callable[[int], int]
    """The first block that a prefix of so many blocks needs. It never falls as the prefix grows."""
    held: Callable[[int, int], int]
    """How many blocks from `first` up to `end` are stored, counting back from `end`."""


def longest_restorable(end: int, windows: Sequence[Window]) -> int:
    """The most blocks, up to `end`, for which every window is whole."""
    while end:
        for window in windows:
            first = window.first(end)
            # The newest block is asked for alone, because at most lengths it is absent.
            held = first < end and window.held(end - 1, end) and window.held(first, end)
            if held < end - first:
                end -= held + 1  # Every longer prefix needs the absent block too.
                break
        else:
            break
    return end
