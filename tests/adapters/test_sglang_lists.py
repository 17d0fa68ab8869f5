"""A release of SGLang that adds a field, message or setting fails here until it is classified."""

import argparse
import inspect
import re
from fnmatch import fnmatchcase

import pytest
from sglang.srt.managers import io_struct
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs

from kvcached.connectors.sglang import _safe_messages, _safe_settings
from tests.adapters.sglang_support import configure

# Those that were looked at and left off the connector's lists.
UNCACHED_FIELDS = """
    bidir_prefix_len decision_layout encoder_urls input_embeds multi_item_delimiter_indices
    need_wait_for_mm_inputs no_logs num_items_assigned positional_embed_overrides
    return_hidden_states return_indexer_topk return_pooled_hidden_states return_routed_experts
    session_params token_indices_to_pool token_type_ids""".split()  # noqa: SIM905
STOPPING_MESSAGES = """
    BeginWeightUpdateReqInput CheckWeightsReqInput DumperControlReqInput EndWeightUpdateReqInput
    PdRoleSwitchReqInput PluginWeightUpdateReqInput ReleaseMemoryOccupationReqInput RpcReqInput
    ScaleElasticEPReqInput UpdateWeightFromDiskReqInput UpdateWeightVersionReqInput
    UpdateWeightsFromDistributedReqInput UpdateWeightsFromIPCReqInput
    UpdateWeightsFromTensorReqInput""".split()  # noqa: SIM905
UNCACHED_SETTINGS = """
    *elastic* *engram* *flexkv* *hisparse* *linker* *lmcache* *_swa_bounded_replay
    checkpoint_engine_wait_weights_before_ready debug_tensor_dump_input_file dllm_*
    enable_dsa_cache_layer_split enable_kv_cache_sharding enable_mis enable_unified_memory
    ep_join_* forward_hooks hicache_storage_*_partition hicache_storage_key_scheme kv_canary*
    max_ep_size prefill_only_disable_kv_cache radix_cache_backend rl_quant_profile
    startup_weight_load_mode uocr_*""".split()  # noqa: SIM905


def test_every_field_of_a_request_is_classified():
    kinds = (io_struct.TokenizedGenerateReqInput, io_struct.TokenizedEmbeddingReqInput)
    names = {name for kind in (*kinds, SamplingParams) for name in kind.__struct_fields__}
    assert names - _safe_messages.HARMLESS_FIELDS == set(UNCACHED_FIELDS)


def test_every_message_to_the_scheduler_is_classified():
    table = inspect.getsource(Scheduler.init_request_dispatcher)
    names = set(re.findall(r"\b(?!\w*Tokenized)[A-Z]\w*Req(?:Input)?\b", table))
    assert names - _safe_messages.HARMLESS_MESSAGES == set(STOPPING_MESSAGES)


def test_every_setting_is_classified():
    names = [n for n in ServerArgs.__struct_fields__ if _safe_settings.kind_of(n) == "unsafe"]
    assert [n for n in names if not any(fnmatchcase(n, each) for each in UNCACHED_SETTINGS)] == []


def test_the_command_line_s_defaults_count_as_defaults(models):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    options = parser.parse_args(["--model-path", str(models[0]), "--device", "cpu"])
    publish(ServerArgs.from_cli_args(options), role="scheduler")
    for kind in ("unsafe", "hides_weights", "foreign_media"):
        assert list(_safe_settings.changed(kind)) == []


@pytest.mark.parametrize(
    ("message", "engine", "stops"),
    [
        (io_struct.CheckWeightsReqInput(action="checksum"), {}, False),
        (io_struct.CheckWeightsReqInput(action="reset_tensors"), {}, True),
        (io_struct.ReleaseMemoryOccupationReqInput(tags=["kv_cache"]), {}, False),
        (io_struct.ReleaseMemoryOccupationReqInput(), {}, True),
        (io_struct.ReleaseMemoryOccupationReqInput(), {"enable_weights_cpu_backup": True}, False),
        (io_struct.RpcReqInput(method="anything_new"), {}, True),
        (object(), {}, True),
    ],
)
def test_some_messages_stop_the_backend_by_what_they_ask(models, message, engine, stops):
    configure(models[0], **engine)
    assert _safe_messages.may_change_weights(message) == stops
