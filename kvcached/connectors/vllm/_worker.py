"""A worker's half: copies blocks on threads while the model runs.

A save holds none of vLLM's pages. Instead, a step that is about to write to a page first waits for
the saves that read it, and spoils those that take too long. So preemption, aborts and resets need
no care, and a frozen daemon cannot starve the engine of memory.
"""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import torch

from kvcached import Scope
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.settings import Settings
from kvcached.connectors.vllm import _fit, _internals
from kvcached.connectors.vllm._guard import Guard
from kvcached.connectors.vllm._messages import (
    IDLE_WAIT_SECONDS,
    Load,
    Part,
    Report,
    Save,
    Step,
)
from kvcached.connectors.vllm._records import open_link
from kvcached.connectors.vllm._shards import Shards
from kvcached.connectors.vllm._stats import Tally

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LOAD_THREADS = 4
MAX_WAITING_SAVES = 4096


class _Loading(NamedTuple):
    load: Load
    parts: list[Part]
    result: Future[int]
    """How many leading blocks of every part have arrived."""
    abandoned: threading.Event


class _Saving(NamedTuple):
    pages: list[int]
    read: Future[Future[int]]
    """Done when the pages have been read. Its result is done when the blocks are stored."""
    spoiled: threading.Event


class WorkerHalf:
    """One rank's loads and saves. Only the model's thread calls it."""

    def __init__(
        self,
        connector: object,
        config: Any,
        layout: Any,
        caches: dict[str, torch.Tensor],
        settings: Settings,
        tally: Tally,
    ) -> None:
        worker = _internals.Worker()
        heads = _internals.total_kv_heads(config, worker.model)
        self._shards = Shards(config, layout, caches, heads, pack=settings.pack)
        self._rank, self.layout = self._shards.rank, self._shards.layout
        if not self._shards.own:
            _fit.refuse(config, f"rank {self._rank} has no KV that a later request could reuse")
        self._memory = next(iter(self._shards.own.values()))
        # Only then can vLLM keep the start of a load that failed.
        self._keeps_leading_blocks = [g.manager for g in _internals.groups(layout)] == [
            "FullAttention"
        ]
        self._guard = Guard(config, worker, self._rank, self._shards.device)
        self._is_started = False
        self._prepared_step = 0
        if _internals.is_written_early(layout):
            worker.before_writes(connector, self.before_step)
        self._tally = tally
        self._counts: Counter[str] = Counter()
        self._saved_bytes: Counter[str] = Counter()
        self._link = open_link(config, settings, quiet=True)
        # vLLM admits no more loads than it has pages for.
        self._loaders = ThreadPoolExecutor(_LOAD_THREADS, "kvcached-load")
        # One thread, so that parents are stored before their children.
        self._saver = ThreadPoolExecutor(1, "kvcached-save")
        self._loading: list[_Loading] = []
        self._saving: deque[_Saving] = deque()
        self._failed_pages: set[int] = set()
        self._failed_requests: set[str] = set()
        self._before_step: object = None

    def start(self) -> None:
        """Call once the graphs are captured: pinning memory could make a capture fail."""
        self._shards.start()
        self._guard.start()
        transfer.connect(self._link, self._memory)
        self._is_started = True

    def before_step(self, step: Step) -> None:
        """Of two calls for one step, the second does nothing."""
        if not self._is_started or step.number == self._prepared_step:
            return
        self._prepared_step = step.number
        self._guard.before_step(step)
        self._start_saves(step, step.saves_before)
        self._count_unsaved(self._guard.give_up(step.written))
        for loading in self._loading:
            if loading.load.request_id in step.abandoned_loads:
                loading.abandoned.set()
        self._make_way(lambda pages: not step.written.isdisjoint(pages))
        # vLLM starts loads after it has queued the step, which leaves their pages alone.
        self._before_step = self._memory.fence() if step.loads else None

    def start_loads(self, step: Step) -> None:
        for load in step.loads:
            abandoned = threading.Event()
            is_right = self._guard.permit_load(step, load)
            parts = [part for part in load.parts if part.stream in self._shards.readable]
            result = self._loaders.submit(self._load, parts, self._before_step, is_right, abandoned)
            self._loading.append(_Loading(load, parts, result, abandoned))
        if step.is_idle and self._loading:
            wait([loading.result for loading in self._loading], IDLE_WAIT_SECONDS, FIRST_COMPLETED)

    def after_step(self, step: Step) -> None:
        self._guard.after_step(step)
        self._start_saves(step, step.saves_after)

    def finished_loads(self) -> set[str]:
        """vLLM may ask this every fraction of a millisecond."""
        finished, waiting = set(), []
        for loading in self._loading:
            load, parts, result, abandoned = loading
            if not result.done():
                waiting.append(loading)
                continue
            finished.add(load.request_id)
            if not abandoned.is_set():
                self._end_load(load, parts, _outcome(result) or 0)
        self._loading = waiting
        return finished

    def take_failed_pages(self) -> set[int]:
        failed, self._failed_pages = self._failed_pages, set()
        return failed

    def take_failed_requests(self) -> set[str]:
        failed, self._failed_requests = self._failed_requests, set()
        return failed

    def take_report(self) -> Report | None:
        return self._guard.take_report()

    def take_counts(self) -> Counter[str]:
        while self._saving and self._saving[0].read.done():
            stored = _outcome(self._saving[0].read)
            if stored and not stored.done():
                break
            count, offered = (stored and _outcome(stored)) or 0, len(self._saving.popleft().pages)
            self._counts.update(saved_blocks=count, unsaved_blocks=offered - count)
            earlier, self._saved_bytes = self._saved_bytes, transfer.saved_bytes(self._link)
            self._counts.update(self._saved_bytes - earlier)
        self._tally.note_link(f"rank {self._rank}", self._link.up)
        counts, self._counts = self._counts, Counter()
        return counts

    def let_go_of_pages(self) -> None:
        """Leave no copy that will touch the pages, whose memory is about to go."""
        self._guard.note_pages_discarded()
        for loading in self._loading:
            loading.abandoned.set()
        self._make_way(lambda pages: True)
        # At most one is still reading, and each of its calls has a timeout.
        wait([saving.read for saving in self._saving if saving.read.running()])

    def close(self) -> None:
        self._is_started = False
        self.let_go_of_pages()
        self._saver.shutdown()
        self._loaders.shutdown()
        transfer.close(self._link)

    def _end_load(self, load: Load, parts: list[Part], count: int) -> None:
        blocks = sum(len(part.pages) for part in parts)
        if self._keeps_leading_blocks:
            self._failed_pages.update(load.pages[count:])
            loaded = count * len(parts)
        elif all(len(part.pages) <= count for part in parts):
            loaded = blocks
        else:
            self._failed_requests.add(load.request_id)
            loaded = 0
        self._counts.update(loaded_blocks=loaded, failed_blocks=blocks - loaded)

    def _start_saves(self, step: Step, saves: list[Save]) -> None:
        saves = [save for save in saves if save.rank == self._rank]
        permitted, refused = self._guard.permit_saves(step, saves)
        fence = self._memory.fence() if permitted else None
        for save, is_right in permitted:
            if len(self._saving) >= MAX_WAITING_SAVES:
                refused.append(save)
                continue
            spoiled = threading.Event()
            read = self._saver.submit(self._save, save, fence, is_right, spoiled)
            self._saving.append(_Saving(save.pages, read, spoiled))
        self._count_unsaved(refused)

    def _count_unsaved(self, saves: list[Save]) -> None:
        self._counts["unsaved_blocks"] += sum(len(save.pages) for save in saves)

    def _make_way(self, are_wanted: Callable[[list[int]], bool]) -> None:
        """End the saves and the abandoned loads whose pages `are_wanted`."""
        if saves := [s for s in self._saving if not s.read.done() and are_wanted(s.pages)]:
            wait([saving.read for saving in saves], self._link.timeout)
            for saving in saves:
                if not saving.read.done():
                    saving.spoiled.set()
                    saving.read.cancel()
        for load, _, result, abandoned in self._loading:
            if abandoned.is_set() and not result.cancel() and are_wanted(load.pages):
                wait([result])  # for one batch, which has a timeout

    def _load(
        self,
        parts: list[Part],
        fence: object,
        is_right: Callable[[], bool],
        abandoned: threading.Event,
    ) -> int:
        count = max((len(part.pages) for part in parts), default=0)
        for stream, pages, digests in parts:
            arrived = transfer.load(
                *(self._link, self._shards.pages(stream), digests[:count], pages[:count]),
                fence=fence,
                wanted=lambda: is_right() and not abandoned.is_set(),
            )
            if arrived < len(pages):
                count = arrived if self._keeps_leading_blocks else 0
        return count if is_right() else 0

    def _save(
        self, save: Save, fence: object, is_right: Callable[[], bool], spoiled: threading.Event
    ) -> Future[int]:
        return transfer.start_save(
            self._link,
            self._shards.own[save.stream],
            Scope.unpack(save.scope),
            save.digests,
            save.pages,
            parent=save.parent,
            layers=self._shards.equal_layers(save.stream),
            fence=fence,
            intact=lambda: is_right() and not spoiled.is_set(),
        )


def _outcome(result: Future[T]) -> T | None:
    if result.cancelled():
        return None
    if error := result.exception():
        logger.error("kvcached could not copy blocks", exc_info=error)
        return None
    return result.result()
