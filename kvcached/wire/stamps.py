"""The bound on the times that order blocks and clear marks."""

from kvcached.errors import FormatError

# A node stamps each put later than all that it has read, and a stamp must fit in 63 bits. Peers
# may send times up to 2**62, so this leaves room above those too.
LATEST_STORED_NS = 3 << 61


def check_stored_stamp(stamp_ns: int) -> None:
    if not -(1 << 63) <= stamp_ns <= LATEST_STORED_NS:
        raise FormatError(f"the time {stamp_ns} is out of range for Unix nanoseconds")
