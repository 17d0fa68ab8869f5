"""Packed against plain copies of real KV, in turns: on one core, and through a daemon."""

import mmap
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from bench.figures import GIB, MIB, Row
from bench.packing.samples import MODELS, paged, samples
from kvcached import Scope
from kvcached.block import padded
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.arena import Arena
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.packing.packer import Packer
from tests.support import Daemon

# Far more than a processor's caches hold.
POOL_BYTES = 256 * MIB
ROUNDS = 9
_SHORT_BLOCKS = 8


class Ratio(NamedTuple):
    """Of throughputs: the packed way's over the plain way's."""

    median: float
    text: str


def _pools() -> Iterator[tuple[str, list[torch.Tensor]]]:
    """The same KV as each engine lays it out."""
    layers = torch.stack(paged(next(samples(MODELS[0])).kv))
    count = POOL_BYTES // layers[:, 0].nbytes // 16 * 16
    layers = layers[:, torch.arange(count) % layers.shape[1]]
    yield "a tensor a layer (vLLM)", list(layers)
    by_head = layers.permute(0, 2, 3, 1, 4, 5).contiguous().flatten(0, 1).transpose(1, 2)
    yield "a run a head (transformers)", list(by_head)
    del by_head
    whole = layers.transpose(0, 1).contiguous()
    yield "whole pages (SGLang)", [whole]
    yield "chunks of 256 tokens (LMCache)", [whole.view(count // 16, -1)]


def _compare(size: int, packed: Callable[[], float], plain: Callable[[], float]) -> Ratio:
    """Each way returns its seconds. The first round warms up."""
    rounds = [[way() for way in (packed, plain)] for _ in range(1 + ROUNDS)][1:]
    ratios = sorted(other / own for own, other in rounds)
    rates = [size / statistics.median(each) / 1e9 for each in zip(*rounds, strict=True)]
    median, spread = statistics.median(ratios), f"{ratios[1]:.0%} to {ratios[-2]:.0%}"
    return Ratio(median, f"{rates[0]:.1f} against {rates[1]:.1f} GB/s, {median:.0%} ({spread})")


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def _huge(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def on_one_core() -> Iterator[Row | str]:
    """Against our plain copy of the same pages, and against one `memcpy` of the whole pool."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for name, tensors in _pools():
        packer, count = Packer(transfer.pages_of(tensors, pack=True), None), len(tensors[0])
        pages, total = random.Random(0).sample(range(count), count), count * packer.plain_bytes
        packed, plain = (
            (pages, Arena(_huge(count * room)), range(0, count * room, room), [size] * count)
            for size in (packer.size_to_save(1), packer.plain_bytes)
            for room in [padded(size)]
        )
        assert packer.read(*packed) and packer.write(*packed) == count, "a block did not pack"
        memcpy = partial(_seconds, _huge(total).__setitem__, slice(None), plain[1].view[:total])
        reads, writes = (
            [partial(_seconds, copy, *each) for each in (packed, plain)]
            for copy in (packer.read, packer.write)
        )
        yield f"Packing, {name}: {_compare(total, *reads).text}"
        unpacking = _compare(total, *writes)
        yield Row(f"Unpacking, {name}", unpacking.text, "70%", unpacking.median >= 0.7)
        yield f"Unpacking against memcpy, {name}: {_compare(total, writes[0], memcpy).text}"


def through_a_daemon() -> Iterator[str]:
    """Whole saves, with their checksums, and loads."""
    with Daemon(ram_gib=4 * POOL_BYTES / GIB, ssd_gib=0) as daemon:
        link = Link(daemon.uds, 60)
        for name, tensors in _pools():
            for step in (len(tensors[0]), _SHORT_BLOCKS):
                ways = [_Calls(link, tensors, step, pack) for pack in (True, False)]
                total = sum(tensor.nbytes for tensor in tensors)
                saves = _compare(total, *(way.save for way in ways))
                loads = _compare(total, *(way.load for way in ways))
                yield f"Saves of {step} blocks, {name}: {saves.text}"
                yield f"Loads of {step} blocks, {name}: {loads.text}"
        transfer.close(link)


class _Calls:
    """Saves and loads a whole pool, `step` blocks a call."""

    def __init__(self, link: Link, tensors: list[torch.Tensor], step: int, pack: bool) -> None:
        self._link, self._memory = link, transfer.pages_of(tensors, pack=pack)
        self._scope = Scope(model=f"pack={pack}", dtype="bfloat16", block_size=1)
        pages = random.Random(0).sample(range(len(tensors[0])), len(tensors[0]))
        runs = [pages[first : first + step] for first in range(0, len(pages), step)]
        self._runs = [(self._scope.digests(run), run) for run in runs]

    def save(self) -> float:
        self._link.client.clear(self._scope.model)
        return self._time(partial(transfer.save, parent=None, layers=1), self._scope)

    def load(self) -> float:
        return self._time(transfer.load)

    def _time(self, call: Callable[..., int], *scope: object) -> float:
        start = time.perf_counter()
        for digests, pages in self._runs:
            count = call(self._link, self._memory, *scope, digests, pages, fence=None)
            assert count == len(pages), "a block was lost"
        return time.perf_counter() - start
