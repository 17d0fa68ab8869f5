"""SGLang's settings, by what they mean for the KV. A name may be a pattern, as in `log_*`.

An engine on which any other setting is not at its default runs uncached.
"""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import msgspec
from sglang.srt.runtime_context import get_context


def _names(*groups: str) -> list[str]:
    return " ".join(groups).split()


# They name files that hold weights. The files' content is in the scope, and the path is not.
WEIGHT_PATHS = _names(
    """kt_weight_path modelopt_checkpoint_restore_path quantization_param_path uno_lora_path"""
)
# With these, the files at the paths may not be what was loaded. The setting `revision` names it.
HIDING_WEIGHTS = _names(
    """decrypted_*config_file delete_ckpt_after_loading modelexpress_config
    remote_instance_weight_loader_seed_* weight_cache_mode"""
)
# With these, an image's key or embedding comes from outside, so requests with media go uncached.
FOREIGN_MEDIA = _names("enable_mm_global_cache language_only trust_mm_content_hashes")
_HARMLESS = _names(
    # The scope has these in another form: the files' content, the pool's shape, the rank.
    """attn_cp_size download_dir hicache_mem_layout load_format lora_paths model_path page_size
    pp_size revision speculative_draft_load_format speculative_draft_model_path
    speculative_draft_model_revision tp_size""",
    # They act before tokens are made or after logits are.
    """*chat_template* *tokenizer* *tool_call* *watermark* allow_auto_truncate asr_*
    completion_template constrained_json_* disable_normalize_embedding enable_custom_logit_processor
    enable_fp32_lm_head enable_strict_thinking grammar_backend mlx_enable_sampling
    preferred_sampling_params random_seed reasoning_parser sampling_* tool_server""",
    # They fetch and prepare media, whose result is hashed into the keys.
    """*_media_* disable_multimodal enable_broadcast_mm_inputs_process enable_multimodal
    enable_prefix_mm_cache limit_mm_data_per_request media_url_* mm_*_worker_num
    mm_feature_transport mm_global_cache_backend mm_preprocess_cache_size_mb""",
    # They serve, and shape replies.
    """*api_key *_port *http* *ssl* *stream_* batch_notify_size enable_cache_report
    enable_prefill_weight_versions enable_response_store enable_return_* enable_streaming_session
    fastapi_root_path file_storage_path grpc_* host incremental_streaming_output port return_*
    served_model_name sidecar* skip_server_warmup warmups aux_hidden_state_capture""",
    # They observe.
    """*_buckets *metric* *trace* bucket_* crash_dump_folder debug_tensor_dump_layers
    debug_tensor_dump_output_folder decode_log_interval enable_layerwise_nvtx_marker
    enable_request_time_stats_logging expert_balancedness_report_mode expert_distribution_*
    kv_events_config load_publish_endpoint load_snapshot_publish_interval log_* msprobe_dump_config
    otlp_service_name stat_loggers uvicorn_*""",
    # They place and supervise processes.
    """*_timeout *_ib_device base_gpu_id checkpoint_prepare_on_startup custom_sigquit_handler
    dist_init_addr dp_size enable_p2p_check gc_* gpu_id_step load_balance_method nnodes node_rank
    numa_node sleep_on_idle use_ray""",
    # They decide when a token is computed, and with which others. That changes only rounding.
    """*cuda_graph* *cudagraph* *overlap* *prefill_delayer* *priority* *torch_compile*
    *uniboost* chunked_prefill_size disable_chunked_prefix_cache enable_dynamic_chunking
    enable_mixed_chunk lora_drain_wait_threshold max_lora_chunk_size max_prefill_tokens
    max_queued_requests max_running_requests* min_free_slots_delay num_continuous_decode_steps
    pp_async_batch_depth pp_max_micro_batch_size prefill_decode_interval* prefill_max_requests
    retraction_policy schedule* shortest_prefill_aging_factor tbo_*""",
    # They choose how ranks add up their parts, or tune a kernel. That too changes only rounding.
    """*all_reduce *allreduce* *autotune* *lm_head* *nccl* *symm_mem enable_mscclpp
    enable_dp_attention_local_control_broadcast kt_cpuinfer kt_threadpool_count
    triton_attention_*""",
    # They decide what is kept, and where.
    """*_cpu_backup *_eviction_policy* cpu_offload_gb disable_radix_cache enable_hierarchical_cache
    enable_memory_saver enable_session_radix_cache hicache_host_memory_* hicache_io_backend
    hicache_ratio hicache_size hicache_storage_backend* hicache_storage_prefetch_*
    hicache_write_policy max_*_loras max_total_tokens mem_fraction_static offload_*
    ple_offload_* strip_thinking_cache""",
    # They say how many recurrent states and windows are kept, and at which tokens.
    """decode_state_free_radix_default disable_mamba_decode_tracking hybrid_cache_checkpoints_level
    int8_mamba_ckpt_size mamba_full_memory_ratio mamba_max_states_per_path
    mamba_radix_cache_strategy mamba_track_interval max_mamba_cache_size swa_full_tokens_ratio
    swa_prefix_tails uses_mamba_radix_cache""",
    # They move a request between engines. A decoding engine saves nothing.
    """disaggregation_* enable_adaptive_dispatch_to_encoder enable_pd_role_switch encoder_*
    num_reserved_decode_tokens optimistic_prefill_attempts""",
    # They decide how weights are read or written out, and not which.
    """lora_strict_loading model_checksum modelopt_checkpoint_save_path modelopt_export_path
    remote_instance_weight_loader_*
    weight_cache_socket weight_cache_transport weight_loader_*""",
    # They tune drafts, which the model verifies.
    """decoupled_spec_* speculative_adaptive* speculative_ngram_* speculative_num_*
    speculative_accept_* speculative_eagle_topk speculative_token_map speculative_use_*""",
    # SGLang's own notes, and one that `_scope` adds where it counts.
    "_*_explicitly_set context_length",
)
_IN_SCOPE = _names(
    # What the model is.
    """custom_weight_loader device disable_hybrid_swa_memory enable_lora enable_multi_layer_eagle
    enable_token_space_processor experts_shared_outer_loras image_processor_backend inkling2_loop_*
    is_embedding json_model_override_args language_model_only lora_target_modules
    lora_use_virtual_experts max_lora_rank mm_process_config model_config_parser model_impl
    model_loader_extra_config speculative_* training_free_loop trust_remote_code weight_version""",
    # Its number formats.
    """*dtype *_precision *fp4* enable_deterministic_inference enable_precise_*
    enable_quant_communications enable_tf32_matmul kt_m* kt_num_gpu_experts modelopt_quant
    quantization quantize_and_serve rl_on_policy_target""",
    # Its kernels.
    """*attention_backend *_gemm_* *_experts_fusion *indexer *kernel boundary_reduction deepep_*
    dsa_* dsv4_* enable_flashmla_* enable_fused_* enable_lean_attention enable_scattered_sconv
    flashinfer_a2a_* flashinfer_mla_* fuseep_mode lora_backend moe_*""",
    # How its recurrent states are computed and rounded.
    """*linear_replayssm* c128_page_size enable_int8_mamba_checkpoint
    enable_mamba_cache_stochastic_rounding linear_attn_* mamba_backend mamba_cache_philox_rounds""",
    # How it is divided.
    """*_attn_tp* *dwdp_size *layernorm_sp* *paged_experts* *eplb* attn_dp_size cp_* dcp_*
    enable_cp_tp_group_sharing enable_page_major_kv_layout enable_prefill_cp enable_waterfill
    ep_dispatch_algorithm ep_num_redundant_experts ep_size init_expert_location
    mm_enable_dp_encoder shared_experts_tp_size""",
)
# SGLang has a thousand environment variables, and nearly all of them choose a kernel.
_VARIABLES_IN_SCOPE = _names("*DTYPE* *FP4* *FP8* *INT8* *QUANT* *ROPE* *_PIXELS *_RESAMPLE")
_UNSAFE_VARIABLES = _names("*_PERTURB_* *_SIMULATE_* SGLANG_EXTERNAL_*_PACKAGE SGLANG_PLUGINS")


