"""What all parts of one run share: its dice, its trace, its tally and its verdict."""

import enum
import random
from collections import Counter
from contextvars import ContextVar
from typing import NamedTuple

import trio
from trio.testing import MockClock
from xxhash import xxh3_128

from kvcached.wire.frame import MAX_FRAME_BLOCKS

PROCESS = ContextVar("the daemon that a task belongs to", default=None)

_START_SECONDS = 1000
# About fifty times what a run takes.
_MAX_STEPS = 150_000


class Broken(enum.StrEnum):
    """The ways in which a run can fail."""

    WRONG_BYTES = "wrong bytes"
    CAME_BACK = "a cleared block came back"
    LOST = "a promised block was lost"
    LATE = "a missed deadline"
    HANG = "a hang"
    LEAK = "a leak"
    UNHEALED = "no recovery after the faults"
    ERROR = "an unexpected error"


class Violation(NamedTuple):
    kind: Broken
    detail: str

    def __str__(self):
        return f"{self.kind}: {self.detail}"


class World(trio.abc.Instrument):
    def __init__(self, seed, *, is_verbose=False):
        self.dice = random.Random(seed)
        self.clock = MockClock(autojump_threshold=0)
        self.clock.jump(_START_SECONDS)
        self.tally = Counter()
        self.trace = xxh3_128()
        self.is_verbose = is_verbose
        self.violation = None
        self.on_violation = lambda: None
        self.frame_blocks = self.pick(2, MAX_FRAME_BLOCKS, MAX_FRAME_BLOCKS)
        self.tuning = None
        self.steps = 0
        self.bucket = None
        """The object store, if the seed has one."""

    def chance(self, probability):
        return self.dice.random() < probability

    def pick(self, *choices):
        return self.dice.choice(choices)

    def note(self, event):
        line = f"{self.clock.current_time() - _START_SECONDS:10.6f} {event}"
        self.trace.update(line.encode())
        if self.is_verbose:
            print(line)

    def struck(self, fault, where=""):
        """Count a fault when it takes effect, not when it is armed."""
        self.tally[f"fault: {fault}"] += 1
        self.note(f"{where} FAULT {fault}")

    def reached(self, path, times=1):
        if times:
            self.tally[f"path: {path}"] += times

    def fail(self, kind, detail):
        """End the run. It raises nothing, since the code under test could swallow that."""
        if self.violation is None:
            self.violation = Violation(kind, detail)
            self.note(f"VIOLATION {self.violation}")
            self.on_violation()

    def after_task_step(self, task):
        self.trace.update(task.name.encode())
        self.steps += 1
        if self.steps == _MAX_STEPS:
            self.fail(Broken.HANG, f"{task.name} is still busy after {_MAX_STEPS} steps")
        if process := task.context.get(PROCESS):
            process.burn_fuse(is_between_steps=True)
