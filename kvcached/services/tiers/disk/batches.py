"""How much the disk tier does at a time."""

import attrs


@attrs.frozen
class Batches:
    """In blocks. Each is about a millisecond or two of the event loop."""

    read: int = 128
    delete: int = 64
    trim: int = 32
    scan: int = 512
    listed: int = 256
    listed_before_serving: int = 4096
    """A start that has no more than this to list is soon over, and then nothing is missed."""
