"""Ranks of any number read each other's blocks, in each of the layouts that vLLM has for GPUs.

vLLM plans and allocates the pages. No model runs.
"""

import itertools

import pytest
import torch
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

from kvcached.connectors._shared.arena import Arena
from kvcached.connectors.vllm import _internals
from kvcached.connectors.vllm._shards import Shards
from tests.engines.vllm_engine import configure

LAYERS = ["layers.0", "layers.1"]
PAGES, HEADS, TOKENS, HEAD_SIZE = 4, 4, 32, 8
SIZES = (1, 2, 4, 8)
KV = torch.randn(len(LAYERS), HEADS, TOKENS, 2 * HEAD_SIZE, generator=torch.manual_seed(0))


class Rank:
    def __init__(self, config, patch, size, number, kernel_tokens, backend, total_heads):
        config.parallel_config.tensor_parallel_size = size
        patch.setattr(_internals, "own_rank", lambda _: number)
        patch.setattr(_internals, "attention_backends", lambda *_: [backend])
        heads, first = max(1, HEADS // size), number * HEADS // size
        spec = AttentionSpec(TOKENS, num_kv_heads=heads, head_size=HEAD_SIZE, dtype=KV.dtype)
        layers = dict.fromkeys(LAYERS, FullAttentionManager.layer_config(spec))
        groups = planning.get_kv_cache_groups(config, layers)
        plan = planning.get_kv_cache_config_from_groups(config, groups, PAGES)
        layout = config.cache_config.get_resolved_kv_cache_layout()
        plan.kv_cache_layout = layout.name
        caches = allocate_kv_cache(plan, torch.device("cpu"), layout, [kernel_tokens])
        self.caches = [caches[name].unflatten(0, (PAGES, -1)) for name in LAYERS]
        own = KV[:, first : first + heads]
        self.page = own.unflatten(2, (-1, kernel_tokens)).transpose(1, 2)
        """What each layer's page should hold."""
        self.shards = Shards(config, plan, caches, dict.fromkeys(LAYERS, total_heads))
        self.shards.start()

    def save(self):
        for cache, page in zip(self.caches, self.page, strict=True):
            cache[1] = page
        ((stream, fields),) = self.shards.layout.own.items()
        block = bytearray((memory := self.shards.own[stream]).block_bytes)
        memory.read([1], Arena(memoryview(block)), [0], None)
        return frozenset(fields.items()), bytes(block)

    def load(self, blocks, size):
        for cache in self.caches:
            cache.zero_()
        for stream, fields in self.shards.layout.others[size].items():
            memory, block = self.shards.pages(stream), blocks[frozenset(fields.items())]
            assert len(block) == memory.block_bytes
            memory.write([2], Arena(memoryview(bytearray(block))), [0], None)
        return torch.stack(self.caches)


@pytest.fixture
def engines(llama, monkeypatch):
    """The ranks of an engine of each size."""
    config = configure(llama)

    def make(layout, kernel_tokens=TOKENS, backend="FLASH_ATTN", total_heads=HEADS):
        config.cache_config.kv_cache_layout = layout
        options = kernel_tokens, backend, total_heads
        return {
            size: [Rank(config, monkeypatch, size, number, *options) for number in range(size)]
            for size in SIZES
        }

    return make


@pytest.mark.parametrize(
    ("layout", "kernel_tokens"),
    [*((layout.name, TOKENS) for layout in KVCacheLayout), ("LBHNC", 16), ("LBNHC", 16)],
)
def test_every_size_loads_the_bytes_that_every_size_saved(engines, layout, kernel_tokens):
    ranks = engines(layout, kernel_tokens)
    for saver, loader in itertools.product(SIZES, SIZES):
        saved = {rank.save() for rank in ranks[saver]}
        # Ranks that repeat a head give it the same name and the same bytes.
        assert len(dict(saved)) == len(saved) == min(saver, HEADS)
        assert sum(len(block) for _, block in saved) == KV.nbytes
        for rank in ranks[loader]:
            pages = rank.load(dict(saved), min(saver, HEADS))
            assert torch.equal(pages[:, 2], rank.page)
            assert not pages[:, [0, 1, 3]].any()


@pytest.mark.parametrize(
    "doubt", [{"backend": "A_PLUGIN"}, {"total_heads": None}], ids=["backend", "projection"]
)
def test_sizes_miss_each_other_where_the_layout_is_not_certain(engines, doubt):
    ranks = engines("LBHNC", **doubt)
    for saver, loader in itertools.permutations((1, 2, 4), 2):
        names = dict(rank.save() for rank in ranks[saver])
        for rank in ranks[loader]:
            shardings = rank.shards.layout.own, *rank.shards.layout.others.values()
            sought = {frozenset(fields.items()) for each in shardings for fields in each.values()}
            assert sought.isdisjoint(names)
