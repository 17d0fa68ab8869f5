"""Kinds of page whose kernels need a GPU, beside a tiny Llama's own.

vLLM groups, lays out, schedules and zeroes them as usual. In place of a kernel, each layer writes
bytes that depend on the position, and checks those of all the tokens that it can see.
"""

import itertools

import pytest
import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MLAAttentionSpec, SparseCacheRole

from tests.connectors.models import tokens
from tests.engines.vllm_engine import BLOCK, running_engine

PROMPT = tokens(420)
full, window = FullAttentionManager.layer_config, SlidingWindowManager.layer_config


def latent(head_size, dtype=torch.uint8, **more):
    shape = {"num_kv_heads": 1, "max_tp_shards": 1, "head_size": head_size}
    return MLAAttentionSpec(BLOCK, dtype=dtype, **shape, **more)


def heads(dtype, **more):
    return AttentionSpec(BLOCK, num_kv_heads=2, head_size=32, dtype=dtype, **more)


# 32 bytes each of key and value, and a float32 scale for each.
SCALED = heads(torch.int8, kv_quant_mode=KVQuantMode.INT8_PER_TOKEN_HEAD, state_content_bytes=72)
LAYERS = {
    "sparse attention's indexer": [full(latent(132, cache_role=SparseCacheRole.INDEXER))],
    "compressed and padded": [full(latent(132, tokens_per_state=4, alignment=576))],
    "quantised, with scales": [full(SCALED)],
    "a quantised window in padded pages": [window(SCALED, sliding_window=70)],
    "a window with longer blocks": [window(heads(torch.bfloat16), sliding_window=70)],
}


class Builder(AttentionMetadataBuilder):
    def __init__(self, *arguments):
        super().__init__(*arguments)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return self.kv_cache_spec, common_attn_metadata


class Backend(AttentionBackend):
    get_name = staticmethod(lambda: "STAND_IN")
    get_impl_cls = staticmethod(lambda: None)
    get_builder_cls = staticmethod(lambda: Builder)


class StandIn(AttentionLayerBase):
    """For one request at a time."""

    def __init__(self, name, config):
        self.name, self._config = name, config
        self.checked = self.wrong = 0

    def get_attn_backend(self):
        return Backend

    def get_kv_cache_config(self, vllm_config):
        return self._config

    def attend(self, spec, batch):
        end = int(batch.seq_lens[0])
        start = end - int(batch.query_start_loc[1])
        reach = getattr(self._config.manager_config.params, "sliding_window", end + 1) - 1
        per_state, pages = spec.tokens_per_state, self.kv_cache.view(torch.uint8)
        for state in range(max(0, start - reach) // per_state, end // per_state):
            block, row = divmod(state, spec.num_states)
            place = pages[batch.block_table_tensor[0, block], :, row]
            draw = torch.Generator().manual_seed(state)
            true = torch.randint(256, place.shape, generator=draw, dtype=torch.uint8)
            if state >= start // per_state:
                place.copy_(true)
            else:
                self.checked += 1
                self.wrong += not torch.equal(place, true)


@pytest.fixture
def add_layers(monkeypatch):
    build, forward, layers = Attention.__init__, Attention.forward, []

    def build_with_more(*arguments, **options):
        build(*arguments, **options)
        known = get_current_vllm_config().compilation_config.static_forward_context
        known.update((layer.name, layer) for layer in layers)

    def forward_with_more(attention, *arguments, **options):
        metadata = get_forward_context().attn_metadata
        if metadata and ".0." in attention.layer_name:
            for layer in layers:
                layer.attend(*metadata[layer.name])
        return forward(attention, *arguments, **options)

    def add(configs):
        for number, config in zip(itertools.count(2), configs):
            layers.append(StandIn(f"model.layers.{number}.stand_in", config))
        return layers

    monkeypatch.setattr(Attention, "__init__", build_with_more)
    monkeypatch.setattr(Attention, "forward", forward_with_more)
    return add


@pytest.mark.parametrize("name", LAYERS)
def test_further_layers_are_restored_with_the_others(llama, daemon, add_layers, name):
    layers = add_layers(LAYERS[name] * 2)
    with running_engine(llama, daemon, max_num_batched_tokens=100) as engine:
        layout = engine.scheduler.kv_cache_config
        assert layout.needs_kv_cache_zeroing
        assert len(layout.kv_cache_groups) == (2 if "window" in name else 1)
        cold = engine.run(PROMPT)
        for layer in layers:
            layer.checked = layer.wrong = 0
        assert engine.run(PROMPT).matches(cold)
        assert engine.cached == [384 if "longer" in name else 416]
        assert all(layer.checked and not layer.wrong for layer in layers)
