"""A worker's half: copies blocks on threads while the model runs.

A save holds none of vLLM's pages. Instead, a step that is about to write to a page first waits for
the saves that read it, and spoils those that take too long. So preemption, aborts and resets need
no care, and a frozen daemon cannot starve the engine of memory.
"""

import logging
import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.v1.kv_cache_interface import group_kernel_blocks

from kvcached import Scope
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.settings import Settings
from kvcached.connectors.vllm._fit import check_backends, refuse
from kvcached.connectors.vllm._messages import Load, RankLayout, Save, Step

logger = logging.getLogger(__name__)

_LOAD_THREADS = 4
MAX_WAITING_SAVES = 4096


class _Saving(NamedTuple):
    pages: list[int]
    result: Future[int]
    spoiled: threading.Event


class WorkerHalf:
    def __init__(
        self, config: Any, layout: Any, caches: dict[str, torch.Tensor], settings: Settings
    ) -> None:
        (group,) = layout.kv_cache_groups
        tensors = [
            _in_memory_order(group_kernel_blocks(caches[name], layout.num_blocks))
            for name in group.layer_names
        ]
        self._memory = transfer.pages_of(tensors)
        if self._memory.block_bytes != group.page_size_bytes:
            refuse(config, "its KV pages have padding that may hold more than keys and values")
        self._layers = len(tensors) if len({t[0].nbytes for t in tensors}) == 1 else 1
        tensor_ranks = config.parallel_config.tensor_parallel_size
        self._rank = get_pp_group().rank_in_group * tensor_ranks + get_tp_group().rank_in_group
        backends = [b.get_name() for b in get_current_attn_backends(config, group.layer_names)]
        check_backends(config, backends)
        shapes = [(t.dtype, tuple(t.shape[1:])) for t in tensors]
        fields = {
            "rank": str(self._rank),
            "attention": "+".join(sorted(backends)),
            "layout": f"{layout.kv_cache_layout}/{fingerprint([group.layer_names, shapes])}",
            "device": _device_kind(tensors[0].device),
        }
        self.layout = RankLayout(self._rank, fields, self._memory.block_bytes)
        self.counts: Counter[str] = Counter()
        self._link = Link(settings.uds, settings.timeout, quiet=True)
        # vLLM admits no more loads than it has pages for.
        self._loaders = ThreadPoolExecutor(_LOAD_THREADS, "kvcached-load")
        # One thread, so that parents are stored before their children.
        self._saver = ThreadPoolExecutor(1, "kvcached-save")
        self._loading: list[tuple[Load, Future[int]]] = []
        self._saving: list[_Saving] = []
        self._failed_pages: set[int] = set()
        self._loaders.submit(transfer.connect, self._link, self._memory)

    def before_step(self, step: Step) -> None:
        self._reap_saves()
        if in_the_way := [s for s in self._saving if not step.written.isdisjoint(s.pages)]:
            wait([saving.result for saving in in_the_way], self._link.timeout)
            for saving in in_the_way:
                saving.spoiled.set()
                saving.result.cancel()

    def start_loads(self, step: Step) -> None:
        for load in step.loads:
            result = self._loaders.submit(
                transfer.load,
                *(self._link, self._memory, load.digests[self._rank], load.pages),
                fence=self._memory.fence(),
            )
            self._loading.append((load, result))

    def start_saves(self, step: Step) -> None:
        for save in step.saves:
            if len(self._saving) >= MAX_WAITING_SAVES:
                self.counts["unsaved_blocks"] += len(save.pages)
                continue
            spoiled = threading.Event()
            result = self._saver.submit(self._save, save, self._memory.fence(), spoiled)
            self._saving.append(_Saving(save.pages, result, spoiled))

    def finished_loads(self) -> set[str]:
        finished, waiting = set(), []
        for load, result in self._loading:
            if not result.done():
                waiting.append((load, result))
                continue
            count = _blocks_moved(result)
            finished.add(load.request_id)
            self._failed_pages.update(load.pages[count:])
            self.counts.update(loaded_blocks=count, failed_blocks=len(load.pages) - count)
        self._loading = waiting
        return finished

    def take_failed_pages(self) -> set[int]:
        failed, self._failed_pages = self._failed_pages, set()
        return failed

    def settle(self) -> None:
        """Leave no save that will read the pages, which are about to go."""
        self.before_step(Step(written={page for each in self._saving for page in each.pages}))
        # At most one is still running, and each of its calls has a timeout.
        wait([saving.result for saving in self._saving if saving.result.running()])

    def close(self) -> None:
        self.settle()
        self._saver.shutdown()
        self._loaders.shutdown(cancel_futures=True)
        transfer.close(self._link)

    def _save(self, save: Save, fence: object, spoiled: threading.Event) -> int:
        return transfer.save(
            self._link,
            self._memory,
            Scope.unpack(save.scopes[self._rank]),
            save.digests[self._rank],
            save.pages,
            parent=save.parents[self._rank],
            layers=self._layers,
            fence=fence,
            intact=lambda: not spoiled.is_set(),
        )

    def _reap_saves(self) -> None:
        while self._saving and self._saving[0].result.done():
            saving = self._saving.pop(0)
            count = _blocks_moved(saving.result)
            self.counts.update(saved_blocks=count, unsaved_blocks=len(saving.pages) - count)


def _blocks_moved(result: Future[int]) -> int:
    if result.cancelled():
        return 0
    if error := result.exception():
        logger.error("kvcached could not copy blocks", exc_info=error)
        return 0
    return result.result()


def _in_memory_order(cache: torch.Tensor) -> torch.Tensor:
    """Pages first, and the other dimensions as they lie in memory, so that copies are plain."""
    inner = sorted(range(1, cache.ndim - 1), key=cache.stride, reverse=True)
    return cache.permute(0, *inner, cache.ndim - 1)


def _device_kind(device: torch.device) -> str:
    """Kernels pack a page in a way of their own, and are chosen by the hardware."""
    if device.type == "cuda":
        return f"cuda {torch.cuda.get_device_capability(device)}"
    features = (torch.backends.cpu.get_cpu_capability(), torch.cpu._is_amx_tile_supported())
    return f"cpu {features[0]}{' AMX' if features[1] else ''}"
