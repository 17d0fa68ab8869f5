"""The request fields and control messages that leave KV a function of the scope and the keys.

A request with any other field set goes uncached. Any other message may change the weights.
"""

from typing import Any

import msgspec
from sglang.srt.runtime_context import get_context

HARMLESS_FIELDS = frozenset(
    " ".join(
        (
            # SGLang's keys cover these.
            "cache_salt extra_key input_ids input_text lora_id lora_name mm_inputs",
            # They choose tokens from the logits, and say when to stop.
            """beam_width custom_logit_processor custom_params ebnf ebnf_full_assistant filler_seed
            frequency_penalty ignore_eos is_normalized json_schema logit_bias max_new_tokens
            min_new_tokens min_p n presence_penalty regex repetition_penalty require_reasoning
            sampling_params sampling_seed stop stop_regex stop_regex_max_len stop_regex_strs
            stop_str_max_len stop_strs stop_token_ids structural_tag temperature top_k top_p
            watermark""",
            # They shape the reply. SGLang recomputes the positions whose logprobs are asked for.
            """dimensions encoding_format logprob_start_len no_stop_trim return_bytes return_entropy
            return_flat_raw_top_logprobs return_logprob return_sampling_mask
            routed_experts_start_len sampling_logprobs_mode skip_special_tokens
            spaces_between_special_tokens stream stream_interval token_ids_logprob
            token_ids_logprob_rows top_logprobs_num""",
            # They say where and when a request runs.
            """bootstrap_host bootstrap_pair_key bootstrap_port bootstrap_room decode_tp_size
            disagg_prefill_dp_rank external_cache_hit_length external_cache_store_start
            http_worker_ipc kv_hints mm_routing_labels pp_prefetch_ticketed priority rid
            routed_dp_rank routing_key session_id time_stats""",
        )
    ).split()
)
HARMLESS_MESSAGES = frozenset(
    " ".join(
        (
            # They only read.
            """ConfigureLoggingReq ExpertDistributionReq GetHiCacheL3LayoutReq GetInternalStateReq
            GetWeightsByNameReqInput ListExternalCorporaReqInput ProfileReq
            SendWeightsToRemoteInstanceReqInput""",
            # They steer scheduling or drafting.
            """AbortReq AddExternalCorpusReqInput CloseSessionReqInput ContinueGenerationReqInput
            FreezeGCReq OpenSessionReqInput PauseGenerationReqInput RemoveExternalCorpusReqInput
            SetInternalStateReq ShutdownReq SlowDownReqInput""",
            # They drop KV, or say where it goes.
            """AttachHiCacheStorageReqInput CheckpointReqInput ClearHiCacheReqInput
            DetachHiCacheStorageReqInput FlushCacheReqInput ReleaseUocrDocReqInput
            ResumeMemoryOccupationReqInput UpdateCacheLinkerReqInput""",
            # They set up a channel for weights, and send none.
            """DestroyWeightsUpdateGroupReqInput InitWeightsSendGroupForRemoteInstanceReqInput
            InitWeightsUpdateGroupReqInput""",
            # An adapter that is loaded later gets a new random id, which is in its keys.
            "LoadLoRAAdapterFromTensorsReqInput LoadLoRAAdapterReqInput UnloadLoRAAdapterReqInput",
        )
    ).split()
)
_READING_CHECKS = ("checksum", "compare", "raw_checksum", "snapshot")
_READING_CALLS = ("save_remote_model", "save_sharded_model")


def unsafe_field(request: Any) -> str | None:
    """The first field of a tokenized request that is not listed and not at its default."""
    for record in (request, request.sampling_params):
        # `msgspec.structs.fields` resolves every annotation at each call.
        names, defaults = record.__struct_fields__, record.__struct_defaults__
        default_of = dict(zip(reversed(names), reversed(defaults), strict=False))
        for name in names:
            if name not in HARMLESS_FIELDS and (value := getattr(record, name)) is not None:
                default = default_of.get(name, msgspec.NODEFAULT)
                if type(value) is not type(default) or value != default:
                    return str(name)
    return None


def may_change_weights(message: Any) -> bool:
    match type(message).__name__:
        case "CheckWeightsReqInput":
            return message.action not in _READING_CHECKS
        case "RpcReqInput":
            return message.method not in _READING_CALLS
        case "ReleaseMemoryOccupationReqInput":  # What was released comes back undefined.
            setting = get_context().config_leaf
            kept = setting("enable_weights_cpu_backup") and (
                setting("enable_draft_weights_cpu_backup") or not setting("speculative_algorithm")
            )
            return "weights" in (message.tags or ["weights"]) and not kept
        case name:
            return name not in HARMLESS_MESSAGES
