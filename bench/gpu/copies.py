"""The copy path by itself, with a real daemon, beside one plain copy over the bus."""

import itertools
import random
import statistics
import time
from collections.abc import Iterator

import torch

from bench.gpu.plan import PAGE_TOKENS, Plan
from kvcached import Scope
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.pages import Pages
from tests.support import Daemon, wait_until

SCOPE = Scope(model="bench-gpu", dtype="bytes", block_size=1)
REPEATS = 5
SWEEP_LAYERS = 32
_chains = itertools.count()


class Rig:
    """Layers with storage of their own, and a run of scattered pages to save and one to load."""

    def __init__(
        self, link: Link, device, layers: int, width: int, blocks: int, way=None, *, pack=False
    ) -> None:
        self._link = link
        # Normal values have about as many exceptions as real KV.
        shape = (2 * blocks, width // 2)
        self._layers = [
            torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(layers)
        ]
        order = random.Random(0).sample(range(2 * blocks), 2 * blocks)
        self._sources, self._targets = order[:blocks], order[blocks:]
        self._digests: list[bytes] = []
        self.memory = Pages(self._layers, way, pack=pack)
        self.bytes = blocks * self.memory.block_bytes
        transfer.self_test(self.memory, self._targets)
        if way and self.memory.way != way:
            raise RuntimeError(f"{way} copies failed their self-test")
        transfer.connect(link, self.memory)
        if self.memory.gpu and self.memory.way != "torch":
            wait_until(lambda: transfer.pinned_bytes(link) == len(link.client.arena()), "pinning")

    def save(self) -> tuple[float, float]:
        """Seconds until the pages were free, and until the blocks were committed."""
        self._link.client.clear(SCOPE.model)
        self._digests = SCOPE.digests([next(_chains)] * len(self._sources))
        fence, start = self.memory.fence(), time.perf_counter()
        saved = transfer.start_save(
            *(self._link, self.memory, SCOPE, self._digests, self._sources),
            parent=None,
            layers=1,
            fence=fence,
        )
        free = time.perf_counter()
        assert saved.result() == len(self._sources), "the daemon did not take every block"
        return free - start, time.perf_counter() - start

    def load(self, fence: object = None) -> float:
        start = time.perf_counter()
        count = transfer.load(self._link, self.memory, self._digests, self._targets, fence=fence)
        assert count == len(self._targets), "a saved block was missing"
        return time.perf_counter() - start

    def rates(self) -> dict[str, object]:
        """Bytes a second, after one round to warm up."""
        free, committed = zip(*[self.save() for _ in range(1 + REPEATS)][1:], strict=True)
        loads = [self.load(self.memory.fence()) for _ in range(1 + REPEATS)][1:]
        for layer in self._layers:
            assert torch.equal(layer[self._sources], layer[self._targets]), "the bytes differ"
        times = {"load": loads, "save": committed, "free": free}
        rates = {name: self.bytes / statistics.median(each) for name, each in times.items()}
        if self.memory.wants_packing:
            stored = self._link.client.stats().ram_used_bytes
            assert stored < 0.8 * self.bytes, "the blocks were stored plain"
        return {"way": self.memory.packing_way or self.memory.way, **rates}


def bus(plan: Plan) -> dict[str, float]:
    """Bytes a second of one large copy from page-locked memory, and of one to it."""
    on_gpu = plan.device == "cuda"
    host = torch.ones(plan.bus_bytes, dtype=torch.uint8, pin_memory=on_gpu)
    device = torch.ones(plan.bus_bytes, dtype=torch.uint8, device=plan.device)

    def seconds(target: torch.Tensor, source: torch.Tensor) -> float:
        start = time.perf_counter()
        target.copy_(source)
        return time.perf_counter() - start

    return {
        name: plan.bus_bytes / statistics.median(seconds(*ends) for _ in range(REPEATS))
        for name, ends in (("load", (device, host)), ("save", (host, device)))
    }


def by_shape(plan: Plan, *, pack: bool = False) -> Iterator[dict[str, object]]:
    """Each model's shape, in the way that the connectors choose."""
    rates, kind = bus(plan), "packed shape" if pack else "shape"
    with Daemon(ram_gib=plan.copies_ram_gib, ssd_gib=0) as daemon:
        link = Link(daemon.uds, 60)
        for (name, shape), tokens in itertools.product(plan.shapes.items(), plan.copied_tokens):
            rig = Rig(link, plan.device, *shape, tokens // PAGE_TOKENS, pack=pack)
            yield {"kind": kind, "shape": name, "tokens": tokens, "bus": rates, **rig.rates()}
        transfer.close(link)


def by_page_size(plan: Plan) -> Iterator[dict[str, object]]:
    """Each way of copying, forced."""
    rates = bus(plan)
    with Daemon(ram_gib=plan.copies_ram_gib, ssd_gib=0) as daemon:
        link = Link(daemon.uds, 60)
        for width, way in itertools.product(plan.page_sizes, plan.ways):
            rig = sweep_rig(link, plan.device, width, plan.sweep_bytes, way)
            yield {"kind": "page", "width": width, "bus": rates, **rig.rates()}
        transfer.close(link)


def sweep_rig(link: Link, device, width: int, size: int, way: str) -> Rig:
    return Rig(link, device, SWEEP_LAYERS, width, size // (SWEEP_LAYERS * width), way)
