"""The state machines of a block's RAM copy, its disk copy and a slot, each as one table.

A move that its table does not list raises `IllegalMove`. Only `Store` moves blocks, and only
`Arena` moves slots.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum, auto
from typing import Generic, TypeVar

import numpy as np

from kvcached.core.flat import MIN_VECTOR_ITEMS, integers


class RamState(IntEnum):
    ABSENT = 0
    LOADING = auto()
    """It is being read from the SSD into a reserved slot."""
    ARRIVED = auto()
    """It is readable, but no victim until the policy has heard how it came."""
    RESIDENT = auto()
    SAVING = auto()
    """It is being written to the SSD, and will stay in RAM."""
    SPILLING = auto()
    """It is being written to the SSD in order to leave RAM. It is readable, and no victim."""
    STANDBY = auto()
    """It is a victim that the SSD holds. It stays readable until its room is needed."""
    GUEST = auto()
    """It borrows free room: it gives way before all others, and is neither written nor lodged."""


class RamMove(IntEnum):
    ADD = auto()
    SETTLE = auto()
    BEGIN_LOAD = auto()
    END_LOAD = auto()
    CANCEL_LOAD = auto()
    BEGIN_SAVE = auto()
    BEGIN_SPILL = auto()
    END_WRITE = auto()
    STAND_BY = auto()
    REVIVE = auto()
    MAKE_GUEST = auto()
    ADOPT = auto()
    EVICT_GUEST = auto()
    EVICT = auto()
    REMOVE = auto()


RAM_MOVES = {
    RamMove.ADD: {RamState.ABSENT: RamState.ARRIVED},
    RamMove.SETTLE: {RamState.ARRIVED: RamState.RESIDENT},
    RamMove.BEGIN_LOAD: {RamState.ABSENT: RamState.LOADING},
    RamMove.END_LOAD: {RamState.LOADING: RamState.RESIDENT},
    RamMove.CANCEL_LOAD: {RamState.LOADING: RamState.ABSENT},
    RamMove.BEGIN_SAVE: {RamState.RESIDENT: RamState.SAVING},
    RamMove.BEGIN_SPILL: {RamState.RESIDENT: RamState.SPILLING},
    RamMove.END_WRITE: {RamState.SAVING: RamState.RESIDENT, RamState.SPILLING: RamState.RESIDENT},
    RamMove.STAND_BY: {RamState.RESIDENT: RamState.STANDBY},
    RamMove.REVIVE: {RamState.STANDBY: RamState.RESIDENT},
    RamMove.MAKE_GUEST: {RamState.RESIDENT: RamState.GUEST},
    RamMove.ADOPT: {RamState.GUEST: RamState.RESIDENT},
    RamMove.EVICT_GUEST: {RamState.GUEST: RamState.ABSENT},
    RamMove.EVICT: dict.fromkeys((RamState.RESIDENT, RamState.STANDBY), RamState.ABSENT),
    RamMove.REMOVE: dict.fromkeys(
        (RamState.RESIDENT, RamState.SAVING, RamState.SPILLING, RamState.STANDBY, RamState.GUEST),
        RamState.ABSENT,
    ),
}


class DiskState(IntEnum):
    ABSENT = 0
    STORED = auto()
    RETAINED = auto()
    """It is promised its place, so it is neither evicted nor expired."""


class DiskMove(IntEnum):
    ADD = auto()
    RETAIN = auto()
    RELEASE = auto()
    EVICT = auto()
    EXPIRE = auto()
    REMOVE = auto()
    TAKE_OFFLINE = auto()
    """The store forgets the copy while its disk is out of service, but the file stays."""


_ANY_COPY_GOES = {DiskState.STORED: DiskState.ABSENT, DiskState.RETAINED: DiskState.ABSENT}
DISK_MOVES = {
    DiskMove.ADD: {DiskState.ABSENT: DiskState.STORED},
    DiskMove.RETAIN: {DiskState.STORED: DiskState.RETAINED},
    DiskMove.RELEASE: {DiskState.RETAINED: DiskState.STORED},
    DiskMove.EVICT: {DiskState.STORED: DiskState.ABSENT},
    DiskMove.EXPIRE: {DiskState.STORED: DiskState.ABSENT},
    DiskMove.REMOVE: _ANY_COPY_GOES,
    DiskMove.TAKE_OFFLINE: _ANY_COPY_GOES,
}


class SlotState(IntEnum):
    FREE = 0
    RESERVED = auto()
    """It is pinned, and waits for a block's bytes."""
    OWNED = auto()
    DETACHED = auto()
    """Its block has left. It is freed with its last pin."""


class SlotMove(IntEnum):
    RESERVE = auto()
    BIND = auto()
    UNBIND = auto()
    FREE = auto()
    SLIDE_OUT = auto()
    SLIDE_IN = auto()


SLOT_MOVES = {
    SlotMove.RESERVE: {SlotState.FREE: SlotState.RESERVED},
    SlotMove.BIND: {SlotState.RESERVED: SlotState.OWNED},
    SlotMove.UNBIND: {SlotState.OWNED: SlotState.DETACHED},
    SlotMove.FREE: {SlotState.RESERVED: SlotState.FREE, SlotState.DETACHED: SlotState.FREE},
    SlotMove.SLIDE_OUT: {SlotState.OWNED: SlotState.FREE},
    SlotMove.SLIDE_IN: {SlotState.FREE: SlotState.OWNED},
}

_ILLEGAL = 255
State = TypeVar("State", bound=IntEnum)
Move = TypeVar("Move", bound=IntEnum)


class IllegalMove(AssertionError):
    """A bug in the daemon. No input and no failure of a device may cause it."""


class StateColumn(Generic[State, Move]):
    """The state of each of `capacity` blocks or slots, all 0 at first."""

    def __init__(
        self, kind: type[State], moves: Mapping[Move, Mapping[State, State]], capacity: int
    ) -> None:
        self.states = integers("B", capacity)
        """For reading only."""
        self._kind = kind
        self._array = np.asarray(self.states)
        self._tables = {move: _translation(table) for move, table in moves.items()}

    def move(self, move: Move, run: Sequence[int]) -> None:
        """Make the same move for each of `run`, or raise `IllegalMove`."""
        table, states = self._tables[move], self.states
        if len(run) < MIN_VECTOR_ITEMS:
            for item in run:
                if (after := table[states[item]]) == _ILLEGAL:
                    raise self._illegal(move, item)
                states[item] = after
            return
        at = np.fromiter(run, np.intp, len(run))
        moved = self._array[at].tobytes().translate(table)
        if _ILLEGAL in moved:
            raise self._illegal(move, run[moved.index(_ILLEGAL)])
        self._array[at] = np.frombuffer(moved, np.uint8)

    def _illegal(self, move: Move, item: int) -> IllegalMove:
        return IllegalMove(f"{move!r} of number {item}, which is {self._kind(self.states[item])!r}")


def _translation(table: Mapping[State, State]) -> bytearray:
    after = bytearray([_ILLEGAL]) * 256
    for source, target in table.items():
        after[source] = target
    return after
