"""One-way messages that wait for the next request, or for a background flush."""

from collections import deque
from queue import SimpleQueue

from kvcached.wire import local
from kvcached.wire.local import MAX_REPORTED_BLOCKS, MAX_REPORTED_RUNS

# Past this many waiting runs the caller sends them itself, which bounds the queue.
MAX_WAITING_RUNS = 8192
# Past this many waiting reports of lookups, the oldest are dropped.
MAX_WAITING_REPORTS = 2048


class Outbox:
    """Adding takes no lock, so it is safe from any thread and from a finalizer."""

    def __init__(self) -> None:
        self._runs: deque[local.Run] = deque()
        self._messages: deque[local.Message] = deque()
        self._reports: deque[local.LookupReport] = deque(maxlen=MAX_WAITING_REPORTS)
        self._is_announced = False
        self.wakeups: SimpleQueue[None] = SimpleQueue()

    @property
    def is_waiting(self) -> bool:
        return bool(self._runs or self._messages or self._reports)

    def add_run(self, run: local.Run) -> bool:
        """Returns whether the outbox is full."""
        self._runs.append(run)
        if not self._is_announced:
            self._announce()
        return len(self._runs) >= MAX_WAITING_RUNS

    def add(self, message: local.Message) -> None:
        self._messages.append(message)
        if not self._is_announced:
            self._announce()

    def add_report(self, report: local.LookupReport) -> None:
        self._reports.append(report)
        if not self._is_announced:
            self._announce()

    def drain(self) -> bytes:
        """Everything that waits, packed. One thread at a time."""
        self._is_announced = False
        if not self.is_waiting:
            return b""
        messages: list[local.Message] = []
        runs: list[local.Run] = []
        reported = 0
        for _ in range(len(self._runs)):
            for run in _pieces(self._runs.popleft()):
                runs.append(run)
                reported += len(run[1])
                if reported >= MAX_REPORTED_BLOCKS or len(runs) == MAX_REPORTED_RUNS:
                    messages.append(local.Uses(runs))
                    runs, reported = [], 0
        if runs:
            messages.append(local.Uses(runs))
        messages += [self._messages.popleft() for _ in range(len(self._messages))]
        messages += [self._reports.popleft() for _ in range(len(self._reports))]
        return b"".join(map(local.pack, messages))

    def _announce(self) -> None:
        self._is_announced = True
        self.wakeups.put(None)


def _pieces(run: local.Run) -> list[local.Run]:
    """A run in parts that fit a message. The last one carries its misses and its time."""
    if len(run[1]) <= MAX_REPORTED_BLOCKS:
        return [run]
    use, blocks, missing, layer, seconds = run
    starts = range(0, len(blocks), MAX_REPORTED_BLOCKS)
    *parts, last = (blocks[start : start + MAX_REPORTED_BLOCKS] for start in starts)
    return [*((use, part, 0, layer, 0.0) for part in parts), (use, last, missing, layer, seconds)]