def setting(name: str) -> Any:
    """The value in force, which SGLang may have chosen itself."""
    return get_context().config_leaf(name)


def kind_of(name: str) -> str:
    groups = {
        "weight_path": WEIGHT_PATHS,
        "hides_weights": HIDING_WEIGHTS,
        "foreign_media": FOREIGN_MEDIA,
        "harmless": _HARMLESS,
        "scope": _IN_SCOPE,
    }
    return next((kind for kind, names in groups.items() if _matches(name, names)), "unsafe")


def changed(kind: str) -> Iterator[str]:
    """The settings of one kind that the engine was launched with."""
    arguments = get_context().server_args
    for field in msgspec.structs.fields(arguments):
        factory = field.default_factory
        default = field.default if factory is msgspec.NODEFAULT else factory()
        if getattr(arguments, field.name) != default and kind_of(field.name) == kind:
            yield field.name
    if kind == "unsafe":
        yield from _variables(_UNSAFE_VARIABLES)


def in_scope() -> dict[str, Any]:
    names = get_context().server_args.__struct_fields__
    values = {name: setting(name) for name in names if kind_of(name) == "scope"}
    values["lora_target_modules"] = sorted(values["lora_target_modules"] or ())
    return values | _variables(_VARIABLES_IN_SCOPE)


def _variables(patterns: list[str]) -> dict[str, str]:
    ours = ((name, value) for name, value in os.environ.items() if name.startswith("SGLANG_"))
    return {name: value for name, value in ours if _matches(name, patterns)}


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
