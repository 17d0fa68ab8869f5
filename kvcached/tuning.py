"""The sizes and periods of the daemon's steps. They decide its speed, and never its results."""

import attrs


@attrs.frozen
class Tuning:
    """No setting changes these. The simulation shrinks them, so that a few blocks take many steps.

    A step of so many blocks takes the event loop a millisecond or two.
    """

    read_blocks: int = 128
    delete_blocks: int = 64
    trim_blocks: int = 32
    flush_blocks: int = 512
    sweep_blocks: int = 64
    listed_blocks: int = 512
    listed_before_serving: int = 4096
    """A start that has no more than this to list is soon over, and then nothing is missed."""

    piece_bytes: int = 8 << 20
    """With this much pinned a reader gets it at once, and copies it while the rest is fetched."""
    window_blocks: int = 384
    """How far a read fetches ahead."""
    peer_speed_up: float = 2
    """A peer's RAM must be this much faster than the SSD to be asked first."""

    logged_changes: int = 1 << 17
    """A follower of the directory that falls further behind than this is sent a snapshot."""
    changes_per_update: int = 1 << 13

    settle_seconds: float = 2.0
    """A chain is left to grow before it goes to the object store, so that packs are large."""
    survey_seconds: float = 10.0
    heartbeat_seconds: float = 0.1


USUAL = Tuning()
